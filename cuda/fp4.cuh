// E2M1 codes, bit for bit as on the CPU, and the scales of one byte that go with them.
#pragma once
#include "fp8.cuh"

constexpr float LARGEST_E2M1 = 6;

// The value of the code in the low four bits. As the high bits of an f16, its exponent has a bias that is 14 too large.
DEVICE float from_e2m1(u32 code) { return widen((code & 8) << 12 | (code & 7) << 9, F16) * 0x1p14f; }

// The value of a scale in E8M0 or E4M3.
DEVICE float from_byte_scale(i64 dtype, u32 byte) { return dtype == E8M0 ? from_e8m0(byte) : Codec(E4M3).decode(byte); }

// The code of a scaled value, as `encode` in src/kernels/quantize/fp4/e2m1.rs explains it.
DEVICE u32 to_e2m1(float scaled, bool is_stochastic, u32 random_byte) {
    constexpr u32 ONE = 0x3f800000;
    const float magnitude = fminf(fabsf(scaled), LARGEST_E2M1);
    const u32 binade = max(__float_as_uint(magnitude) & 0x7f800000, ONE);
    const u32 anchor = binade + ((is_stochastic ? 14 : 22) << 23);
    const u32 counted = __float_as_uint(magnitude + __uint_as_float(anchor)) - anchor;
    const u32 steps = is_stochastic ? (counted + random_byte) >> 8 : counted;
    return scaled == scaled ? (steps + ((binade - ONE) >> 22)) | __float_as_uint(scaled) >> 31 << 3 : 0;
}
