// Sines and cosines of any angle, by the method of src/kernels/cpu/trigonometry.rs. CUDA's own use local memory.
#pragma once
#include "array.cuh"

// Bits 32 * (index - 1) and on of the fraction of 1 / 2π. Selects keep the table out of memory.
DEVICE u32 turns_per_radian(u32 index) {
    constexpr u32 WORDS[] = {0, 0x28be60db, 0x9391054a, 0x7f09d5f4, 0x7d4d3770, 0x36d8a566, 0x4f10e410, 0x7f9458ea};
    u32 word = 0;
    UNROLLED_FOR(i, 8) word = index >= i ? WORDS[i] : word;
    return word;
}

// The fraction of a turn that an angle of at least 1/2 makes, times 2^64.
DEVICE u64 fraction_of_turn(float angle) {
    const u32 bits = __float_as_uint(angle);
    const u64 mantissa = (bits & 0x7fffff) | 0x800000;
    const u32 first_bit = (bits >> 23) - 118;
    u32 window[3];
    UNROLLED_FOR(i, 3)
        window[i] =
            __funnelshift_l(turns_per_radian(first_bit / 32 + i + 1), turns_per_radian(first_bit / 32 + i), first_bit);
    return (mantissa * window[0] << 32) + mantissa * window[1] + (mantissa * window[2] >> 32);
}

// sin(angle + quarter_turns * π/2), for an angle that is not negative.
DEVICE float shifted_sine(float angle, u32 quarter_turns) {
    constexpr float QUARTER_PI = 0.78539816f;
    constexpr float RADIANS_PER_UNIT = 6.2831853f * 0x1p-64f;
    float remainder = angle;
    if (angle >= QUARTER_PI) {
        const u64 fraction = fraction_of_turn(angle);
        const u64 nearest_quarter = (fraction + (1ull << 61)) >> 62;
        quarter_turns += nearest_quarter;
        remainder = float(i64(fraction - (nearest_quarter << 62))) * RADIANS_PER_UNIT;
    }

    // Taylor's series.
    const float square = remainder * remainder;
    const float sine_terms = -1.f / 6 + square * (1.f / 120 + square * (-1.f / 5040 + square * (1.f / 362880)));
    const float cosine_terms = 1.f / 24 + square * (-1.f / 720 + square * (1.f / 40320 + square * (-1.f / 3628800)));
    const float sine = fmaf(remainder * square, sine_terms, remainder);
    const float cosine = fmaf(square, fmaf(square, cosine_terms, -0.5f), 1);
    const float value = quarter_turns & 1 ? cosine : sine;
    return !(angle < infinity()) ? not_a_number() : quarter_turns & 2 ? -value : value;
}

DEVICE float sine(float x) { return shifted_sine(fabsf(x), __float_as_int(x) < 0 ? 2 : 0); }
DEVICE float cosine(float x) { return shifted_sine(fabsf(x), 1); }
