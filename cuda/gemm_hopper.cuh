// The argument of the sm_90a GEMM, and its epilogue, which can fuse an activation and a per-tensor FP8 cast.
#pragma once
#include "activation.cuh"
#include "emit.cuh"
#include "gemm.cuh"
#include "hopper.cuh"

constexpr int TILE_M = 128;
// A tile has one or two subtiles along n, each as wide as one wgmma.
constexpr int SUBTILE_N = 128;
// The columns that the epilogue handles at a time.
constexpr int SLICE_N = 64;

// How the main loop accumulates.
enum Accumulation {
    // 16-bit operands, summed in the tensor cores.
    HALF_PRECISION,
    // FP8 with per-tensor scales, summed in the tensor cores.
    FP8_FAST_ACCUM,
    // FP8 with per-tensor scales, promoted to f32 after each stage.
    FP8_PROMOTED,
    // FP8 with block scales, scaled and promoted to f32 after each stage.
    FP8_BLOCK_SCALED,
};

struct HopperGemm {
    TensorMap a_map;
    TensorMap b_map;
    // The maps of `gemm.d`, `emit.dense` and `emit.codes`. A map is empty if TMA does not store that tensor.
    TensorMap d_map;
    TensorMap activated_map;
    TensorMap fp8_map;
    // `gemm.d` receives the result before any activation. It is absent if only the cast is wanted.
    Gemm gemm;
    // The outputs after the activation, whose type must have 16 bits. Only dense values, per-tensor FP8 and the amax
    // are supported. A gated activation makes `emit.columns` half of `gemm.n`.
    Emit emit;
    i64 has_activation;
    Formula activation;
    // An `Accumulation`.
    i64 accumulation;
    i64 stages;

    // If so, a tile's first subtile holds the gates, and its second the linear values that they multiply.
    DEVICE bool is_gated() const { return has_activation && activation.gated; }
};

// The epilogue of one consumer warp. It works on slices of 16 rows by 64 columns, of which each lane holds 32 values in
// the layout of accumulators.
struct WarpEpilogue {
    static constexpr int BUFFER_BYTES = 16 * ROW_BYTES;
    // Two buffers alternate, so that one fills while TMA reads the other.
    static constexpr int SHARED_BYTES = 2 * BUFFER_BYTES;

    const HopperGemm& params;
    // The shared address of the buffer that was filled last.
    u32 buffer;
    Emitter emitter;
    bool is_second_buffer = false;

    // Calls `visit(i, row, column)` for each pair `values[i]`, `values[i + 1]` that lies inside D. Since n is a
    // multiple of 8, no pair lies across its edge.
    template <class Visit>
    DEVICE void for_each_pair(int first_row, int first_column, Visit visit) const {
        const int lane = reread_lane();
        UNROLLED_FOR(i, 16) {
            const int row = first_row + i % 2 * 8 + lane / 4;
            const int column = first_column + i / 2 * 8 + lane % 4 * 2;
            if (row < int(params.gemm.m) && column < int(params.gemm.n)) visit(2 * i, row, column);
        }
    }

    // Past an edge of D it reads the last values again. Without branches, all loads can be in flight together.
    DEVICE void add(float (&values)[32], Array addend, i64 row_stride, int first_row, int first_column) const {
        const int lane = reread_lane();
        const int last_group = (int(params.gemm.n) - first_column) / 8 - 1;
        // `load_pair(offset, group)` reads this lane's pair in one group of eight columns.
        auto add_pairs = [&](auto load_pair) {
            UNROLLED_FOR(h, 2) {
                const i64 offset = min(first_row + 8 * h + lane / 4, int(params.gemm.m) - 1) * row_stride +
                                   first_column + lane % 4 * 2;
                UNROLLED_FOR(group, 8) {
                    const float2 pair = load_pair(offset, min(group, last_group));
                    values[4 * group + 2 * h] += pair.x;
                    values[4 * group + 2 * h + 1] += pair.y;
                }
            }
        };
        if (addend.dtype == F32) {
            add_pairs([&](i64 offset, int group) {
                return reinterpret_cast<float2*>(addend.as<float>() + offset)[4 * group];
            });
        } else {
            add_pairs([&](i64 offset, int group) {
                return widen_pair(reinterpret_cast<u32*>(addend.as<u16>() + offset)[4 * group], addend.dtype);
            });
        }
    }

