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

#if __CUDA_ARCH__ < 890
// The first part of the output is the forward value or the gate's gradient. The second is the linear half's gradient.
template <int PARTS>
DEVICE void activate(const ActivationPass& a) {
    emit_parts<PARTS>(a.emit, [&](i64 row, i64 column, int count, Quad* out) {
        i64 first = row * a.width * (1 + a.formula.gated) + column;
        Quad gates = a.input.load(first, count);
        Quad linears = a.input.load(first + a.width, a.formula.gated ? count : 0);
        Quad gradients = a.grad_output ? a.grad_output.load(row * a.width + column, count) : Quad{};
        EACH(i, 4) {
            float gate = gates.at[i];
            float linear = linears.at[i];
            float dy = gradients.at[i];
            auto [value, slope] = a.formula.at(a.formula.curve, gate);
            float factor = a.formula.gated ? a.formula.factor(linear) : 1;
            // An input that was clamped has no gradient.
            out[0].at[i] = !a.grad_output ? value * factor : gate > a.formula.limit ? 0 : dy * slope * factor;
            if (PARTS == 2) out[PARTS - 1].at[i] = fabsf(linear) > a.formula.limit ? 0 : dy * value;
        }
    });
}

KERNEL(TILE_THREADS, activation, ActivationPass) { activate<1>(a); }
KERNEL(TILE_THREADS, gated_backward, ActivationPass) { activate<2>(a); }
#else
// Either pass of a swish without a gate, or the forward pass of one with a gate.
KERNEL(TILE_THREADS, activation_aligned, ActivationPass) {
    // The linear half starts `width` elements of two bytes into each row.
    const Array second_input = a.formula.gated ? Array{a.input.data + 2 * a.width} : a.grad_output;
    const i64 stride = a.width * (1 + a.formula.gated);
    emit_aligned(a.emit, a.input, stride, second_input, stride, [&](uint2 first_pairs, uint2 second_pairs) {
        Quad x = unpacked(first_pairs);
        Quad second = unpacked(second_pairs);
        if (a.grad_output) {
            EACH(i, 4) x.at[i] = second.at[i] * a.formula.at(SWISH, x.at[i]).y;
        } else {
            EACH(i, 4) x.at[i] = a.formula.at(SWISH, x.at[i]).x;
            if (a.formula.gated)
                EACH(i, 4) x.at[i] *= a.formula.factor(second.at[i]);
        }
        return packed(x);
    });
}
#endif
