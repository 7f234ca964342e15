// Every activation as one of a few curves, with or without a gate.
#pragma once
#include "array.cuh"

enum Curve { SWISH, ERF, RELU, SQUARED_RELU, SIGMOID };

struct Formula {
    i64 gated, curve;
    Real linear, cubic, limit, offset;

    // The value and the slope of `curve`, which the caller passes so that it may be a constant.
    DEVICE float2 at(int curve, float x) const {
        x = x > limit ? limit : x;
        if (curve == ERF) {
            // The normal distribution's tail, by the CPU's polynomial.
            constexpr float RATIO[] = {-0.020878261f, 0.113806516f, -0.23140028f, 0.19597419f, -0.08284755f,
                                       0.0979557f,    0.07778386f,  0.11036119f,  0.11955724f, 0.11968741f};
            float bell = power_of_two(-0.5f * LOG2_E * x * x), t = reciprocal(fmaf(fabsf(x), 0.3f, 1)),
                  ratio = RATIO[0];
            EACH(i, 9) ratio = fmaf(ratio, t, RATIO[i + 1]);
            float tail = __fmul_rn(bell * t, ratio), below = x < 0 ? tail : 1 - tail;
            return {x * below, below + x * 0.3989423f * bell};
        }
        float positive = x < 0 ? 0 : x;
        if (curve == RELU) return {positive, x > 0 ? 1 : positive};
        if (curve == SQUARED_RELU) return {positive * positive, 2 * positive};
        // The cap keeps the square of a huge input from turning into 0 * inf.
        float square = fminf(x * x, 1e12f), z = curve == SIGMOID ? x : x * fmaf(cubic, square, linear);
        float decay = power_of_two(-LOG2_E * fabsf(z)), large = reciprocal(1 + decay), small = decay * large;
        float open = z < 0 ? small : large, shut = z < 0 ? large : small;
        if (curve == SIGMOID) return {open, open * shut};
        return {x * open, open + x * shut * open * (linear + 3 * cubic * square)};
    }

    // What a gate's value is multiplied by.
    DEVICE float factor(float x) const { return (x > limit ? limit : x < -limit ? -limit : x) + offset; }
};
