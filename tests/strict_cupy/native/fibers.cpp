// Runs a grid on one CPU thread, with a fiber for each CUDA thread. A warp runs up to its next __syncthreads
// before the next warp starts, so a missing barrier gives wrong values, as it may on a GPU.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <ucontext.h>

struct Dim { unsigned x; };
Dim threadIdx, blockIdx, blockDim, gridDim;

namespace {
enum State { DONE, AT_WARP_SWAP, AT_BARRIER };
constexpr unsigned MAX_THREADS = 1024;

// _longjmp, unlike swapcontext, makes no system call.
jmp_buf scheduler, fibers[MAX_THREADS];
char stacks[MAX_THREADS][1 << 16];
unsigned started;
State state;
void (*kernel)(void**);
void** kernel_arguments;
double offered[32], swapped[32];

void pause(State why) {
    state = why;
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

void fiber() {
    for (;;) {
        kernel(kernel_arguments);
        pause(DONE);
    }
}

State resume(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return state;
    if (thread < started) _longjmp(fibers[thread], 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
    makecontext(&context, fiber, 0);
    started++;
    setcontext(&context);
    __builtin_unreachable();
}

// False if the lanes part ways at a point that all of them must reach.
bool run_warp(unsigned first, State& reached) {
    do {
        reached = resume(first);
        for (unsigned lane = 1; lane < 32; lane++)
            if (resume(first + lane) != reached) return false;
        __builtin_memcpy(swapped, offered, sizeof swapped);
    } while (reached == AT_WARP_SWAP);
    return true;
}

const char* fail(const char* message) {
    started = 0;
    return message;
}
}  // namespace

void __syncthreads() { pause(AT_BARRIER); }

const double* swap_in_warp(double value) {
    offered[threadIdx.x % 32] = value;
    pause(AT_WARP_SWAP);
    return swapped;
}

const char* run_grid(unsigned blocks, unsigned threads, void (*body)(void**), void** arguments) {
    if (!blocks || !threads || threads % 32 || threads > MAX_THREADS) return "invalid configuration";
    gridDim.x = blocks, blockDim.x = threads, kernel = body, kernel_arguments = arguments;
    // A GPU promises no order of blocks; backwards is the likeliest to show a kernel that counts on one.
    for (blockIdx.x = blocks; blockIdx.x--;) {
        State reached, of_first_warp = DONE;
        do {
            for (unsigned first = 0; first < threads; first += 32) {
                if (!run_warp(first, reached)) return fail("a warp diverged");
                if (!first) of_first_warp = reached;
                if (reached != of_first_warp) return fail("a warp missed a barrier");
            }
        } while (reached == AT_BARRIER);
    }
    return nullptr;
}
