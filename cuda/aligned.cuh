// The fast path of the memory-bound kernels, from sm_89 on: bf16 that is 8-byte aligned, in rows of whole quads.
//
// With no type or ragged edge to test for, it takes far fewer instructions, and can have many loads in flight.
#pragma once
#include "emit.cuh"

#if __CUDA_ARCH__ >= 890
// A packed quad is four bf16 in a uint2.
DEVICE uint2 load_packed(Array from, i64 index) { return *reinterpret_cast<uint2*>(from.as<u16>() + index); }
DEVICE uint2 packed(Quad q) { return {narrow(q.at[0], q.at[1], BF16), narrow(q.at[2], q.at[3], BF16)}; }
DEVICE void store_packed(Array to, i64 index, uint2 pairs) {
    __stwb(reinterpret_cast<uint2*>(to.as<u16>() + index), pairs);
}

DEVICE Quad unpacked(uint2 pairs) {
    return {{__uint_as_float(pairs.x << 16), __uint_as_float(pairs.x & 0xffff0000), __uint_as_float(pairs.y << 16),
             __uint_as_float(pairs.y & 0xffff0000)}};
}

// An Emitter for packed quads, which casts to FP8 in hardware.
struct AlignedEmitter : Emitter {
    using Emitter::Emitter;

    // Returns the values as they were rounded.
    DEVICE Quad put(i64 index, uint2 pairs) {
        const Quad q = unpacked(pairs);
        if (to.dense) store_packed(to.dense, index, pairs);
        if (to.amax)
            UNROLLED_FOR(i, 4) amax = fmaxf(amax, finite_magnitude(q.at[i], 0));
        if (!to.codes) return q;
        auto encode = [&](Codec codec) {
            return codec.encode_pair(q.at[0], q.at[1], scale) | codec.encode_pair(q.at[2], q.at[3], scale) << 16;
        };
        codes = to.codes.dtype == E4M3 ? encode(Codec(E4M3)) : encode(Codec(E5M2));
        *reinterpret_cast<u32*>(to.codes.as<u8>() + index) = codes;
        return q;
    }
};

// Like `emit_tile`, for `compute(first, second)` on packed quads of two inputs. The second may be absent.
template <class Compute>
DEVICE void emit_aligned(const Emit& emit, Array first, i64 first_stride, Array second, i64 second_stride,
                         Compute compute) {
    constexpr int ROWS_IN_FLIGHT = 8;
    AlignedEmitter emitter(emit);
    const TilePosition position(emit.columns);
    const int rows = position.count ? count_within(emit.rows - position.first_row, WARP_ROWS) : 0;
    Quad sums{};
    ROLLED for (int start = 0; start < WARP_ROWS; start += ROWS_IN_FLIGHT) {
        const i64 row = position.first_row + start;
        uint2 inputs[ROWS_IN_FLIGHT][2]{};
        UNROLLED_FOR(r, ROWS_IN_FLIGHT)
            if (start + r < rows) {
                inputs[r][0] = load_packed(first, (row + r) * first_stride + position.column);
                if (second) inputs[r][1] = load_packed(second, (row + r) * second_stride + position.column);
            }
        UNROLLED_FOR(r, ROWS_IN_FLIGHT) {
            uint2 pairs{};
            emitter.codes = 0;
            if (start + r < rows) {
                pairs = compute(inputs[r][0], inputs[r][1]);
                const Quad q = emitter.put((row + r) * emit.columns + position.column, pairs);
                UNROLLED_FOR(i, 4) sums.at[i] += q.at[i];
            }
            if (emit.block_scaled[0].values) StagedValues::put_packed(start + r, pairs);
            else if (emit.transposed) StagedCodes::put(start + r, emitter.codes);
        }
    }
    finish_tile<1>(emitter, position, {BF16}, &sums);
}
#endif
