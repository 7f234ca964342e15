// The AdamW update and the dynamic loss scale. The gradient norm decides on the GPU whether an update is skipped.
#include "array.cuh"

DEVICE bool is_finite_norm(Array grad_norm) { return *grad_norm.as<float>() < infinity(); }

struct CountUpdate {
    // An I32 scalar: the updates that were not skipped.
    Array updates;
    Array grad_norm;
};

KERNEL(1, count_update, CountUpdate) {
    int& updates = *a.updates.as<int>();
    if (is_finite_norm(a.grad_norm) && updates < 0x7fffffff) ++updates;
}

struct AdamWUpdate {
    Array weights;
    // The weights in f32, if the parameter is narrower.
    Array master;
    Array gradient;
    // The first and second moments.
    Array mean;
    Array variance;
    // `count_update` has already counted this update.
    Array updates;
    Array grad_norm;
    // An optional scalar that multiplies the gradient, for clipping and unscaling.
    Array grad_scale;
    i64 elements;
    float learning_rate;
    float beta1;
    float beta2;
    float epsilon;
    float weight_decay;
};

// 1 - beta^updates, by repeated squaring.
DEVICE float bias_correction(double beta, int updates) {
    double power = 1;
    for (; updates; updates /= 2, beta *= beta) power *= updates % 2 ? beta : 1;
    return 1 - power;
}

KERNEL(256, update, AdamWUpdate) {
    if (!is_finite_norm(a.grad_norm)) return;
    int updates = *a.updates.as<int>();
    float step_size = a.learning_rate / bias_correction(a.beta1, updates);
    float std_correction = 1 / sqrtf(bias_correction(a.beta2, updates));
    float decay = 1 - a.learning_rate * a.weight_decay;
    float grad_scale = a.grad_scale ? *a.grad_scale.as<float>() : 1;
    ROLLED for (i64 index = 4 * thread_in_grid(); index < a.elements; index += 4 * threads_in_grid()) {
        int count = clamped(a.elements - index, 4);
        Quad w = (a.master ? a.master : a.weights).load(index, count);
        Quad g = a.gradient.load(index, count);
        Quad m = a.mean.load(index, count);
        Quad v = a.variance.load(index, count);
        EACH(i, 4) {
            g.at[i] *= grad_scale;
            m.at[i] = m.at[i] * a.beta1 + g.at[i] * (1 - a.beta1);
            v.at[i] = v.at[i] * a.beta2 + g.at[i] * (1 - a.beta2) * g.at[i];
            w.at[i] = w.at[i] * decay - step_size * (m.at[i] / (sqrtf(v.at[i]) * std_correction + a.epsilon));
        }
        a.mean.store(index, count, m);
        a.variance.store(index, count, v);
        a.weights.store(index, count, w);
        if (a.master) a.master.store(index, count, w);
    }
}

// The elements of an f32 vector. src/kernels/adamw/loss_scale.rs describes them.
struct LossScaleState {
    float scale;
    float inverse;
    float good_updates;
    float skipped;
    float was_skipped;
    float adapts;
};

struct AdvanceLossScale {
    Array state;
    Array next_state;
    Array grad_norm;
    // The scale doubles after this many good updates in a row. With zero it never changes.
    float growth_interval;
    float min_scale;
    float max_scale;
};

KERNEL(1, advance, AdvanceLossScale) {
    const LossScaleState old = *a.state.as<LossScaleState>();
    const bool is_good = is_finite_norm(a.grad_norm);
    const bool is_dynamic = a.growth_interval > 0;
    const bool should_grow = is_good && old.good_updates + 1 >= a.growth_interval;
    const float factor = !is_dynamic ? 1 : !is_good ? 0.5f : should_grow ? 2 : 1;

    LossScaleState next;
    next.scale = fminf(fmaxf(old.scale * factor, a.min_scale), a.max_scale);
    next.inverse = 1 / next.scale;
    next.good_updates = is_good && !should_grow ? old.good_updates + 1 : 0;
    next.skipped = old.skipped + !is_good;
    next.was_skipped = !is_good;
    next.adapts = is_dynamic;
    *a.next_state.as<LossScaleState>() = next;
}
