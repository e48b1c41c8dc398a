// (x - mean) * rstd, from halves, since the difference of two floats can overflow.
template <class W> __device__ inline W normal_of(W x, W mean, W rstd) {
    return (x * W(0.5) - mean * W(0.5)) * rstd * W(2);
}

// A row's mean and the reciprocal of its deviation, with sums taken in S. Returns the variance plus eps.
template <int N, class S, class T>
__device__ S measure(Wide<T>& mean, Wide<T>& rstd, const T* row, Index columns, bool centered, double eps) {
    S center = 0, squares = 0;
    if (centered) {
        EACH_COLUMN(i, columns) {
            const auto values = load<N>(row + i);
            EACH_IN_PACK(k) center += values.at[k];
        }
        center = over_block<Sum>(center) / S(columns);
    }
    EACH_COLUMN(i, columns) {
        const auto values = load<N>(row + i);
        EACH_IN_PACK(k) squares += (values.at[k] - center) * (values.at[k] - center);
    }
    const S variance = over_block<Sum>(squares) / S(columns) + S(eps);
    mean = center;
    rstd = 1 / sqrt(variance);
    return variance;
}

// Layer norm; RMS norm where `means` is null. `weight` and `bias` may be null too.
template <int N, class T, class P>
__global__ void normalize(
    T* out, Wide<T>* means, Wide<T>* rstds, const T* x, const P* weight, const P* bias, double eps,
    Index rows, Index columns
) {
    typedef Wide<T> W;
    EACH_ROW(row, rows) {
        const Index start = row * columns;
        W mean, rstd;
        // Most GPUs are slow at double, so it is kept for rows whose squares a float cannot hold.
        const W variance = measure<N, W>(mean, rstd, x + start, columns, means != nullptr, eps);
        if (sizeof(W) < sizeof(double) && !(variance > W(1e-30) && variance < W(1e30)))
            measure<N, double>(mean, rstd, x + start, columns, means != nullptr, eps);
        if (threadIdx.x == 0) {
            rstds[row] = rstd;
            if (means) means[row] = mean;
        }
        EACH_COLUMN(i, columns) {
            auto values = load<N>(x + start + i);
            EACH_IN_PACK(k) values.at[k] = normal_of(values.at[k], mean, rstd);
            if (weight) {
                const auto scales = load<N>(weight + i);
                EACH_IN_PACK(k) values.at[k] *= scales.at[k];
            }
            if (bias) {
                const auto shifts = load<N>(bias + i);
                EACH_IN_PACK(k) values.at[k] += shifts.at[k];
            }
            store<N>(out + start + i, values);
        }
    }
}

template <int N, class P> __device__ inline Pack<Wide<P>, N> scales_at(const P* weight, Index i) {
    if (weight) return load<N>(weight + i);
    Pack<Wide<P>, N> ones;
    EACH_IN_PACK(k) ones.at[k] = 1;
    return ones;
}

// `sums` has shape (blocks, 2, columns) and starts as zeros. Each block adds its rows' terms of the weight's
// and the bias's gradients to its own part: atomic adds would have no fixed order.
template <int N, class T, class G, class P>
__global__ void normalize_gradient(
    T* dx, Wide<T>* sums, const T* x, const G* g, const P* weight, const Wide<T>* means, const Wide<T>* rstds,
    Index rows, Index columns
) {
    typedef Wide<T> W;
    W *dweight = sums + 2 * columns * blockIdx.x, *dbias = dweight + columns;
    EACH_ROW(row, rows) {
        const Index start = row * columns;
        const W mean = means ? means[row] : 0, rstd = rstds[row];
        W along = 0, level = 0;
        EACH_COLUMN(i, columns) {
            const auto values = load<N>(x + start + i), dy = load<N>(g + start + i), scales = scales_at<N>(weight, i);
            EACH_IN_PACK(k) {
                level += dy.at[k] * scales.at[k];
                along += dy.at[k] * scales.at[k] * normal_of(values.at[k], mean, rstd);
            }
        }
        along = over_block<Sum>(along) / W(columns);
        level = means ? over_block<Sum>(level) / W(columns) : 0;
        EACH_COLUMN(i, columns) {
            const auto dy = load<N>(g + start + i), scales = scales_at<N>(weight, i);
            auto values = load<N>(x + start + i), weight_sum = load<N>(dweight + i), bias_sum = load<N>(dbias + i);
            EACH_IN_PACK(k) {
                const W normal = normal_of(values.at[k], mean, rstd);
                weight_sum.at[k] += dy.at[k] * normal;
                bias_sum.at[k] += dy.at[k];
                values.at[k] = (dy.at[k] * scales.at[k] - normal * along - level) * rstd;
            }
            store<N>(dx + start + i, values);
            store<N>(dweight + i, weight_sum);
            store<N>(dbias + i, bias_sum);
        }
    }
}
