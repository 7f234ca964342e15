// The AdamW update and the dynamic loss scale. The gradient norm decides on the GPU whether an update is skipped.
#include "array.cuh"

DEVICE bool is_finite_norm(Array grad_norm) { return *grad_norm.as<float>() < infinity(); }

struct CountUpdate {
    // An I32 scalar: the updates that were not skipped.
    Array updates;
    Array grad_norm;
};

KERNEL(1, count_update, CountUpdate) {
    int& updates = *params.updates.as<int>();
    if (is_finite_norm(params.grad_norm) && updates < 0x7fffffff) ++updates;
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
    if (!is_finite_norm(params.grad_norm)) return;
    int updates = *params.updates.as<int>();
    float step_size = params.learning_rate / bias_correction(params.beta1, updates);
    float std_correction = 1 / sqrtf(bias_correction(params.beta2, updates));
    float decay = 1 - params.learning_rate * params.weight_decay;
    float grad_scale = params.grad_scale ? *params.grad_scale.as<float>() : 1;
    ROLLED for (i64 index = 4 * thread_in_grid(); index < params.elements; index += 4 * threads_in_grid()) {
        int count = count_within(params.elements - index, 4);
        Quad w = (params.master ? params.master : params.weights).load(index, count);
        Quad g = params.gradient.load(index, count);
        Quad m = params.mean.load(index, count);
        Quad v = params.variance.load(index, count);
        UNROLLED_FOR(i, 4) {
            g.at[i] *= grad_scale;
            m.at[i] = m.at[i] * params.beta1 + g.at[i] * (1 - params.beta1);
            v.at[i] = v.at[i] * params.beta2 + g.at[i] * (1 - params.beta2) * g.at[i];
            w.at[i] = w.at[i] * decay - step_size * (m.at[i] / (sqrtf(v.at[i]) * std_correction + params.epsilon));
        }
        params.mean.store(index, count, m);
        params.variance.store(index, count, v);
        params.weights.store(index, count, w);
        if (params.master) params.master.store(index, count, w);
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
    const LossScaleState old = *params.state.as<LossScaleState>();
    const bool is_good = is_finite_norm(params.grad_norm);
    const bool is_dynamic = params.growth_interval > 0;
    const bool should_grow = is_good && old.good_updates + 1 >= params.growth_interval;
    const float factor = !is_dynamic ? 1 : !is_good ? 0.5f : should_grow ? 2 : 1;

    LossScaleState next;
    next.scale = fminf(fmaxf(old.scale * factor, params.min_scale), params.max_scale);
    next.inverse = 1 / next.scale;
    next.good_updates = is_good && !should_grow ? old.good_updates + 1 : 0;
    next.skipped = old.skipped + !is_good;
    next.was_skipped = !is_good;
    next.adapts = is_dynamic;
    *params.next_state.as<LossScaleState>() = next;
}
