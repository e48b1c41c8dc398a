// This rank holds `length` rows of a table, from `first` on.

// `record` is a flag, and one of the ids that raised it.
template <int N>
__global__ void check_ids(Index* record, const Index* ids, Index length, bool skips, Index skip, Index size) {
    EACH_ELEMENT(i, size) EACH_IN_PACK(k) {
        const Index id = ids[i + k];
        if ((id < 0 || id >= length) && !(skips && id == skip)) {
            record[0] = 1;
            record[1] = id;
        }
    }
}

__device__ inline bool holds(Index id, Index first, Index length, Index skip) {
    return first <= id && id < first + length && id != skip;
}

template <int N, class T>
__global__ void look_up(
    T* found, const T* table, const Index* ids, Index first, Index length, Index skip, Index count, Index columns
) {
    EACH_ROW(at, count) {
        const Index id = ids[at];
        EACH_COLUMN(i, columns) {
            Pack<Wide<T>, N> values = {};
            if (holds(id, first, length, skip)) values = load<N>(table + (id - first) * columns + i);
            store<N>(found + at * columns + i, values);
        }
    }
}

// Adds up this thread's columns of the values whose id is ids[at], in order. False if `at` is not the first.
// The warp compares 32 ids at a time, so threads past the last column take part too.
template <int N, class G>
__device__ bool sum_repeats(
    Pack<Wide<G>, N>& total, const G* values, const Index* ids, Index at, Index count, Index i, Index columns
) {
    for (Index start = 0; start < count; start += 32) {
        const Index own = start + threadIdx.x % 32;
        unsigned matches = __ballot_sync(0xffffffffu, own < count && ids[own] == ids[at]);
        for (; matches; matches &= matches - 1) {
            const Index match = start + __ffs(matches) - 1;
            if (match < at) return false;
            if (i >= columns) continue;
            const auto term = load<N>(values + match * columns + i);
            EACH_IN_PACK(k) total.at[k] += term.at[k];
        }
    }
    return true;
}

// The block of an id's first occurrence does all of its additions: atomic adds would have no fixed order.
template <int N, class T, class G>
__global__ void add_to_rows(
    T* table, const G* values, const Index* ids, Index first, Index length, Index skip, Index count, Index columns
) {
    EACH_ROW(at, count) {
        if (!holds(ids[at], first, length, skip)) continue;
        T* row = table + (ids[at] - first) * columns;
        for (Index tile = 0; tile < columns; tile += blockDim.x * N) {
            const Index i = tile + threadIdx.x * N;
            Pack<Wide<T>, N> total = {};
            if (i < columns) total = load<N>(row + i);
            if (!sum_repeats<N>(total, values, ids, at, count, i, columns)) break;
            if (i < columns) store<N>(row + i, total);
        }
    }
}
