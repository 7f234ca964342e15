// What the warps of the sm_90a GEMM share: its argument, the layout of shared memory, and the tile scheduler.
#pragma once
#include "activation.cuh"
#include "cluster.cuh"
#include "emit.cuh"
#include "gemm.cuh"
#include "groups.cuh"
#include "hopper.cuh"

constexpr int TILE_M = 128;
// A tile has one or two subtiles along n.
constexpr int SUBTILE_N = 128;
// A stage is made of slabs, each 128 along m or n by one k-block. Slab 0 is A's, and then B has one for each subtile.
constexpr int SLAB_BYTES = 128 * ROW_BYTES;
// One f32 for each of a slab's 128 along m or n.
constexpr int SLAB_SCALE_BYTES = 128 * 4;
// The wgmmas of one k-block, each of which takes 32 bytes along k.
constexpr int K_STEPS = 4;
// The producer warpgroup's warps besides the one that issues the TMA loads.
constexpr int SPARE_WARPS = PRODUCER_WARPS - 1;
// Under block scaling, this many of those load the scales. The others are the epilogue warps.
constexpr int SCALE_WARPS = 2;
// How many chunks of a residual or a preactivation each lane of an epilogue warp has in flight.
constexpr int PREFETCHED_CHUNKS = 4;

// How the main loop accumulates.
enum Accumulation {
    // 16-bit operands, summed in the tensor cores.
    HALF_PRECISION,
    // FP8 with per-tensor scales, summed in the tensor cores.
    FP8_FAST_ACCUM,
    // FP8 with per-tensor scales, promoted to f32 after each k-block.
    FP8_PROMOTED,
    // FP8 with block scales, scaled and promoted to f32 after each k-block.
    FP8_BLOCK_SCALED,
    // The same after each wgmma, since MXFP8's blocks are 32 long. It needs a tile with one subtile.
    MXFP8,
};

// What the epilogue warps do with a tile once it has been rounded to 16 bits.
enum EpilogueKind {
    // They copy it to `gemm.d`.
    STORE,
    // They add the residual if there is one, and emit the result.
    EMIT,
    // They copy it to `gemm.d`, and emit its activation.
    ACTIVATION_FORWARD,
    // They emit its product with the slope of an activation without a gate.
    ACTIVATION_BACKWARD,
};

struct HopperGemm {
    // The map of an MN-major FP8 operand is that of a transposed copy, which is K-major.
    TensorMap a_map;
    TensorMap b_map;
    // All addends but the bias must have the type of `d`, and `previous_d` rules out `c`.
    Gemm gemm;
    // A plain GEMM has one group and no offsets. Groups divide m in fprop and dgrad, and k in wgrad. That size of
    // `gemm` is their total, and the other two are one group's.
    Groups groups;
    // Dense values, per-tensor FP8 and the amax. A gated activation makes `emit.columns` half of `gemm.n`.
    // ACTIVATION_BACKWARD can also sum the columns, into one row for each row of tiles and each epilogue warp.
    Emit emit;
    // An `EpilogueKind`.
    i64 epilogue;
    Formula activation;
    // Where ACTIVATION_BACKWARD takes the slope.
    Array preactivation;
    // Receives A's FP8 codes as [k, m], with each row padded with zeros to a multiple of 16.
    Array transposed_a;
    // An `Accumulation`.
    i64 accumulation;
    // One if the two blocks of each cluster share B, and otherwise zero. They then take a tile and the one below it,
    // and each loads one subtile of B for both. It needs tiles of two subtiles, and rules out groups.
    i64 multicasts;

    // If so, a tile's first subtile holds the gates, and its second the linear values that they multiply.
    DEVICE bool is_gated() const { return activation.gated; }
    DEVICE bool is_wgrad() const { return !gemm.a.is_k_major; }
    DEVICE bool has_block_scales() const { return accumulation >= FP8_BLOCK_SCALED; }
    DEVICE int epilogue_warps() const { return has_block_scales() ? SPARE_WARPS - SCALE_WARPS : SPARE_WARPS; }
    // The matrix that is added before the bias, if there is one.
    DEVICE Array addend() const { return gemm.c ? gemm.c : gemm.previous_d; }
    // A k-block is 64 values of 16 bits, or 128 of FP8.
    DEVICE int log2_block_k() const { return accumulation == HALF_PRECISION ? 6 : 7; }
};

// The addresses in shared memory. src/kernels/gemm/cuda/hopper/launch.rs has its size.
template <int SUBTILES>
struct GemmSharedMemory {
    static constexpr int SLABS = 1 + SUBTILES;
    static constexpr int STAGES = SUBTILES == 1 ? 5 : 3;
    static constexpr int STAGE_BYTES = SLABS * SLAB_BYTES;
    // Under MXFP8, each k-step has scales of its own.
    static constexpr int STAGE_SCALE_BYTES = (SUBTILES == 1 ? K_STEPS : 1) * SLABS * SLAB_SCALE_BYTES;
    // The output tile has 16-bit values. One chunk of padding puts consecutive rows on different banks.
    static constexpr int OUTPUT_ROW_BYTES = 2 * SUBTILES * SUBTILE_N + 16;
    static constexpr int WARP_PREFETCH_BYTES = PREFETCHED_CHUNKS * 32 * 16;

