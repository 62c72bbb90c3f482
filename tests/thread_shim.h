// Runs CUDA C on the host. Each thread of a block is a fibre that runs until its next barrier, so
// a kernel that lacks a barrier reads stale shared memory. Odd blocks run their threads backwards.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

enum { THREADS = 1024, STACK = 32768 };
enum Outcome { FINE, WRONG_ARGUMENTS, DIVERGED };

static char stacks[THREADS][STACK];
static jmp_buf fibres[THREADS], scheduler;
static unsigned started, finished;
static void (*body)();

static void pause() {
  if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1);
}

static void live() {
  for (pause();; pause()) body(), finished++;
}

// ucontext makes the fibre; switching with it would cost a system call each time.
static void start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x = started++], 0, STACK};
  makecontext(&context, live, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(unsigned thread) {
  if (!_setjmp(scheduler)) _longjmp(fibres[threadIdx.x = thread], 1);
}

// NumPy's character for each parameter's type, in capitals for a pointer.
template <typename T> constexpr char code = '?';
template <> constexpr char code<float> = 'f';
template <> constexpr char code<double> = 'd';
template <> constexpr char code<int> = 'i';
template <> constexpr char code<long long> = 'l';
template <> constexpr char code<unsigned long long> = 'l';
template <typename T> constexpr char code<const T> = code<T>;
template <typename T> constexpr char code<T*> = code<T> - 'a' + 'A';

template <typename... Types>
int launch(void (*kernel)(Types...), unsigned grid, unsigned block, const char* codes, void** args) {
  const char wanted[] = {code<Types>..., 0};
  if (strcmp(wanted, codes)) return WRONG_ARGUMENTS;
  static void (*function)(Types...);
  static void** values;
  function = kernel, values = args;
  body = [] {
    void** next = values;
    struct Call {  // braces fix the order of evaluation
      Call(Types... typed) { function(typed...); }
    };
    Call{*static_cast<Types*>(*next++)...};
  };
  gridDim.x = grid, blockDim.x = block;
  while (started < block) start();
  for (blockIdx.x = 0; blockIdx.x < grid; blockIdx.x++) {
    for (finished = 0; !finished;) {
      for (unsigned i = 0; i < block; i++) resume(blockIdx.x % 2 ? block - 1 - i : i);
    }
    if (finished < block) return started = 0, DIVERGED;
  }
  return FINE;
}

}  // namespace shim

static void __syncthreads() { shim::pause(); }