    DEVICE static float2 widen_pair(u32 pair, int dtype) { return {widen(pair, dtype), widen(pair >> 16, dtype)}; }

    // Calls `body` with the output's 16-bit type as a constant.
    template <class Body>
    DEVICE void dispatch_output_type(Body body) const {
        if (params.emit.dtype == BF16) body(BF16);
        else body(F16);
    }

    DEVICE void round_to_output_type(float (&values)[32]) const {
        dispatch_output_type([&](int dtype) {
            UNROLLED_FOR(i, 16) {
                const float2 pair = widen_pair(narrow(values[2 * i], values[2 * i + 1], dtype), dtype);
                values[2 * i] = pair.x;
                values[2 * i + 1] = pair.y;
            }
        });
    }

    DEVICE u32 other_buffer() const { return is_second_buffer ? buffer - BUFFER_BYTES : buffer + BUFFER_BYTES; }

    // Switches buffers, has `fill_buffer` write the slice there, and starts TMA on it.
    template <class FillBuffer>
    DEVICE void store_by_tma(const TensorMap& map, int row, int column, FillBuffer fill_buffer) {
        const bool is_first_lane = threadIdx.x % 32 == 0;
        buffer = other_buffer();
        is_second_buffer ^= true;
        if (is_first_lane) tma_store_wait<1>();
        __syncwarp();
        fill_buffer();
        fence_proxy_async();
        __syncwarp();
        if (is_first_lane) tma_store(map, buffer, column, row);
    }

    DEVICE void store_16_bit(const TensorMap& map, const float (&values)[32], int row, int column) {
        store_by_tma(map, row, column,
                     [&] { dispatch_output_type([&](int dtype) { stmatrix_16x64(buffer, values, dtype); }); });
    }

    DEVICE void add_addends_and_store_d(float (&values)[32], int row, int column) {
        const Gemm& gemm = params.gemm;
        ROLLED for (int which = 0; which < ADDEND_COUNT; ++which) {
            const Array addend = which == PREVIOUS_D ? gemm.previous_d
                                 : which == C_MATRIX ? gemm.c
                                 : which == BIAS     ? gemm.bias
                                                     : gemm.residual;
            if (!addend) continue;
            if (which == RESIDUAL && params.emit.dtype != F32) round_to_output_type(values);
            add(values, addend, which == BIAS ? 0 : gemm.n, row, column);
        }
        if (params.emit.dtype == F32) {
            for_each_pair(row, column, [&](int i, int row, int column) {
                __stwb(reinterpret_cast<float2*>(gemm.d.as<float>() + row * gemm.n + column),
                       {values[i], values[i + 1]});
            });
        } else if (gemm.d) {
            store_16_bit(params.d_map, values, row, column);
        }
    }

    // Replaces `values` with the activation's output. If it is gated, they come in as its linear half.
    //
    // The nonlinearity's inputs are read back, already rounded, from the buffer that stored them to D. That spares
    // registers.
    DEVICE void activate(float (&values)[32]) const {
        const Formula& activation = params.activation;
        if (activation.gated) {
            round_to_output_type(values);
            UNROLLED_FOR(i, 32) values[i] = activation.factor(values[i]);
        } else {
            UNROLLED_FOR(i, 32) values[i] = 1;
        }
        const u32 input_buffer = activation.gated ? other_buffer() : buffer;
        auto multiply_by = [&](int curve) {
            UNROLLED_FOR(j, 4) {
                const Fragment inputs = ldmatrix_x4<false>(fragment_row_address(input_buffer, j));
                UNROLLED_FOR(e, 8) {
                    const float input = widen(inputs.registers[e / 4][e / 2 % 2] >> e % 2 * 16, params.emit.dtype);
                    values[8 * j + e] *= activation.at(curve, input).x;
                }
            }
        };
        if (activation.curve == SWISH) multiply_by(SWISH);
        else if (activation.curve == SIGMOID) multiply_by(SIGMOID);
        else if (activation.curve == ERF) multiply_by(ERF);
        else multiply_by(activation.curve == RELU ? RELU : SQUARED_RELU);
    }

