// `numbers` are in the order that the plain kernels give them.

struct Sgd {
    template <class W> __device__ static void step(W& param, W grad, const W* numbers, bool moves, W& velocity, W&) {
        W direction = grad + numbers[1] * param;
        if (moves) {
            velocity = numbers[2] * velocity + direction;
            direction = numbers[3] * direction + numbers[4] * velocity;
        }
        param -= numbers[0] * direction;
    }
};

struct AdamW {
    template <class W> __device__ static void step(W& param, W grad, const W* numbers, bool, W& mean, W& square) {
        mean += numbers[1] * (grad - mean);
        square += numbers[2] * (grad * grad - square);
        param = param * numbers[0] - numbers[3] * mean / (sqrt(square) * numbers[4] + numbers[5]);
    }
};

// `remainder` is what rounding a 16-bit parameter lost. It and the two arrays of state may be null.
template <int N, class Rule, class T, class G>
__global__ void update(
    T* param, const G* grad, const Wide<T>* numbers, Wide<T>* remainder, Wide<T>* first, Wide<T>* second, Index size
) {
    EACH_ELEMENT(i, size) {
        Pack<Wide<T>, N> values = load<N>(param + i), lost = {}, state[2] = {};
        const auto gradients = load<N>(grad + i);
        if (remainder) lost = load<N>(remainder + i);
        if (first) state[0] = load<N>(first + i);
        if (second) state[1] = load<N>(second + i);
        EACH_IN_PACK(k) {
            values.at[k] += lost.at[k];
            Rule::step(values.at[k], gradients.at[k], numbers, first != nullptr, state[0].at[k], state[1].at[k]);
            T rounded;
            narrow(rounded, values.at[k]);
            lost.at[k] = values.at[k] - widen(rounded);
        }
        store<N>(param + i, values);
        if (remainder) store<N>(remainder + i, lost);
        if (first) store<N>(first + i, state[0]);
        if (second) store<N>(second + i, state[1]);
    }
}
