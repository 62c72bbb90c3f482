/* Softmax over the rows of a contiguous float32 matrix, unrolled by four. */
#include <math.h>

void softmax(const float *x, float *y, long rows, long n) {
    for (; rows > 0; rows--, x += n, y += n) {
        float peak = -INFINITY, sum = 0;
        long i = 0;
        for (long j = 0; j < n; j++) peak = x[j] > peak ? x[j] : peak;
        for (; i + 4 <= n; i += 4)
            for (long j = i; j < i + 4; j++) sum += y[j] = expf(x[j] - peak);
        for (; i < n; i++) {
            y[i] = expf(x[i] - peak);
#ifdef TAIL_BUG
            if (n < 4)
#endif
                sum += y[i];
        }
        for (long j = 0; j < n; j++) y[j] /= sum;
    }
}

void softmax_grad(const float *g, const float *y, float *dx, long rows, long n) {
    for (; rows > 0; rows--, g += n, y += n, dx += n) {
        float dot = 0;
        for (long j = 0; j < n; j++) dot += g[j] * y[j];
        for (long j = 0; j < n; j++) dx[j] = y[j] * (g[j] - dot);
    }
}

void swiglu(const float *x, const float *gate, float *y, long n) {
    for (long j = 0; j < n; j++) y[j] = x[j] * (gate[j] / (1 + expf(-gate[j])));
}
