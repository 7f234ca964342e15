// FP8 codes and scales, bit for bit as on the CPU. The casts are branch-free integer code, so they run on every GPU.
#pragma once
#include "array.cuh"

constexpr float LARGEST_F32 = 3.40282347e38f;
constexpr float SMALLEST_NORMAL_F32 = 1.17549435e-38f;

// Casts to and from E4M3 or E5M2.
struct Codec {
    bool e4m3;

    DEVICE explicit Codec(i64 dtype) : e4m3(dtype == E4M3) {}
    DEVICE float largest() const { return e4m3 ? 448.0f : 57344.0f; }

    // The code of value * scale, rounded to nearest even. Finite values saturate, and infinity becomes NaN in E4M3.
    DEVICE u32 encode(float value, float scale) const {
        u32 shift = e4m3 ? 20 : 21;
        u32 rebias = (e4m3 ? 120 : 112) << 23;
        float smallest_normal = e4m3 ? 0x1p-6f : 0x1p-14f;
        float anchor = e4m3 ? 0x1p14f : 0x1p7f;
        float scaled = __fmul_rn(value, scale);
        float magnitude = fminf(fabsf(scaled), largest());
        u32 bits = __float_as_uint(magnitude);
        u32 normal = (bits + (bits >> shift & 1) + (1u << (shift - 1)) - 1 - rebias) >> shift;
        // The anchor's last bit is worth the smallest subnormal, so adding it does the rounding.
        u32 subnormal = __float_as_uint(magnitude + anchor) - __float_as_uint(anchor);
        u32 code = fabsf(value) == infinity() ? (e4m3 ? 0x7f : 0x7c) : magnitude < smallest_normal ? subnormal : normal;
        return scaled == scaled ? code | (__float_as_uint(value) >> 24 & 0x80) : 0x7f;
    }

    DEVICE u32 encode(Quad values, Quad scales) const {
        u32 codes = 0;
        UNROLLED_FOR(i, 4) codes |= encode(values.at[i], scales.at[i]) << 8 * i;
        return codes;
    }

    // Turns two codes, each in the high byte of a 16-bit half, into two f16. Those times `halves_factor` are the
    // values.
    DEVICE u32 to_halves(u32 spread) const {
        u32 magnitude = spread >> 1 & 0x3f803f80;
        u32 nan = (magnitude + 0x00800080) & 0x40004000;
        return e4m3 ? (spread & 0x80008000) | magnitude | nan : spread;
    }

    DEVICE float halves_factor() const { return e4m3 ? 256.0f : 1.0f; }
    DEVICE float decode(u32 code) const { return widen(to_halves(code << 8 & 0xff00), F16) * halves_factor(); }
};

// The magnitude, or `otherwise` for NaN and infinity.
DEVICE float finite_magnitude(float value, float otherwise) {
    return fabsf(value) < infinity() ? fabsf(value) : otherwise;
}

// 2^(byte - 127). For the byte zero that is a subnormal.
DEVICE float from_e8m0(u32 byte) { return byte == 255 ? not_a_number() : __uint_as_float(max(byte << 23, 0x400000u)); }

// A row-major matrix of floats, or of FP8 codes with their scales.
struct Matrix {
    Array values;
    // Absent for floats.
    Array scales;
    i64 rows;
    i64 columns;
    // The block of elements that share a scale. Both sizes are zero under per-tensor scaling.
    i64 tile_rows;
    i64 tile_columns;
    i64 scales_per_row;

    DEVICE float scale_at(i64 index) const {
        return scales.dtype == E8M0 ? from_e8m0(scales.as<u8>()[index]) : scales.as<float>()[index];
    }

    DEVICE float scale(i64 scale_row, i64 column) const {
        return scale_at(tile_rows ? scale_row * scales_per_row + column / tile_columns : 0);
    }

    // Dequantised values, with their scales from row `scale_row` of `scales`.
    DEVICE Quad load(i64 row, i64 scale_row, i64 column, int count) const {
        if (!scales) return values.load(row * columns + column, count);
        u32 codes = values.load_bytes(row * columns + column, count);
        float quad_scale = scale(scale_row, column);
        Quad quad;
        UNROLLED_FOR(i, 4)
            quad.at[i] = i >= count ? 0
                                    : Codec(values.dtype).decode(codes >> 8 * i) *
                                          (tile_columns % 4 ? scale(scale_row, column + i) : quad_scale);
        return quad;
    }

    DEVICE Quad load(i64 row, i64 column, int count) const {
        return load(row, tile_rows ? row / tile_rows : 0, column, count);
    }
};