    static constexpr int OUTPUT_OFFSET = STAGES * STAGE_BYTES;
    static constexpr int SCALES_OFFSET = OUTPUT_OFFSET + TILE_M * OUTPUT_ROW_BYTES;
    static constexpr int PREFETCH_OFFSET = SCALES_OFFSET + STAGES * STAGE_SCALE_BYTES;
    static constexpr int BIAS_OFFSET = PREFETCH_OFFSET + SPARE_WARPS * WARP_PREFETCH_BYTES;
    static constexpr int FACTORS_OFFSET = BIAS_OFFSET + 4 * SUBTILES * SUBTILE_N;
    static constexpr int BARRIERS_OFFSET = FACTORS_OFFSET + 16;
    static_assert(BARRIERS_OFFSET <= 222 << 10);

    const u32 start = swizzle_aligned_memory();

    DEVICE u32 slab(u32 stage, int slab) const { return start + stage * STAGE_BYTES + slab * SLAB_BYTES; }
    // A's are in the order of its rows. Within each 16 of B's columns, the four that one lane of a consumer holds are
    // neighbours, so that one load gets their scales.
    DEVICE u32 scales(u32 stage, int k_step, int slab) const {
        return start + SCALES_OFFSET + stage * STAGE_SCALE_BYTES + (k_step * SLABS + slab) * SLAB_SCALE_BYTES;
    }
    DEVICE u32 output(int row, int column) const { return start + OUTPUT_OFFSET + row * OUTPUT_ROW_BYTES + 2 * column; }
    DEVICE u32 prefetched(int warp) const { return start + PREFETCH_OFFSET + warp * WARP_PREFETCH_BYTES; }
    // In f32.
    DEVICE u32 bias(int column) const { return start + BIAS_OFFSET + 4 * column; }
    // Two f32 whose product is that of the operands' per-tensor scales.
    DEVICE u32 factor(int index) const { return start + FACTORS_OFFSET + 4 * index; }

    DEVICE Pipeline operand_pipeline() const { return {start + BARRIERS_OFFSET, STAGES}; }
    // The output tile is a ring of one stage. It is full when the epilogue warps have stored the previous tile and
    // loaded this one's addends, and empty when the consumers have replaced those with the result.
    DEVICE Pipeline output_pipeline() const { return {start + BARRIERS_OFFSET + 16 * STAGES, 1}; }
};

// As a number, since it serves as a shift.
template <int SUBTILES>
DEVICE u32 multicasts(const HopperGemm& params) {
    return SUBTILES == 2 ? params.multicasts : 0;
}

// One tile of one group's GEMM. Its positions count from the start of that group.
template <int SUBTILES>
struct GemmTile {
    const HopperGemm& params;
    Group group;
    // Among the tiles of its group, or among the pairs of tiles that share B.
    u32 index;

    DEVICE int m() const { return params.is_wgrad() ? params.gemm.m : group.length; }
    DEVICE int k() const { return params.is_wgrad() ? group.length : params.gemm.k; }
    DEVICE int k_blocks() const { return (k() - 1 >> params.log2_block_k()) + 1; }

    // In columns of the output after the activation.
    DEVICE u32 log2_width() const { return SUBTILES == 1 || params.is_gated() ? 7 : 8; }
    // In pairs, if B is shared. The second tile of the last pair may lie wholly outside D.
    DEVICE u32 m_tiles() const { return (m() - 1 >> 7 + multicasts<SUBTILES>(params)) + 1; }
    DEVICE u32 n_tiles() const { return (u32(params.emit.columns) - 1 >> log2_width()) + 1; }

    DEVICE TileOrigin<int> origin() const {
        constexpr u32 GROUP_M = 16;
        const u32 is_pair = multicasts<SUBTILES>(params);
        const auto tile = rasterize(index, m_tiles(), n_tiles(), GROUP_M >> is_pair);
        return {int(((tile.m << is_pair) + (blockIdx.x & is_pair)) * TILE_M), int(tile.n << log2_width())};
    }

    // From one subtile to the next along n. The linear half of a gated activation lies after all of its gates.
    DEVICE int subtile_stride() const { return params.is_gated() ? int(params.emit.columns) : SUBTILE_N; }

    // Where a slab starts along m or n.
    DEVICE int slab_mn(TileOrigin<int> origin, int slab) const {
        return slab == 0 ? origin.m : origin.n + (slab - 1) * subtile_stride();
    }

    // The rows of a slab's operand, as it is stored, that belong to this group. Weights are stacked along their rows.
    DEVICE Group operand_rows(int slab) const {
        if (slab == 0 || params.is_wgrad()) return group;
        const i64 weight_rows = params.gemm.b.is_k_major ? params.gemm.n : params.gemm.k;
        return {group.index, group.index * weight_rows, weight_rows};
    }

    // The row of D at which this group's result starts.
    DEVICE i64 first_output_row() const { return params.is_wgrad() ? group.index * params.gemm.m : group.start; }
};

// For a large lambda, which the compiler would otherwise call as a function.
#define INLINED __attribute__((always_inline))

// The tile scheduler: calls `body(tile)` for each tile of this block. The blocks take the tiles of all groups in turns.
template <int SUBTILES, class Body>
DEVICE void for_each_tile(const HopperGemm& params, Body body) {
    const Groups& groups = params.groups;
    const u32 stride = gridDim.x >> multicasts<SUBTILES>(params);
    u32 index = blockIdx.x >> multicasts<SUBTILES>(params);
    ROLLED for (int group = 0; group < int(groups.count); ++group) {
        GemmTile<SUBTILES> tile{params, {0, 0, groups.rows}, index};
        if (groups.offsets) tile.group = groups.at(group);
        const u32 tiles = tile.m_tiles() * tile.n_tiles();
        ROLLED for (; tile.index < tiles; tile.index += stride)
            body(tile);
        index = tile.index - tiles;
    }
}
