// sums[bin] is the sum of the terms from starts[bin] up to starts[bin + 1].
template <int N, class T>
__global__ void sum_runs(T* sums, const T* terms, const Index* starts, Index bins, Index) {
    EACH_ROW(bin, bins) {
        T total = 0;
        for (Index i = starts[bin] + threadIdx.x; i < starts[bin + 1]; i += blockDim.x) total += terms[i];
        total = over_block<Sum>(total);
        if (threadIdx.x == 0) sums[bin] = total;
    }
}
