// Chunks of eight bf16 or f16 values, which one 16-byte access moves, and their casts to FP8.
//
// Infinities and NaN are rare, so a chunk is tested for them once, and only then do its elements get a closer look.
#pragma once
#include "emit.cuh"

// The values of one chunk, widened to f32.
struct ChunkValues {
    float at[8];
};

template <Type TYPE>
DEVICE ChunkValues widen_chunk(uint4 chunk) {
    const u32 pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    ChunkValues values;
    UNROLLED_FOR(i, 8) values.at[i] = widen(pairs[i / 2] >> i % 2 * 16, TYPE);
    return values;
}

template <Type TYPE>
DEVICE uint4 narrow_chunk(const ChunkValues& values) {
    auto pair = [&](int i) { return narrow(values.at[2 * i], values.at[2 * i + 1], TYPE); };
    return {pair(0), pair(1), pair(2), pair(3)};
}

// `index` counts elements.
DEVICE uint4 load_chunk(Array from, i64 index) { return *reinterpret_cast<uint4*>(from.as<u16>() + index); }

DEVICE void store_chunk(Array to, i64 index, uint4 chunk) {
    __stwb(reinterpret_cast<uint4*>(to.as<u16>() + index), chunk);
}

constexpr u32 PAIR_MAGNITUDE_MASK = 0x7fff7fff;

// The larger magnitude in each half of two pairs, or NaN if either is NaN. The result's signs mean nothing.
template <Type TYPE>
DEVICE u32 max_magnitudes(u32 a, u32 b) {
    u32 larger;
#if __CUDA_ARCH__ >= 860
    if (TYPE == BF16) asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    else asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
#else
    a &= PAIR_MAGNITUDE_MASK;
    b &= PAIR_MAGNITUDE_MASK;
    if (TYPE == BF16) asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    else asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
#endif
    return larger;
}

template <Type TYPE>
DEVICE uint4 max_magnitudes(uint4 a, uint4 b) {
    return {max_magnitudes<TYPE>(a.x, b.x), max_magnitudes<TYPE>(a.y, b.y), max_magnitudes<TYPE>(a.z, b.z),
            max_magnitudes<TYPE>(a.w, b.w)};
}

// A pair with the largest magnitudes of a chunk's even and odd elements.
template <Type TYPE>
DEVICE u32 pair_of_amaxes(uint4 chunk) {
    return PAIR_MAGNITUDE_MASK &
           max_magnitudes<TYPE>(max_magnitudes<TYPE>(chunk.x, chunk.y), max_magnitudes<TYPE>(chunk.z, chunk.w));
}

// The larger of a pair of magnitudes, neither of which is NaN.
template <Type TYPE>
DEVICE float larger_of_pair(u32 pair) {
    return fmaxf(widen(pair, TYPE), widen(pair >> 16, TYPE));
}

template <Type TYPE>
constexpr u32 PAIR_OF_INFINITIES = TYPE == BF16 ? 0x7f807f80 : 0x7c007c00;

// Sets the top bit of each half of a pair of magnitudes that is infinite or NaN.
template <Type TYPE>
DEVICE u32 non_finite_flags(u32 magnitudes) {
    return (magnitudes + (0x80008000 - PAIR_OF_INFINITIES<TYPE>)) & 0x80008000;
}

// A chunk with what a cast needs to know of it.
template <Type TYPE>
struct MeasuredChunk {
    uint4 values;
    // The same with a replacement for each value that is not finite, and the `pair_of_amaxes` of that.
    uint4 for_amax;
    u32 amaxes;
    bool is_finite;

    // `replacements` is a pair.
    DEVICE explicit MeasuredChunk(uint4 chunk, u32 replacements = 0)
        : values(chunk),
          for_amax(chunk),
          amaxes(pair_of_amaxes<TYPE>(chunk)),
          is_finite(!non_finite_flags<TYPE>(amaxes)) {
        if (__builtin_expect(is_finite, true)) return;
        auto replace = [&](u32 pair) {
            const u32 mask = (non_finite_flags<TYPE>(pair & PAIR_MAGNITUDE_MASK) >> 15) * 0xffff;
            return (pair & ~mask) | (replacements & mask);
        };
        for_amax = {replace(chunk.x), replace(chunk.y), replace(chunk.z), replace(chunk.w)};
        // The empty statement keeps the compiler from turning this branch into selections.
        asm volatile("");
        amaxes = pair_of_amaxes<TYPE>(for_amax);
    }
};

