#include "activation.cuh"
#include "aligned.cuh"

struct Activation {
    Emit emit;
    // Without a gradient, this is the forward pass.
    Array input, gradient;
    i64 width;
    Formula formula;
};

#if __CUDA_ARCH__ < 890
// Fills in the forward value or the gradient of the gate, and for two PARTS the linear half's gradient.
template <int PARTS>
DEVICE void activate(const Activation& a) {
    emit_parts<PARTS>(a.emit, [&](i64 row, i64 column, int count, Quad* out) {
        i64 first = row * a.width * (1 + a.formula.gated) + column;
        Quad gates = a.input.load(first, count), linears = a.input.load(first + a.width, a.formula.gated ? count : 0);
        Quad gradients = a.gradient ? a.gradient.load(row * a.width + column, count) : Quad{};
        EACH(i, 4) {
            float gate = gates.at[i], linear = linears.at[i], gradient = gradients.at[i];
            float2 f = a.formula.at(a.formula.curve, gate);
            float factor = a.formula.gated ? a.formula.factor(linear) : 1;
            out[0].at[i] = !a.gradient ? f.x * factor : gate > a.formula.limit ? 0 : gradient * f.y * factor;
            if (PARTS == 2) out[PARTS - 1].at[i] = fabsf(linear) > a.formula.limit ? 0 : gradient * f.x;
        }
    });
}

KERNEL(TILE_THREADS, activation, Activation) { activate<1>(a); }
KERNEL(TILE_THREADS, gated_backward, Activation) { activate<2>(a); }
#else
// Either pass of a swish without a gate, or the forward pass of one with a gate.
KERNEL(TILE_THREADS, activation_aligned, Activation) {
    const Array second = a.formula.gated ? Array{a.input.data + 2 * a.width} : a.gradient;
    const i64 stride = a.width * (1 + a.formula.gated);
    emit_aligned(a.emit, a.input, stride, second, stride, [&](uint2 first_pairs, uint2 second_pairs) {
        Quad x = unpacked(first_pairs), other = unpacked(second_pairs);
        if (a.gradient)
            EACH(i, 4) x.at[i] = other.at[i] * a.formula.at(SWISH, x.at[i]).y;
        else {
            EACH(i, 4) x.at[i] = a.formula.at(SWISH, x.at[i]).x;
            if (a.formula.gated)
                EACH(i, 4) x.at[i] *= a.formula.factor(other.at[i]);
        }
        return packed(x);
    });
}
#endif
