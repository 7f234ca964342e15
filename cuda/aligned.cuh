// The usual case of the memory-bound kernels, from sm_89 on: aligned bf16 in rows of whole quads.
//
// With no type or edge to test, they take far fewer instructions, and can start many loads together.
#pragma once
#include "emit.cuh"

#if __CUDA_ARCH__ >= 890
DEVICE uint2 load_packed(Array from, i64 index) { return *reinterpret_cast<uint2*>(from.as<u16>() + index); }
DEVICE uint2 packed(Quad q) { return {narrow(q.at[0], q.at[1], BF16), narrow(q.at[2], q.at[3], BF16)}; }
DEVICE void store_packed(Array to, i64 index, uint2 pairs) {
    __stwb(reinterpret_cast<uint2*>(to.as<u16>() + index), pairs);
}

DEVICE Quad unpacked(uint2 pairs) {
    return {{__uint_as_float(pairs.x << 16), __uint_as_float(pairs.x & 0xffff0000), __uint_as_float(pairs.y << 16),
             __uint_as_float(pairs.y & 0xffff0000)}};
}

struct AlignedEmitter : Emitter {
    using Emitter::Emitter;

    // Returns the values as they were rounded.
    DEVICE Quad put(i64 index, uint2 pairs) {
        const Quad q = unpacked(pairs);
        if (to.dense) store_packed(to.dense, index, pairs);
        if (to.amax)
            EACH(i, 4) amax = fmaxf(amax, finite_magnitude(q.at[i], 0));
        if (!to.codes) return q;
        auto encode = [&](Codec codec) {
            return codec.encode_pair(q.at[0], q.at[1], scale) | codec.encode_pair(q.at[2], q.at[3], scale) << 16;
        };
        codes = to.codes.type == E4M3 ? encode(Codec(E4M3)) : encode(Codec(E5M2));
        *reinterpret_cast<u32*>(to.codes.as<u8>() + index) = codes;
        return q;
    }
};

// `emit_tile` of `compute(first, second)`, whose inputs have rows of the given lengths. The second may be absent.
template <class Compute>
DEVICE void emit_aligned(const Emit& emit, Array first, i64 first_stride, Array second, i64 second_stride,
                         Compute compute) {
    constexpr int TOGETHER = 8;
    AlignedEmitter emitter(emit);
    const TilePlace at(emit.columns);
    const int rows = at.count ? clamped(emit.rows - at.first_row, WARP_ROWS) : 0;
    Quad sums{};
    ROLLED for (int start = 0; start < WARP_ROWS; start += TOGETHER) {
        const i64 row = at.first_row + start;
        uint2 inputs[TOGETHER][2]{};
        EACH(r, TOGETHER)
            if (start + r < rows) {
                inputs[r][0] = load_packed(first, (row + r) * first_stride + at.column);
                if (second) inputs[r][1] = load_packed(second, (row + r) * second_stride + at.column);
            }
        EACH(r, TOGETHER) {
            uint2 pairs{};
            emitter.codes = 0;
            if (start + r < rows) {
                pairs = compute(inputs[r][0], inputs[r][1]);
                const Quad q = emitter.put((row + r) * emit.columns + at.column, pairs);
                EACH(i, 4) sums.at[i] += q.at[i];
            }
            if (emit.tiled[0].values) HeldValues::put_packed(start + r, pairs);
            else if (emit.transposed) HeldCodes::put(start + r, emitter.codes);
        }
    }
    finish_tile<1>(emitter, at, {BF16}, &sums);
}
#endif
