template <class W> __device__ inline W logistic(W x) { return 1 / (1 + exp(-x)); }

struct Gelu {
    template <class W> __device__ static W gate(W x) { return W(0.5) * erfc(x * W(-0.7071067811865476)); }
    template <class W> __device__ static W value(W x) { return x * gate(x); }
    template <class W> __device__ static W gradient(W x, W g) {
        return g * (gate(x) + x * W(0.3989422804014327) * exp(W(-0.5) * x * x));
    }
};

// x * sigmoid(linear * x + cubic * x^3), which equals the usual form with tanh.
struct ApproximateGelu {
    static constexpr double linear = 1.5957691216057308, cubic = 0.044715 * linear;
    template <class W> __device__ static W logit(W x) { return x * (W(linear) + W(cubic) * x * x); }
    template <class W> __device__ static W value(W x) { return x * logistic(logit(x)); }
    template <class W> __device__ static W gradient(W x, W g) {
        const W gate = logistic(logit(x)), slope = gate * (1 - gate) * x;
        // In this order, a slope of zero meets no overflowed power of x.
        return g * (gate + W(linear) * slope + W(3 * cubic) * slope * x * x);
    }
};

struct Silu {
    template <class W> __device__ static W value(W x) { return x * logistic(x); }
    template <class W> __device__ static W gradient(W x, W g) {
        const W gate = logistic(x);
        return g * gate * (1 + x * (1 - gate));
    }
};

struct Sigmoid {
    template <class W> __device__ static W value(W x) { return logistic(x); }
    template <class W> __device__ static W gradient(W x, W g) { return g * logistic(x) * logistic(-x); }
};

struct Relu {
    template <class W> __device__ static W gradient(W out, W g) { return out > 0 ? g : 0; }
};

template <int N, class Activation, class T> __global__ void activate(T* out, const T* x, Index size) {
    EACH_ELEMENT(i, size) {
        auto values = load<N>(x + i);
        EACH_IN_PACK(k) values.at[k] = Activation::value(values.at[k]);
        store<N>(out + i, values);
    }
}

template <int N, class Activation, class T, class G>
__global__ void activate_gradient(T* out, const T* x, const G* g, Index size) {
    EACH_ELEMENT(i, size) {
        auto values = load<N>(x + i);
        const auto gradients = load<N>(g + i);
        EACH_IN_PACK(k) values.at[k] = Activation::gradient(values.at[k], gradients.at[k]);
        store<N>(out + i, values);
    }
}

template <int N, class T> __global__ void drop(T* out, const T* x, const bool* keep, double scale, Index size) {
    EACH_ELEMENT(i, size) {
        auto values = load<N>(x + i);
        EACH_IN_PACK(k) values.at[k] = keep[i + k] ? values.at[k] * Wide<T>(scale) : 0;
        store<N>(out + i, values);
    }
}

template <int N, class T>
__global__ void softmax(T* out, const T* x, bool logarithm, Index rows, Index columns) {
    EACH_ROW(row, rows) {
        const Index start = row * columns;
        const Wide<T> peak = row_maximum<N>(x + start, columns);
        Wide<T> total = 0;
        EACH_COLUMN(i, columns) {
            const auto values = load<N>(x + start + i);
            EACH_IN_PACK(k) total += exp(values.at[k] - peak);
        }
        total = over_block<Sum>(total);
        const Wide<T> norm = logarithm ? log(total) : 1 / total;
        EACH_COLUMN(i, columns) {
            auto values = load<N>(x + start + i);
            EACH_IN_PACK(k) values.at[k] = logarithm ? values.at[k] - peak - norm : exp(values.at[k] - peak) * norm;
            store<N>(out + start + i, values);
        }
    }
}

template <int N, class T, class G>
__global__ void softmax_gradient(T* dx, const T* out, const G* g, bool logarithm, Index rows, Index columns) {
    EACH_ROW(row, rows) {
        const Index start = row * columns;
        Wide<T> total = 0;
        EACH_COLUMN(i, columns) {
            const auto y = load<N>(out + start + i), dy = load<N>(g + start + i);
            EACH_IN_PACK(k) total += logarithm ? dy.at[k] : y.at[k] * dy.at[k];
        }
        total = over_block<Sum>(total);
        EACH_COLUMN(i, columns) {
            auto y = load<N>(out + start + i);
            const auto dy = load<N>(g + start + i);
            EACH_IN_PACK(k) y.at[k] = logarithm ? dy.at[k] - exp(y.at[k]) * total : y.at[k] * (dy.at[k] - total);
            store<N>(dx + start + i, y);
        }
    }
}