    // Updates the amax and stores FP8, if either is wanted.
    DEVICE void quantize(float (&values)[32], int row, int column) {
        const Emit& emit = params.emit;
        if (!emit.amax && !emit.codes) return;
        round_to_output_type(values);
        const u32 lane = reread_lane();
        if (emit.amax) {
            for_each_pair(row, column, [&](int i, int, int) {
                emitter.amax =
                    fmaxf(emitter.amax, fmaxf(finite_magnitude(values[i], 0), finite_magnitude(values[i + 1], 0)));
            });
        }
        // A slice of FP8 has rows of 64 bytes, and so takes the 64-byte swizzle.
        auto fill_buffer = [&](Codec codec) {
            UNROLLED_FOR(i, 16) {
                const u32 slice_row = i % 2 * 8 + lane / 4;
                const u32 byte = (i / 2 * 8 ^ slice_row / 2 % 4 * 16) + lane % 4 * 2;
                const u16 codes = codec.encode_pair(values[2 * i], values[2 * i + 1], emitter.scale);
                asm volatile("st.shared.u16 [%0], %1;" ::"r"(buffer + 64 * slice_row + byte), "h"(codes) : "memory");
            }
        };
        if (emit.codes) {
            store_by_tma(params.fp8_map, row, column, [&] {
                if (emit.codes.dtype == E4M3) fill_buffer(Codec(E4M3));
                else fill_buffer(Codec(E5M2));
            });
        }
    }

    // Handles this warp's 16 rows of one tile.
    template <int SUBTILES>
    DEVICE void store_tile(const float (&sums)[SUBTILES][64], float a_scale, float b_scale, int row, int first_column) {
        const bool is_gated = SUBTILES == 2 && params.is_gated();
        ROLLED for (int step = 0; step < 2 * SUBTILES && row < int(params.gemm.m); ++step) {
            // In a gated tile, each slice of gates is followed by the slice of linear values that it multiplies.
            const int slice = is_gated ? step / 2 + step % 2 * 2 : step;
            const int column = first_column + (is_gated ? step / 2 : step) * SLICE_N;
            if (column >= int(params.emit.columns)) break;

            // Selecting among constant indices keeps `sums` in registers.
            float values[32];
            UNROLLED_FOR(candidate, 2 * SUBTILES)
                if (candidate == 0 || candidate == slice)
                    UNROLLED_FOR(i, 32) values[i] = sums[candidate / 2][candidate % 2 * 32 + i];
            UNROLLED_FOR(i, 32) values[i] = __fmul_rn(values[i] * a_scale, b_scale);

            const bool is_linear_half = is_gated && step % 2;
            add_addends_and_store_d(values, row, column + (is_linear_half ? int(params.emit.columns) : 0));
            if (params.has_activation) {
                if (is_gated && !is_linear_half) continue;
                activate(values);
                if (params.emit.dense) store_16_bit(params.activated_map, values, row, column);
            }
            quantize(values, row, column);
        }
    }

    // After the last tile, publishes the amax and waits until TMA is done with the buffers.
    DEVICE void finish() const {
        const float amax = lanes_max(emitter.amax);
        if (threadIdx.x % 32 != 0) return;
        if (params.emit.amax) atomicMax(params.emit.amax.as<u32>(), __float_as_uint(amax));
        tma_store_wait<0>();
    }
};
