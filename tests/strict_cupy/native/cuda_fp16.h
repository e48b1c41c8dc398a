// What the kernels use of CUDA, for g++. It includes no system header, which keeps each compile short.
#pragma once

#define __device__
#define __global__
// Blocks run one after another, so they can share.
#define __shared__ static

struct Dim { unsigned x; };
extern Dim threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
// Gives all 32 lanes each other's values.
const double* swap_in_warp(double value);
const char* run_grid(unsigned blocks, unsigned threads, void (*body)(void**), void** arguments);

template <class W> W __shfl_xor_sync(unsigned, W value, int mask) {
    return swap_in_warp(value)[threadIdx.x % 32 ^ mask];
}
inline unsigned __ballot_sync(unsigned, bool vote) {
    const double* votes = swap_in_warp(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
    return bits;
}
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

struct __half { _Float16 value; };
inline float __half2float(__half x) { return x.value; }
inline __half __float2half_rn(float x) { return {_Float16(x)}; }

#define memcpy __builtin_memcpy
#define MATH(name)                                                   \
    inline float name(float x) { return __builtin_##name##f(x); }    \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define MATH2(name)                                                              \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
MATH(exp) MATH(exp2) MATH(expm1) MATH(log) MATH(log2) MATH(log10) MATH(log1p) MATH(sqrt) MATH(cbrt)
MATH(sin) MATH(cos) MATH(tan) MATH(sinh) MATH(cosh) MATH(tanh) MATH(erf) MATH(erfc)
MATH(asin) MATH(acos) MATH(atan) MATH(asinh) MATH(acosh) MATH(atanh)
MATH(fabs) MATH(floor) MATH(ceil) MATH(trunc) MATH(rint)
MATH2(pow) MATH2(atan2) MATH2(hypot) MATH2(copysign) MATH2(fmod)

// A parameter's type, in the code that emulator.py gives to arguments.
template <class T> constexpr int kind_of() {
    if constexpr (__is_same(T, bool)) return 100 + sizeof(T);
    else if constexpr (__is_same(T, __half)) return 300 + sizeof(T);
    else if constexpr (__is_class(T)) return 400 + sizeof(T);
    else return (T(0.5) == 0 ? 200 : 300) + sizeof(T);
}
template <class T> constexpr int code_of = kind_of<T>();
template <class T> constexpr int code_of<T*> = 1000 + kind_of<T>();
template <class T> constexpr int code_of<const T*> = 1000 + kind_of<T>();

template <auto kernel> struct Entry;
template <class... Parameters, void (*kernel)(Parameters...)> struct Entry<kernel> {
    static constexpr int codes[] = {code_of<Parameters>..., 0};
    struct Call {
        Call(Parameters... values) { kernel(values...); }
    };
    // Braces evaluate from left to right.
    static void body(void** arguments) { Call{*static_cast<Parameters*>(*arguments++)...}; }
};

#define EXPORT(...)                                                                       \
    extern "C" const int* parameters() { return Entry<&__VA_ARGS__>::codes; }             \
    extern "C" const char* launch(unsigned blocks, unsigned threads, void** arguments) { \
        return run_grid(blocks, threads, Entry<&__VA_ARGS__>::body, arguments);           \
    }
