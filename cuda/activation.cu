// Activations and their gradients, with a fused cast, for any type and shape.
#include "activation_pass.cuh"

// The first part of the output is the forward value or the gate's gradient. The second is the linear half's gradient.
template <int PARTS>
DEVICE void activate(const ActivationPass& params) {
    emit_parts<PARTS>(params.emit, [&](i64 row, i64 column, int count, Quad* out) {
        i64 first = row * params.width * (1 + params.formula.gated) + column;
        Quad gates = params.input.load(first, count);
        Quad linears = params.input.load(first + params.width, params.formula.gated ? count : 0);
        Quad gradients = params.grad_output ? params.grad_output.load(row * params.width + column, count) : Quad{};
        UNROLLED_FOR(i, 4) {
            float gate = gates.at[i];
            float linear = linears.at[i];
            float dy = gradients.at[i];
            auto [value, slope] = params.formula.at(params.formula.curve, gate);
            float factor = params.formula.gated ? params.formula.factor(linear) : 1;
            // An input that was clamped has no gradient.
            out[0].at[i] = !params.grad_output ? value * factor : gate > params.formula.limit ? 0 : dy * slope * factor;
            if (PARTS == 2) out[PARTS - 1].at[i] = fabsf(linear) > params.formula.limit ? 0 : dy * value;
        }
    });
}

KERNEL(TILE_THREADS, activation, ActivationPass) { activate<1>(params); }
KERNEL(TILE_THREADS, gated_backward, ActivationPass) { activate<2>(params); }
