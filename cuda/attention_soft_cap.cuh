// The soft cap in the Hopper and the multistage kernels, whose scores do not have the softmax scale yet.
//
// The kernels with a cap are instances of their own, so that the others pay nothing for it.
#pragma once
#include "attention.cuh"

// The cap comes in two halves, because the backward pass needs the tanh that lies between them.
struct SoftCap {
    const Attention& params;

    // As in FlashAttention, this is the hardware's tanh, whose relative error of 2^-11 is that of rounding to f16.
    template <int COUNT>
    DEVICE void take_tanh(float (&scores)[COUNT]) const {
        const float factor = params.softmax_scale * reciprocal(params.soft_cap);
        UNROLLED_FOR(i, COUNT) asm("tanh.approx.f32 %0, %1;" : "=f"(scores[i]) : "f"(scores[i] * factor));
    }

    template <int COUNT>
    DEVICE void scale_tanh(float (&scores)[COUNT]) const {
        const float factor = params.soft_cap * reciprocal(params.softmax_scale);
        // Both passes must round alike, so the product may not be fused with what follows.
        UNROLLED_FOR(i, COUNT) scores[i] = __fmul_rn(scores[i], factor);
    }

    template <int COUNT>
    DEVICE void apply(float (&scores)[COUNT]) const {
        take_tanh(scores);
        scale_tanh(scores);
    }

    // It turns NaN into zero, so that a hidden score's gradient stays zero.
    DEVICE static float derivative(float tanh) { return fmaxf(fmaf(-tanh, tanh, 1), 0); }
};
