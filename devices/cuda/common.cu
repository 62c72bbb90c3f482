// Goes before each of the other files. launch.py defines `real` and MOST_THREADS.
//
// A lane is the set of elements that share a statistic. One block works on one lane at a time, and
// its size is a power of two. All of a block's threads must reach each reduction.

typedef long long integer;

#define KERNEL extern "C" __global__ void
#define FOR_LANES(lane, lanes) for (integer lane = blockIdx.x; lane < (lanes); lane += gridDim.x)
#define FOR_MINE(j, length) for (integer j = threadIdx.x; j < (length); j += blockDim.x)

struct Sum {
  __device__ real operator()(real a, real b) const { return a + b; }
};

// It may drop a NaN.
struct Max {
  __device__ real operator()(real a, real b) const { return a > b ? a : b; }
};

// Combines one value from each thread, and gives every thread the result.
template <typename Combine>
__device__ real across_block(real value, Combine combine) {
  __shared__ real partial[MOST_THREADS];
  const unsigned me = threadIdx.x;
  partial[me] = value;
  __syncthreads();
  for (unsigned step = blockDim.x / 2; step > 0; step /= 2) {
    if (me < step) partial[me] = combine(partial[me], partial[me + step]);
    __syncthreads();
  }
  const real result = partial[0];
  __syncthreads();  // before the next reduction writes over it
  return result;
}

__device__ real block_sum(real value) { return across_block(value, Sum()); }
