// Batch norm over (outer, channels, inner): inner is 1 for NHWC. A lane is a channel, of
// length = outer * inner. Sums and their use are separate kernels, so an all-reduce fits between.

#define SHAPE integer channels, integer length, integer inner
#define AT(j) ((j / inner * channels + c) * inner + j % inner)

// The sum of x - centre, or of its square.
KERNEL deviations(const real* x, const real* centre, real* sums, integer squared, SHAPE) {
  FOR_LANES(c, channels) {
    real sum = 0;
    FOR_MINE(j, length) {
      const real deviation = x[AT(j)] - centre[c];
      sum += squared ? deviation * deviation : deviation;
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums[c] = sum;
  }
}

#define PARAMETERS \
  const real *mean, const real *rstd, const real *scale, const real *bias, integer relu
#define STANDARDISED(j) ((x[AT(j)] - mean[c]) * rstd[c])
#define AFFINE(j) (STANDARDISED(j) * scale[c] + bias[c])
#define UPSTREAM(j) (relu && !(AFFINE(j) > 0) ? real(0) : g[AT(j)])

KERNEL forward(const real* x, real* y, PARAMETERS, SHAPE) {
  FOR_LANES(c, channels) FOR_MINE(j, length) {
    const real value = AFFINE(j);
    y[AT(j)] = relu && value < 0 ? real(0) : value;
  }
}

KERNEL parameter_grads(const real* g, const real* x, real* dscale, real* dbias, PARAMETERS, SHAPE) {
  FOR_LANES(c, channels) {
    real moment = 0, sum = 0;
    FOR_MINE(j, length) {
      moment += UPSTREAM(j) * STANDARDISED(j);
      sum += UPSTREAM(j);
    }
    moment = block_sum(moment);
    sum = block_sum(sum);
    if (threadIdx.x == 0) dscale[c] = moment, dbias[c] = sum;
  }
}

// `slope` and `level` are the parameters' gradients, as means over the whole batch. Statistics that
// were given do not depend on x, so then neither is read.
KERNEL input_grad(const real* g, const real* x, real* dx, const real* slope, const real* level,
                  integer given, PARAMETERS, SHAPE) {
  FOR_LANES(c, channels) FOR_MINE(j, length) {
    const real rest = given ? UPSTREAM(j) : UPSTREAM(j) - level[c] - STANDARDISED(j) * slope[c];
    dx[AT(j)] = rest * (scale[c] * rstd[c]);
  }
}
