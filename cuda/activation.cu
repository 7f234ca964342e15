// Activations and their gradients, with a fused cast. A gated activation's input rows are [gate | linear].
#include "activation.cuh"
#include "aligned.cuh"

// One kernel serves both passes, since they differ only in their last step.
struct ActivationPass {
    Emit emit;
    Array input;
    // Absent in the forward pass.
    Array grad_output;
    // The columns of the forward pass's output.
    i64 width;
    Formula formula;
};

// This file is compiled twice. The build for sm_80 holds the general kernels below, and every GPU loads it.
#if __CUDA_ARCH__ < 890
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
#else
// The build for sm_89 holds faster kernels for aligned bf16 tensors. GPUs from Ada on load it as well.

// Either pass of a swish without a gate, or the forward pass of one with a gate.
KERNEL(TILE_THREADS, activation_aligned, ActivationPass) {
    // The linear half starts `width` elements of two bytes into each row.
    const Array second_input = params.formula.gated ? Array{params.input.data + 2 * params.width} : params.grad_output;
    const i64 stride = params.width * (1 + params.formula.gated);
    emit_aligned(params.emit, params.input, stride, second_input, stride, [&](uint2 first_pairs, uint2 second_pairs) {
        Quad x = unpacked(first_pairs);
        Quad second = unpacked(second_pairs);
        if (params.grad_output) {
            UNROLLED_FOR(i, 4) x.at[i] = second.at[i] * params.formula.at(SWISH, x.at[i]).y;
        } else {
            UNROLLED_FOR(i, 4) x.at[i] = params.formula.at(SWISH, x.at[i]).x;
            if (params.formula.gated)
                UNROLLED_FOR(i, 4) x.at[i] *= params.formula.factor(second.at[i]);
        }
        return packed(x);
    });
}
#endif
