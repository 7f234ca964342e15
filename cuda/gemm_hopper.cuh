// What the sm_90a GEMM takes, and its epilogue.
#pragma once
#include "activation.cuh"
#include "emit.cuh"
#include "gemm.cuh"
#include "hopper.cuh"

constexpr int TILE_ROWS = 128, HALF_COLUMNS = 128, CHUNK_COLUMNS = 64;

enum Kind { HALF_PRECISION, FP8_FAST, FP8_PROMOTED, FP8_BLOCKS };

struct HopperGemm {
    TensorMap left, right, output, activated, codes;
    // The product, rounded, goes to `gemm.output` if there is one.
    Gemm gemm;
    // What is made of it next, if that has a type of 16 bits. Only dense values, per-tensor codes and the amax are
    // written.
    Emit emit;
    i64 activates;
    Formula formula;
    i64 kind, stages;

    // A gated tile's first half holds gates, and its second the columns that they multiply.
    DEVICE bool is_gated() const { return activates && formula.gated; }
};

// One warp's way out for 16 rows by 64 columns at a time.
struct Epilogue {
    static constexpr int SLOT_BYTES = 16 * ROW_BYTES, BYTES = 2 * SLOT_BYTES;

    const HopperGemm& a;
    // Two take turns, so that one fills while TMA reads the other.
    u32 slot;
    Emitter emitter;
    bool is_second = false;

    // `values[i]` is in the place that `start_product` gives it, from this corner. Columns come in multiples of 8.
    template <class Visit>
    DEVICE void each_pair(int first_row, int first_column, Visit visit) const {
        const int lane = fresh_lane();
        EACH(i, 16) {
            int row = first_row + i % 2 * 8 + lane / 4, column = first_column + i / 2 * 8 + lane % 4 * 2;
            if (row < int(a.gemm.rows) && column < int(a.gemm.columns)) visit(2 * i, row, column);
        }
    }

    // Past an edge it reads the last values again, which lets all loads start together.
    DEVICE void add(float (&values)[32], Array term, i64 stride, int first_row, int first_column) const {
        const int lane = fresh_lane(), last = (int(a.gemm.columns) - first_column) / 8 - 1;
        auto each = [&](auto read) {
            EACH(h, 2) {
                const i64 first =
                    min(first_row + 8 * h + lane / 4, int(a.gemm.rows) - 1) * stride + first_column + lane % 4 * 2;
                EACH(j, 8) {
                    const float2 pair = read(first, min(j, last));
                    values[4 * j + 2 * h] += pair.x, values[4 * j + 2 * h + 1] += pair.y;
                }
            }
        };
        if (term.type == F32)
            each([&](i64 first, int j) { return reinterpret_cast<float2*>(term.as<float>() + first)[4 * j]; });
        else
            each([&](i64 first, int j) {
                return widen_pair(reinterpret_cast<u32*>(term.as<u16>() + first)[4 * j], term.type);
            });
    }

    DEVICE static float2 widen_pair(u32 pair, int type) { return {widen(pair, type), widen(pair >> 16, type)}; }

    // Calls `work` with the result's type as a constant.
    template <class Work>
    DEVICE void with_type(Work work) const {
        if (a.emit.type == BF16) work(BF16);
        else work(F16);
    }

    DEVICE void round(float (&values)[32]) const {
        with_type([&](int type) {
            EACH(i, 16) {
                const float2 pair = widen_pair(narrow(values[2 * i], values[2 * i + 1], type), type);
                values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
            }
        });
    }

    DEVICE u32 other_slot() const { return is_second ? slot - SLOT_BYTES : slot + SLOT_BYTES; }

    template <class Fill>
    DEVICE void store(const TensorMap& map, int row, int column, Fill fill) {
        const bool leads = threadIdx.x % 32 == 0;
        slot = other_slot(), is_second ^= true;
        if (leads) wait_for_stores<1>();
        __syncwarp();
        fill();
        fence_for_tma();
        __syncwarp();
        if (leads) store_box(map, slot, column, row);
    }

    DEVICE void store_values(const TensorMap& map, const float (&values)[32], int row, int column) {
        store(map, row, column, [&] { with_type([&](int type) { store_narrowed(slot, values, type); }); });
    }

