#include "emit.cuh"

enum Curve { SWISH, ERF, RELU, SQUARED_RELU, SIGMOID };

struct Activation {
    Emit emit;
    // Without a gradient, this is the forward pass.
    Array input, gradient;
    i64 width, gated, curve;
    Real linear, cubic, limit, offset;
};

// The curve's value and slope.
DEVICE float2 curve(const Activation& a, float x) {
    if (a.curve == ERF) {
        float below = 0.5f * erfcf(-0.70710678f * x);
        return {x * below, below + x * 0.3989423f * expf(-0.5f * x * x)};
    }
    float positive = x < 0 ? 0 : x;
    if (a.curve == RELU) return {positive, x > 0 ? 1 : positive};
    if (a.curve == SQUARED_RELU) return {positive * positive, 2 * positive};
    // The cap keeps the square of a huge input from turning into 0 * inf.
    float square = fminf(x * x, 1e12f), z = a.curve == SIGMOID ? x : x * (a.linear + a.cubic * square);
    float decay = expf(-fabsf(z)), large = 1 / (1 + decay), small = decay * large;
    float open = z < 0 ? small : large, shut = z < 0 ? large : small;
    if (a.curve == SIGMOID) return {open, open * shut};
    return {x * open, open + x * shut * open * (a.linear + 3 * a.cubic * square)};
}

// Fills in the forward value or the gradient of the gate, and for two PARTS the linear half's gradient.
template <int PARTS>
DEVICE void activate(const Activation& a) {
    emit_parts<PARTS>(a.emit, [&](i64 row, i64 column, int count, Quad* out) {
        i64 first = row * a.width * (1 + a.gated) + column;
        Quad gates = a.input.load(first, count), linears = a.input.load(first + a.width, a.gated ? count : 0);
        Quad gradients = a.gradient ? a.gradient.load(row * a.width + column, count) : Quad{};
        EACH(i, 4) {
            float gate = gates.at[i], linear = linears.at[i], gradient = gradients.at[i];
            float2 f = curve(a, gate > a.limit ? a.limit : gate);
            float factor = a.gated ? (linear > a.limit    ? a.limit
                                      : linear < -a.limit ? -a.limit
                                                          : linear) +
                                         a.offset
                                   : 1;
            out[0].at[i] = !a.gradient ? f.x * factor : gate > a.limit ? 0 : gradient * f.y * factor;
            if (PARTS == 2) out[PARTS - 1].at[i] = fabsf(linear) > a.limit ? 0 : gradient * f.x;
        }
    });
}

KERNEL(TILE_THREADS, activation, Activation) { activate<1>(a); }
KERNEL(TILE_THREADS, gated_backward, Activation) { activate<2>(a); }
