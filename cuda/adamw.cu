#include "array.cuh"

struct AdamW {
    Array weights, master, gradient, mean, variance, updates, norm, factor;
    i64 elements;
    Real learning_rate, beta1, beta2, epsilon, weight_decay;

    DEVICE bool is_skipped() const { return !(*norm.as<float>() < infinity()); }
};

KERNEL(1, count_update, AdamW) {
    int& updates = *a.updates.as<int>();
    if (!a.is_skipped() && updates < 0x7fffffff) ++updates;
}

DEVICE float correction(double beta, int updates) {
    double power = 1;
    for (; updates; updates /= 2, beta *= beta) power *= updates % 2 ? beta : 1;
    return 1 - power;
}

KERNEL(256, update, AdamW) {
    if (a.is_skipped()) return;
    int updates = *a.updates.as<int>();
    float step = a.learning_rate / correction(a.beta1, updates), spread = 1 / sqrtf(correction(a.beta2, updates));
    float decay = 1 - a.learning_rate * a.weight_decay, factor = a.factor ? *a.factor.as<float>() : 1;
    ROLLED for (i64 index = 4 * thread_in_grid(); index < a.elements; index += 4 * threads_in_grid()) {
        int count = clamped(a.elements - index, 4);
        Quad w = (a.master ? a.master : a.weights).load(index, count), g = a.gradient.load(index, count);
        Quad m = a.mean.load(index, count), v = a.variance.load(index, count);
        EACH(i, 4) {
            g.at[i] *= factor;
            m.at[i] = m.at[i] * a.beta1 + g.at[i] * (1 - a.beta1);
            v.at[i] = v.at[i] * a.beta2 + g.at[i] * (1 - a.beta2) * g.at[i];
            w.at[i] = w.at[i] * decay - step * (m.at[i] / (sqrtf(v.at[i]) * spread + a.epsilon));
        }
        a.mean.store(index, count, m);
        a.variance.store(index, count, v);
        a.weights.store(index, count, w);
        if (a.master) a.master.store(index, count, w);
    }
}

struct Ledger {
    float scale, inverse, good_updates, skipped, was_skipped, adapts;
};

struct Advance {
    Array old, next, norm;
    Real growth_interval, least_scale, most_scale;
};

KERNEL(1, advance, Advance) {
    const Ledger old = *a.old.as<Ledger>();
    const bool is_good = *a.norm.as<float>() < infinity(), adapts = a.growth_interval > 0;
    const bool grows = is_good && old.good_updates + 1 >= a.growth_interval;
    const float factor = !adapts ? 1 : !is_good ? 0.5f : grows ? 2 : 1;
    const float scale = fminf(fmaxf(old.scale * factor, a.least_scale), a.most_scale);
    *a.next.as<Ledger>() = {
        scale,           1 / scale,    is_good && !grows ? old.good_updates + 1 : 0, old.skipped + !is_good,
        float(!is_good), float(adapts)};
}
