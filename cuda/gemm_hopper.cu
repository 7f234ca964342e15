// A persistent GEMM for sm_90a. A tile is 128 rows by one or two halves of 128 columns, and a stage 128 bytes of depth.
//
// Shared memory holds the stages, the epilogue's slots, each stage's block scales if there are any, and the barriers.
#include "gemm_hopper.cuh"

constexpr int PART_BYTES = 128 * ROW_BYTES, SCALE_WARPS = 3;

template <int HALVES>
struct Pipeline {
    static constexpr int STAGE_BYTES = (1 + HALVES) * PART_BYTES, SCALE_BYTES = (1 + HALVES) * 128 * 4;

    const HopperGemm& a;
    const u32 memory = swizzle_aligned_memory();
    Ring ring{scales(a.kind == FP8_BLOCKS ? a.stages : 0), u32(a.stages)};

    DEVICE u32 part(int index) const { return memory + ring.stage * STAGE_BYTES + index * PART_BYTES; }
    DEVICE u32 slots() const { return memory + u32(a.stages) * STAGE_BYTES; }
    DEVICE u32 scales(u32 stage) const { return slots() + CONSUMER_WARPS * Epilogue::BYTES + stage * SCALE_BYTES; }
    DEVICE int depth_bits() const { return a.kind == HALF_PRECISION ? 6 : 7; }

    DEVICE int steps() const {
        const int count = (int(a.gemm.depth) - 1 >> depth_bits()) + 1;
        __builtin_assume(count > 0);
        return count;
    }

    // Part 0 is the left operand's, and the others are the right one's halves.
    DEVICE int first_line(int2 corner, int part) const {
        return part == 0 ? corner.x : corner.y + (part - 1) * (a.is_gated() ? int(a.emit.columns) : HALF_COLUMNS);
    }

    template <class Work>
    DEVICE void each_tile(Work work) const {
        const u32 width = a.is_gated() ? HALF_COLUMNS : HALVES * HALF_COLUMNS;
        const u32 down = (u32(a.gemm.rows) + TILE_ROWS - 1) / TILE_ROWS,
                  across = (u32(a.emit.columns) + width - 1) / width;
        ROLLED for (u32 tile = blockIdx.x; tile < down * across; tile += gridDim.x) {
            uint2 at = place_of_tile(tile, down, across, 16);
            work(int2{int(at.x * TILE_ROWS), int(at.y * width)});
        }
    }

    DEVICE void load_operands() {
        each_tile([&](int2 corner) {
            ROLLED for (int depth = 0; depth < int(a.gemm.depth); depth += 1 << depth_bits(), ring.advance()) {
                ring.wait_until_free();
                ring.full().arrive_expecting(STAGE_BYTES);
                EACH(index, 1 + HALVES) {
                    const TensorMap& map = index ? a.right : a.left;
                    const int line = first_line(corner, index);
                    // FP8 that is stored by depth has been transposed.
                    if (a.kind != HALF_PRECISION || (index ? a.gemm.right : a.gemm.left).rowwise)
                        load_box(part(index), map, ring.full(), depth, line);
                    else
                        EACH(panel, 2)
                            load_box(part(index) + panel * PART_BYTES / 2, map, ring.full(), line + 64 * panel, depth);
                }
            }
        });
    }

    // Three warps take the steps in turns, which hides the wait for memory. There are at least as many stages.
    DEVICE void load_scales(int turn) {
        const int lane = threadIdx.x % 32;
        each_tile([&](int2 corner) {
            ROLLED for (int step = 0; step < steps(); ++step, turn = (turn + 1) % SCALE_WARPS, ring.advance()) {
                if (turn) continue;
                float values[1 + HALVES][4];
                EACH(index, 1 + HALVES) {
                    const Factor& factor = index ? a.gemm.right : a.gemm.left;
                    const Matrix& matrix = factor.matrix;
                    const u32 last = (index ? a.gemm.columns : a.gemm.rows) - 1, per_row = matrix.scales_per_row;
                    EACH(i, 4) {
                        u32 line =
                            min(first_line(corner, index) + 32 * i + lane, last) >> (factor.has_square_tiles() ? 7 : 0);
                        values[index][i] =
                            matrix.scales.as<float>()[factor.rowwise ? line * per_row + step : step * per_row + line];
                    }
                }
                ring.wait_until_free();
                EACH(i, 4 + 4 * HALVES) store_shared(scales(ring.stage) + 4 * (32 * i + lane), values[i / 4][i % 4]);
                ring.full().arrive_for_warp();
            }
        });
    }

    template <Type A, Type B, bool LEFT_BY_DEPTH, bool RIGHT_BY_DEPTH>
    DEVICE void start_half(float (&sums)[64], int group, int half, bool adds) const {
        const Operand<LEFT_BY_DEPTH> left{part(0) + group * PART_BYTES / 2, PART_BYTES / 2};
        const Operand<RIGHT_BY_DEPTH> right{part(1 + half), PART_BYTES / 2};
        EACH(step, 4) start_product<A, B>(sums, left, right, step, adds || step);
    }

