// As `_mixed` in the plain kernels: the finalizer of SplitMix64, with a salt in the middle.
__device__ inline unsigned long long mixed(unsigned long long word, unsigned long long salt) {
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull ^ salt;
    word = (word ^ word >> 27) * 0x94D049BB133111EBull;
    return word ^ word >> 31;
}

// The 64-bit words come as signed integers, which have the same bits.
template <int N>
__global__ void bernoulli(
    bool* out, const Index* steps, const Index* bases, const Index* key, Index highest, Index run, Index size
) {
    EACH_ELEMENT(i, size) EACH_IN_PACK(k) {
        const unsigned long long counter = (unsigned long long)bases[(i + k) / run] + steps[(i + k) % run];
        out[i + k] = (Index)(mixed(counter, key[1]) >> 1) <= highest;
    }
}