// The codes of four finite values, each times its scale. `pairs` holds the values as they were before widening.
template <Type FP8>
DEVICE u32 encode_finite(const float* values, const float* scales, uint2 pairs) {
    float scaled[4];
    UNROLLED_FOR(i, 4) scaled[i] = __fmul_rn(values[i], scales[i]);
#if __CUDA_ARCH__ >= 890
    u16 halves[2];
    UNROLLED_FOR(i, 2) {
        if (FP8 == E4M3)
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
                : "=h"(halves[i])
                : "f"(scaled[2 * i + 1]), "f"(scaled[2 * i]));
        else
            asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;"
                : "=h"(halves[i])
                : "f"(scaled[2 * i + 1]), "f"(scaled[2 * i]));
    }
    u32 codes;
    asm("mov.b32 %0, {%1, %2};" : "=r"(codes) : "h"(halves[0]), "h"(halves[1]));
    return codes;
#else
    constexpr int DROPPED_BITS = FP8 == E4M3 ? 20 : 21;
    constexpr u32 SMALLEST_NORMAL = (FP8 == E4M3 ? 121 : 113) << 23;
    // Modulo 256, adding this takes the exponent field of the smallest normal number away.
    constexpr u32 REBIAS = 256 - (SMALLEST_NORMAL >> DROPPED_BITS) % 256;
    constexpr float ANCHOR = (1 << DROPPED_BITS) * (1 + REBIAS * 0x1p-23f);
    u32 codes[4];
    UNROLLED_FOR(i, 4) {
        const float magnitude = fminf(fabsf(scaled[i]), Codec(FP8).largest());
        const u32 power = max(__float_as_uint(magnitude) & 0x7f800000, SMALLEST_NORMAL);
        // The sum's last bit is worth that of the code, so the addition rounds and leaves the significand down there,
        // plus REBIAS. That is even, so ties still go to even.
        const u32 sum = __float_as_uint(fmaf(__uint_as_float(power), ANCHOR, magnitude));
        codes[i] = sum + (power >> DROPPED_BITS);
    }
    const u32 magnitudes =
        __byte_perm(__byte_perm(codes[0], codes[1], 0x40), __byte_perm(codes[2], codes[3], 0x40), 0x5410);
    return magnitudes | (__byte_perm(pairs.x, pairs.y, 0x7531) & 0x80808080);
#endif
}

// The eight codes of a chunk, with the bits of `Codec::encode`. `is_finite` covers the values and the scales.
template <Type TYPE>
DEVICE uint2 encode_chunk(uint4 chunk, ChunkValues scales, i64 fp8_dtype, bool is_finite) {
    if (__builtin_expect(!is_finite, false)) {
        // Shifting the elements along avoids a dynamic index, which would put them in local memory.
        u64 codes = 0;
        ROLLED for (int i = 0; i < 8; ++i) {
            codes |= u64(Codec(fp8_dtype).encode(widen(chunk.x, TYPE), scales.at[0])) << 8 * i;
            chunk = {__funnelshift_r(chunk.x, chunk.y, 16), __funnelshift_r(chunk.y, chunk.z, 16),
                     __funnelshift_r(chunk.z, chunk.w, 16), chunk.w >> 16};
            UNROLLED_FOR(j, 7) scales.at[j] = scales.at[j + 1];
        }
        return {u32(codes), u32(codes >> 32)};
    }
    const ChunkValues values = widen_chunk<TYPE>(chunk);
    const uint2 low = {chunk.x, chunk.y};
    const uint2 high = {chunk.z, chunk.w};
    if (int(fp8_dtype) == E4M3)
        return {encode_finite<E4M3>(values.at, scales.at, low),
                encode_finite<E4M3>(values.at + 4, scales.at + 4, high)};
    return {encode_finite<E5M2>(values.at, scales.at, low), encode_finite<E5M2>(values.at + 4, scales.at + 4, high)};
}

DEVICE ChunkValues eight_times(float value) { return {{value, value, value, value, value, value, value, value}}; }

DEVICE void store_codes(Array to, i64 index, uint2 codes) {
    __stwb(reinterpret_cast<uint2*>(to.as<u8>() + index), codes);
}

// Writes a chunk to the dense output and to the per-tensor codes, and tracks the amax. It returns the codes.
template <Type TYPE>
DEVICE uint2 emit_chunk(Emitter& emitter, i64 index, uint4 chunk) {
    const Emit& emit = emitter.to;
    if (emit.dense) store_chunk(emit.dense, index, chunk);
    const MeasuredChunk<TYPE> measured(chunk);
    emitter.amax = fmaxf(emitter.amax, larger_of_pair<TYPE>(measured.amaxes));
    if (!emit.codes) return {};
    const uint2 codes = encode_chunk<TYPE>(chunk, eight_times(emitter.scale), emit.codes.dtype, measured.is_finite);
    store_codes(emit.codes, index, codes);
    return codes;
}

// Expands `DEFINE(name, type)` for both 16-bit types.
#define FOR_EACH_16_BIT_TYPE(DEFINE) DEFINE(bfloat16, BF16) DEFINE(float16, F16)
