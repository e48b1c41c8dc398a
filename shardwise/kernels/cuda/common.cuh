// Shared by all kernels. A thread handles N neighbouring elements at a time, so that loads are wide.
// Blocks have a multiple of 32 threads. Arithmetic is in `Wide<T>`: float for 16-bit floats.

#include <cuda_fp16.h>

typedef long long Index;

// Only storage, so that no GPU generation or header is needed for it.
struct Bfloat16 { unsigned short bits; };

__device__ inline float widen(Bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ inline float widen(__half x) { return __half2float(x); }
__device__ inline float widen(float x) { return x; }
__device__ inline double widen(double x) { return x; }

__device__ inline void narrow(Bfloat16& to, float x) {
    const unsigned bits = __float_as_uint(x);
    // To nearest, ties to even.
    to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
__device__ inline void narrow(__half& to, float x) { to = __float2half_rn(x); }
__device__ inline void narrow(float& to, float x) { to = x; }
__device__ inline void narrow(double& to, double x) { to = x; }

template <class T> struct Widened { typedef float type; };
template <> struct Widened<double> { typedef double type; };
template <class T> using Wide = typename Widened<T>::type;

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    T at[N];
};

#define EACH_IN_PACK(k) _Pragma("unroll") for (int k = 0; k < N; k++)
#define EACH_ELEMENT(i, size) \
    for (Index i = ((Index)blockIdx.x * blockDim.x + threadIdx.x) * N; i < size; i += (Index)gridDim.x * blockDim.x * N)
#define EACH_ROW(row, rows) for (Index row = blockIdx.x; row < rows; row += gridDim.x)
#define EACH_COLUMN(i, columns) for (Index i = threadIdx.x * N; i < columns; i += blockDim.x * N)

template <int N, class T> __device__ inline Pack<Wide<T>, N> load(const T* from) {
    const Pack<T, N> stored = *reinterpret_cast<const Pack<T, N>*>(from);
    Pack<Wide<T>, N> values;
    EACH_IN_PACK(k) values.at[k] = widen(stored.at[k]);
    return values;
}

template <int N, class T> __device__ inline void store(T* to, const Pack<Wide<T>, N>& values) {
    Pack<T, N> stored;
    EACH_IN_PACK(k) narrow(stored.at[k], values.at[k]);
    *reinterpret_cast<Pack<T, N>*>(to) = stored;
}

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000u); }

struct Sum {
    template <class W> __device__ static W of(W a, W b) { return a + b; }
};
// Keeps NaN, as NumPy's does.
struct Max {
    template <class W> __device__ static W of(W a, W b) { return a > b || a != a ? a : b; }
};

// Every thread of the block calls it, and gets the result. The order is fixed, so replicas agree bit for bit.
template <class Reduction, class W> __device__ W over_block(W value) {
    __shared__ W by_warp[32];
    for (int distance = 16; distance; distance /= 2)
        value = Reduction::of(value, __shfl_xor_sync(0xffffffffu, value, distance));
    // Other warps may still be reading the last call's values.
    __syncthreads();
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = by_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value = Reduction::of(value, by_warp[warp]);
    return value;
}

template <int N, class T> __device__ Wide<T> row_maximum(const T* row, Index columns) {
    Wide<T> peak = minus_infinity();
    EACH_COLUMN(i, columns) {
        const auto x = load<N>(row + i);
        EACH_IN_PACK(k) peak = Max::of(peak, x.at[k]);
    }
    return over_block<Max>(peak);
}
