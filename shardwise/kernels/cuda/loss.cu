// This rank holds the classes from `first` on. A label outside them matches no column.

template <int N, class T> __global__ void row_maxima(T* peaks, const T* logits, Index rows, Index columns) {
    EACH_ROW(row, rows) {
        const Wide<T> peak = row_maximum<N>(logits + row * columns, columns);
        if (threadIdx.x == 0) narrow(peaks[row], peak);
    }
}

template <int N, class T>
__global__ void row_terms(
    Wide<T>* terms, const T* logits, const Index* labels, const Wide<T>* peaks, Index first, Index rows, Index columns
) {
    EACH_ROW(row, rows) {
        const Index start = row * columns, label = labels[row] - first;
        const Wide<T> peak = peaks[row];
        Wide<T> total = 0;
        EACH_COLUMN(i, columns) {
            const auto values = load<N>(logits + start + i);
            EACH_IN_PACK(k) total += exp(values.at[k] - peak);
        }
        total = over_block<Sum>(total);
        if (threadIdx.x == 0) {
            terms[2 * row] = total;
            terms[2 * row + 1] = 0 <= label && label < columns ? widen(logits[start + label]) - peak : 0;
        }
    }
}

template <int N, class T>
__global__ void logits_gradient(
    T* out, const T* logits, const Index* labels, const Wide<T>* peaks, const Wide<T>* g, Index first,
    Index rows, Index columns
) {
    EACH_ROW(row, rows) {
        const Index start = row * columns, label = labels[row] - first;
        const Wide<T> peak = peaks[row], of_total = g[2 * row], of_label = g[2 * row + 1];
        EACH_COLUMN(i, columns) {
            auto values = load<N>(logits + start + i);
            EACH_IN_PACK(k) {
                // An ignored row gets zeros, even if it holds NaN.
                values.at[k] = of_total == 0 ? 0 : exp(values.at[k] - peak) * of_total;
                if (i + k == label) values.at[k] += of_label;
            }
            store<N>(out + start + i, values);
        }
    }
}