    // The tensor cores keep the sums. A stage is freed while the next one's products run.
    template <Type A, Type B, bool LEFT_BY_DEPTH, bool RIGHT_BY_DEPTH>
    DEVICE void accumulate(float (&sums)[HALVES][64], int group) {
        Barrier last{};
        ROLLED for (int step = 0; step < steps(); ++step, ring.advance()) {
            ring.wait_until_full();
            if (step == 0)
                EACH(half, HALVES) pin(sums[half]);
            begin_products();
            EACH(half, HALVES) start_half<A, B, LEFT_BY_DEPTH, RIGHT_BY_DEPTH>(sums[half], group, half, true);
            commit_products();
            wait_for_products<1>();
            if (step) last.arrive_after_products();
            last = ring.free();
        }
        wait_for_products<0>(sums[0], sums[HALVES - 1]);
        last.arrive_after_products();
    }

    // FP8 tensor cores keep few bits of a sum, so each stage's joins the total in f32.
    template <Type A, Type B, Kind KIND>
    DEVICE void promote(float (&sums)[HALVES][64], int warp) {
        const int lane = fresh_lane();
        float partial[64];
        ROLLED for (int step = 0; step < steps(); ++step, ring.advance()) {
            ring.wait_until_full();
            EACH(half, HALVES) {
                begin_products(partial);
                start_half<A, B, false, false>(partial, warp / 4, half, false);
                commit_products();
                const u32 of_rows = scales(ring.stage) + 4 * (16 * warp + lane / 4),
                          of_columns = scales(ring.stage) + 512 * (1 + half);
                float by_row[2] = {1, 1};
                if (KIND == FP8_BLOCKS)
                    EACH(h, 2) by_row[h] = load_shared(of_rows + 32 * h);
                wait_for_products<0>(partial);
                if (KIND == FP8_PROMOTED) {
                    if (half == HALVES - 1) ring.free().arrive_after_products();
                    EACH(i, 64) sums[half][i] += partial[i];
                } else if (a.gemm.right.has_square_tiles()) {
                    const float scale = load_shared(of_columns);
                    EACH(i, 64) sums[half][i] = fmaf(partial[i], by_row[i / 2 % 2] * scale, sums[half][i]);
                } else {
                    EACH(j, 16) {
                        const float2 pair = load_shared_pair(of_columns + 32 * j + lane % 4 * 8);
                        EACH(e, 4) {
                            float& sum = sums[half][4 * j + e];
                            sum = fmaf(partial[4 * j + e] * by_row[e / 2], e % 2 ? pair.y : pair.x, sum);
                        }
                    }
                }
            }
            if (KIND == FP8_BLOCKS) ring.free().arrive_for_warp();
        }
    }

    template <Type TYPE>
    DEVICE void multiply_halves(float (&sums)[HALVES][64], int warp) {
        if (a.gemm.right.rowwise) accumulate<TYPE, TYPE, false, false>(sums, warp / 4);
        else if (a.gemm.left.rowwise) accumulate<TYPE, TYPE, false, true>(sums, warp / 4);
        else accumulate<TYPE, TYPE, true, true>(sums, warp / 4);
    }

    template <Type A, Type B>
    DEVICE void multiply_codes(float (&sums)[HALVES][64], int warp) {
        if (a.kind == FP8_FAST) accumulate<A, B, false, false>(sums, warp / 4);
        else if (a.kind == FP8_PROMOTED) promote<A, B, FP8_PROMOTED>(sums, warp);
        else promote<A, B, FP8_BLOCKS>(sums, warp);
    }

    DEVICE void consume(int warp) {
        const Matrix &left = a.gemm.left.matrix, &right = a.gemm.right.matrix;
        const bool has_one_scale = a.kind == FP8_FAST || a.kind == FP8_PROMOTED;
        Epilogue epilogue{a, slots() + warp * Epilogue::BYTES,
                          Emitter(a.emit, warp == 0 && threadIdx.x % 32 == 0 && blockIdx.x == 0)};
        each_tile([&](int2 corner) {
            float sums[HALVES][64]{};
            const int of_left = left.values.type, of_right = right.values.type;
            if (of_left == BF16) multiply_halves<BF16>(sums, warp);
            else if (of_left == F16) multiply_halves<F16>(sums, warp);
            else if (of_left == E4M3 && of_right == E4M3) multiply_codes<E4M3, E4M3>(sums, warp);
            else if (of_left == E4M3) multiply_codes<E4M3, E5M2>(sums, warp);
            else if (of_right == E4M3) multiply_codes<E5M2, E4M3>(sums, warp);
            else multiply_codes<E5M2, E5M2>(sums, warp);
            epilogue.run(sums, has_one_scale ? left.scale_at(0) : 1, has_one_scale ? right.scale_at(0) : 1,
                         corner.x + 16 * warp, corner.y);
        });
        epilogue.end();
    }

    DEVICE void run() {
        if (threadIdx.x == 0) ring.set_up(a.kind == FP8_BLOCKS ? 2 : 1), fence_for_tma();
        __syncthreads();
        if (const int warp = warp_in_block(); warp >= 4) {
            take_registers<224>();
            consume(warp - 4);
        } else {
            give_up_registers<56>();
            if (threadIdx.x == 0) load_operands();
            else if (a.kind == FP8_BLOCKS && warp > 0) load_scales(warp - 1);
        }
    }
};

// All kinds share a kernel, since each copy of the epilogue takes seconds to compile.
WIDE_KERNEL(HOPPER_THREADS, tiles_128, HopperGemm) { Pipeline<1>{a}.run(); }
WIDE_KERNEL(HOPPER_THREADS, tiles_256, HopperGemm) { Pipeline<2>{a}.run(); }