    // Adds the terms, and stores.
    DEVICE void finish_product(float (&values)[32], int row, int column) {
        const Gemm& g = a.gemm;
        ROLLED for (int term = 0; term < 4; ++term) {
            Array array = term == 0 ? g.earlier : term == 1 ? g.addend : term == 2 ? g.bias : g.residual;
            if (!array) continue;
            if (term == 3 && a.emit.type != F32) round(values);
            add(values, array, term == 2 ? 0 : g.columns, row, column);
        }
        if (a.emit.type == F32) {
            return each_pair(row, column, [&](int i, int row, int column) {
                __stwb(reinterpret_cast<float2*>(g.output.as<float>() + row * g.columns + column),
                       {values[i], values[i + 1]});
            });
        }
        if (g.output) store_values(a.output, values, row, column);
    }

    // The curve's inputs come back rounded from their slot, which spares registers. If gated, `values` are the linear
    // half.
    DEVICE void activate(float (&values)[32]) const {
        if (a.formula.gated) {
            round(values);
            EACH(i, 32) values[i] = a.formula.factor(values[i]);
        } else {
            EACH(i, 32) values[i] = 1;
        }
        const u32 inputs = a.formula.gated ? other_slot() : slot;
        auto apply = [&](int curve) {
            EACH(j, 4) {
                const Fragment pairs = load_fragment<false>(fragment_row(inputs, j));
                EACH(e, 8)
                    values[8 * j + e] *=
                        a.formula.at(curve, widen(pairs.at[e / 4][e / 2 % 2] >> e % 2 * 16, a.emit.type)).x;
            }
        };
        if (a.formula.curve == SWISH) apply(SWISH);
        else if (a.formula.curve == SIGMOID) apply(SIGMOID);
        else if (a.formula.curve == ERF) apply(ERF);
        else apply(a.formula.curve == RELU ? RELU : SQUARED_RELU);
    }

    DEVICE void cast(float (&values)[32], int row, int column) {
        if (!a.emit.amax && !a.emit.codes) return;
        round(values);
        const u32 lane = fresh_lane();
        if (a.emit.amax)
            each_pair(row, column, [&](int i, int, int) {
                emitter.amax =
                    fmaxf(emitter.amax, fmaxf(finite_magnitude(values[i], 0), finite_magnitude(values[i + 1], 0)));
            });
        // Rows of 64 bytes have a swizzle of their own.
        auto fill = [&](Codec codec) {
            EACH(i, 16) {
                u32 within = i % 2 * 8 + lane / 4, byte = (i / 2 * 8 ^ within / 2 % 4 * 16) + lane % 4 * 2;
                u16 codes = codec.encode_pair(values[2 * i], values[2 * i + 1], emitter.scale);
                asm volatile("st.shared.u16 [%0], %1;" ::"r"(slot + 64 * within + byte), "h"(codes) : "memory");
            }
        };
        if (a.emit.codes)
            store(a.codes, row, column, [&] { a.emit.codes.type == E4M3 ? fill(Codec(E4M3)) : fill(Codec(E5M2)); });
    }

    template <int HALVES>
    DEVICE void run(const float (&sums)[HALVES][64], float left_scale, float right_scale, int row, int first_column) {
        const bool is_gated = HALVES == 2 && a.is_gated();
        ROLLED for (int turn = 0; turn < 2 * HALVES && row < int(a.gemm.rows); ++turn) {
            const int chunk = is_gated ? turn / 2 + turn % 2 * 2 : turn;
            const int column = first_column + (is_gated ? turn / 2 : turn) * CHUNK_COLUMNS;
            if (column >= int(a.emit.columns)) break;
            float values[32];
            EACH(each, 2 * HALVES)
                if (each == 0 || each == chunk)
                    EACH(i, 32) values[i] = sums[each / 2][each % 2 * 32 + i];
            EACH(i, 32) values[i] = __fmul_rn(values[i] * left_scale, right_scale);
            const bool is_linear = is_gated && turn % 2;
            finish_product(values, row, column + (is_linear ? int(a.emit.columns) : 0));
            if (a.activates) {
                if (is_gated && !is_linear) continue;
                activate(values);
                if (a.emit.dense) store_values(a.activated, values, row, column);
            }
            cast(values, row, column);
        }
    }

    DEVICE void end() const {
        const float amax = lanes_max(emitter.amax);
        if (threadIdx.x % 32) return;
        if (a.emit.amax) atomicMax(a.emit.amax.as<u32>(), __float_as_uint(amax));
        wait_for_stores<0>();
    }
};
