// CUDA's entry points, for one H100 that never runs a kernel. Its memory is the host's, and starts as zeros.
// driver.py sends each call to the function of its name here, after "dry_", or else to dry_other.
#include <stdlib.h>
#include <string.h>
#include <cuda_runtime_api.h>
#include <library_types.h>

long launches, host_waits;

#define ANSWER(name, value, ...) int dry_##name(__VA_ARGS__) { *out = value; return 0; }
#define HANDLE(name) ANSWER(name, &launches, void** out)
#define SAME(name, model) int dry_##name() __attribute__((alias("dry_" #model)));

int dry_other() { return 0; }

ANSWER(cudaGetDeviceCount, 1, int* out)
ANSWER(cudaGetDevice, 0, int* out)
SAME(cuCtxGetDevice, cudaGetDevice)
ANSWER(cudaDriverGetVersion, CUDART_VERSION, int* out)
SAME(cudaRuntimeGetVersion, cudaDriverGetVersion)
SAME(cuDriverGetVersion, cudaDriverGetVersion)
SAME(getLocalRuntimeVersion, cudaDriverGetVersion)
ANSWER(cudaStreamIsCapturing, 0, void* stream, int* out)
SAME(cublasGetMathMode, cudaStreamIsCapturing)
SAME(cublasGetPointerMode, cudaStreamIsCapturing)
// Of a kernel's attributes only the first, its most threads, is not zero.
ANSWER(cuFuncGetAttribute, attribute ? 0 : 1024, int* out, int attribute)
ANSWER(cusolverGetProperty, part == MAJOR_VERSION ? 11 : 7, int part, int* out)

// The work space that a plan needs. CuPy links these two directly.
typedef long L;
int cufftMakePlan1d(L plan, L n, L type, L batch, size_t* out) { return *out = 0; }
int cufftMakePlanMany(L plan, L rank, L n, L a, L b, L c, L d, L e, L f, L type, L batch, size_t* out) {
    return *out = 0;
}

HANDLE(cuCtxGetCurrent)
HANDLE(cuModuleLoadData)
HANDLE(cuModuleGetFunction)
HANDLE(cudaEventCreateWithFlags)
HANDLE(cudaStreamCreateWithFlags)
HANDLE(cublasCreate)
HANDLE(cusolverDnCreate)

const char* dry_cudaGetErrorName() { return "no GPU"; }
const char* dry_cudaGetErrorString() { return "no GPU"; }

int dry_cudaDeviceGetPCIBusId(char* out, int size) { return !strncpy(out, "0000:00:00.0", size); }

int dry_cudaGetDeviceProperties(struct cudaDeviceProp* out) {
    *out = (struct cudaDeviceProp){.name = "dry run", .warpSize = 32, .major = 9};
    return 0;
}

int dry_cudaDeviceGetAttribute(int* out, enum cudaDeviceAttr attribute) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *out = 9; break;
        case cudaDevAttrComputeCapabilityMinor: *out = 0; break;
        case cudaDevAttrWarpSize: *out = 32; break;
        case cudaDevAttrMaxThreadsPerBlock: *out = 1024; break;
        default: *out = 1 << 16;
    }
    return 0;
}

int dry_cudaPointerGetAttributes(struct cudaPointerAttributes* out) {
    *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    return 0;
}

int dry_cudaMalloc(void** out, size_t size) {
    if (posix_memalign(out, 256, size)) return cudaErrorMemoryAllocation;
    return !memset(*out, 0, size);
}
SAME(cudaHostAlloc, cudaMalloc)

int dry_cudaFree(void* memory) {
    free(memory);
    return 0;
}
SAME(cudaFreeHost, cudaFree)

int dry_cudaMemset(void* memory, int byte, size_t size) {
    memset(memory, byte, size);
    return 0;
}
SAME(cudaMemsetAsync, cudaMemset)

int dry_cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind) {
    memmove(to, from, size);
    host_waits += kind == cudaMemcpyDeviceToHost;
    return 0;
}
SAME(cudaMemcpy, cudaMemcpyAsync)

int dry_cudaStreamSynchronize() { return !++host_waits; }
SAME(cudaDeviceSynchronize, cudaStreamSynchronize)
SAME(cudaEventSynchronize, cudaStreamSynchronize)

int dry_cuLaunchKernel() { return !++launches; }
