"""A user's CUDA C kernel, for the tests on the stand-in and those on a GPU."""

import numpy as np

RELU = """
extern "C" __global__ void relu(const float* x, float* y, long long n) {
  for (long long i = threadIdx.x; i < BOUND; i += blockDim.x) y[i] = i >= n || x[i] < 0 ? 0 : x[i];
}"""


def raw_relu(cupy, bound="n"):
    kernel = cupy.RawKernel(RELU.replace("BOUND", bound), "relu")

    def relu(x):
        y = cupy.empty(x.shape, x.dtype)
        if x.size:
            kernel((1,), (32,), (x.copy(), y, np.int64(x.size)))
        return y

    return relu
