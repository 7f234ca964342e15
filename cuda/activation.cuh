// Every activation as one of a few curves, with or without a gate.
#pragma once
#include "array.cuh"

// src/kernels/activation/cuda.rs passes these by number.
enum Curve { SWISH, ERF, RELU, SQUARED_RELU, SIGMOID };

struct Formula {
    i64 gated;
    i64 curve;
    // A swish is x * sigmoid(linear * x + cubic * x^3), which covers SiLU, quick GELU and the tanh form of GELU.
    Real linear;
    Real cubic;
    // The gate is capped at `limit`, and the linear half is clamped to +-limit and then raised by `offset`.
    Real limit;
    Real offset;

    // The value (x) and the slope (y) of `curve`, which the caller passes so that it may be a constant.
    DEVICE float2 at(int curve, float x) const {
        x = x > limit ? limit : x;
        if (curve == ERF) {
            // The normal distribution's tail, by the same polynomial as on the CPU.
            constexpr float RATIO[] = {-0.020878261f, 0.113806516f, -0.23140028f, 0.19597419f, -0.08284755f,
                                       0.0979557f,    0.07778386f,  0.11036119f,  0.11955724f, 0.11968741f};
            float gaussian = exp2_approx(-0.5f * LOG2_E * x * x);
            float t = reciprocal(fmaf(fabsf(x), 0.3f, 1));
            float ratio = RATIO[0];
            UNROLLED_FOR(i, 9) ratio = fmaf(ratio, t, RATIO[i + 1]);
            float tail = __fmul_rn(gaussian * t, ratio);
            float cdf = x < 0 ? tail : 1 - tail;
            return {x * cdf, cdf + x * 0.3989423f * gaussian};
        }

        float positive = x < 0 ? 0 : x;
        if (curve == RELU) return {positive, x > 0 ? 1 : positive};
        if (curve == SQUARED_RELU) return {positive * positive, 2 * positive};

        // The cap keeps the square of a huge input from turning into 0 * inf.
        float square = fminf(x * x, 1e12f);
        float z = curve == SIGMOID ? x : x * fmaf(cubic, square, linear);
        // Both sigmoid(z) and 1 - sigmoid(z) come from exp(-|z|), so neither loses digits to a subtraction.
        float decay = exp2_approx(-LOG2_E * fabsf(z));
        float large = reciprocal(1 + decay);
        float small = decay * large;
        float sigmoid = z < 0 ? small : large;
        float complement = z < 0 ? large : small;
        if (curve == SIGMOID) return {sigmoid, sigmoid * complement};
        return {x * sigmoid, sigmoid + x * complement * sigmoid * (linear + 3 * cubic * square)};
    }

    // Calls `body` with the curve as a constant.
    template <class Body>
    DEVICE void with_constant_curve(Body body) const {
        const int kind = curve;
        if (kind == SWISH) body(SWISH);
        else if (kind == ERF) body(ERF);
        else if (kind == SIGMOID) body(SIGMOID);
        else body(kind == RELU ? RELU : SQUARED_RELU);
    }

    // What the gate's value is multiplied by, given the linear half.
    DEVICE float factor(float x) const { return (x > limit ? limit : x < -limit ? -limit : x) + offset; }
};
