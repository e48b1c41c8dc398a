// The softmax of scale * scores, in place, over the keys up to query + diagonal. The others get weight zero.
template <int N, class T>
__global__ void weigh(T* scores, double scale, Index diagonal, Index queries, Index rows, Index keys) {
    EACH_ROW(row, rows) {
        T* own = scores + row * keys;
        const Index reach = row % queries + diagonal + 1, seen = reach < keys ? reach : keys;
        T peak = minus_infinity(), total = 0;
        EACH_COLUMN(i, seen) {
            const auto x = load<N>(own + i);
            EACH_IN_PACK(k) if (i + k < seen) peak = Max::of(peak, x.at[k] * T(scale));
        }
        peak = over_block<Max>(peak);
        // A query that sees no key has weights of zero, not NaN.
        if (peak == minus_infinity()) peak = 0;
        EACH_COLUMN(i, seen) {
            auto x = load<N>(own + i);
            EACH_IN_PACK(k) total += x.at[k] = i + k < seen ? exp(x.at[k] * T(scale) - peak) : T(0);
            store<N>(own + i, x);
        }
        total = over_block<Sum>(total);
        const T norm = total == 0 ? 0 : 1 / total;
        EACH_COLUMN(i, keys) {
            Pack<T, N> x = {};
            if (i < seen) x = load<N>(own + i);
            EACH_IN_PACK(k) x.at[k] *= norm;
            store<N>(own + i, x);
        }
    }
}
