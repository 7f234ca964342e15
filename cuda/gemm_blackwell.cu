// The multistage GEMM on sm_120a's block-scaled mma.sync, for MXFP8, MXFP4 and NVFP4.
//
// The tensor cores apply the block scales themselves. Operands are K-major, and the kernel counts k in bytes, so FP4
// moves through the stages as FP8 does. Each stage also holds the tiles of swizzled scales that go with its codes.
#include "gemm_multistage_epilogue.cuh"
#include "swizzled_scales.cuh"

// As in src/kernels/gemm/cuda/multistage.rs. With their scales, no more stages fit into 99 KiB.
constexpr int BLOCK_SCALED_STAGES = 3;

struct SwizzledOperand {
    Array scales;
    // Its tiles along m or n, and along k.
    i64 line_tiles;
    i64 k_tiles;
};

struct BlockScaledGemm {
    // It has no groups. Its operands give only NVFP4's tensor scales.
    MultistageGemm multistage;
    SwizzledOperand a;
    SwizzledOperand b;
};

// The scales that one mma.sync takes of each line: 1 for MXFP8, 2 for MXFP4 and 4 for NVFP4.
template <int STEP_SCALES>
struct ScaleRing {
    // A stage of MXFP8 needs only half a tile, so two stages in a row each get the same.
    static constexpr int K_TILES = (K_STEPS * STEP_SCALES + SCALE_TILE_BLOCKS - 1) / SCALE_TILE_BLOCKS;
    // A stage has those of A, and then those of each half of B.
    static constexpr int LINE_TILES = (BLOCK_M + BLOCK_N) / SCALE_TILE_LINES;
    static constexpr int BYTES = LINE_TILES * K_TILES * SCALE_TILE_BYTES;
    static constexpr int CHUNKS_PER_TILE = SCALE_TILE_BYTES / CHUNK_BYTES;

    u32 memory;
    // This thread's chunk, in the first tile along k of its lines.
    const u8* source;
    int k_tiles;

    DEVICE ScaleRing(const BlockScaledGemm& params, TileOrigin<int> origin, u32 memory) : memory(memory) {
        const int slot = threadIdx.x / CHUNKS_PER_TILE / K_TILES;
        const SwizzledOperand& operand = slot == 0 ? params.a : params.b;
        const int line_tile = slot == 0 ? origin.m / SCALE_TILE_LINES : origin.n / SCALE_TILE_LINES + slot - 1;
        k_tiles = line_tile < operand.line_tiles ? operand.k_tiles : 0;
        source = operand.scales.as<u8>() + line_tile * operand.k_tiles * SCALE_TILE_BYTES +
                 threadIdx.x % CHUNKS_PER_TILE * CHUNK_BYTES;
    }

    // Starts copying the scales of the `index`th stage along k. The codes' copy commits the group.
    DEVICE void fill(int index) const {
        if (threadIdx.x >= BYTES / CHUNK_BYTES) return;
        const int k_tile = index * K_STEPS * STEP_SCALES / SCALE_TILE_BLOCKS + threadIdx.x / CHUNKS_PER_TILE % K_TILES;
        cp_async_or_zero(stage(index) + threadIdx.x * CHUNK_BYTES, source + k_tile * SCALE_TILE_BYTES,
                         k_tile < k_tiles);
    }

    DEVICE u32 stage(int index) const { return memory + u32(index) % BLOCK_SCALED_STAGES * BYTES; }

    // A line's scales for one k-step, in the low bytes of a word. Lines count through A's tile and then B's.
    DEVICE u32 load(int index, int k_step, u32 line) const {
        const u32 k_tile = k_step * STEP_SCALES / SCALE_TILE_BLOCKS;
        const u32 tile = stage(index) + (line / SCALE_TILE_LINES * K_TILES + k_tile) * SCALE_TILE_BYTES;
        const u32 first_block = u32(index * K_STEPS + k_step) * STEP_SCALES % SCALE_TILE_BLOCKS;
        return in_shared<u32>(tile + offset_in_scale_tile(line)) >> 8 * first_block;
    }
};

// Like `mma_sync`. With lane = 4g + t, the tensor core takes the scales of A's row g from t = 0 and those of its row
// g + 8 from t = 1. It takes those of B's column g from t = 0.
template <Type A, Type B, int STEP_SCALES>
DEVICE void mma_block_scaled(float (&d)[4], const Fragment& a, const Fragment& b, int n_half, u32 a_scales,
                             u32 b_scales) {
#define MMA(shape_and_kind, types)                                                                                 \
    asm volatile("mma.sync.aligned." shape_and_kind ".f32." types                                                  \
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0, 0}, %11, {0, 0};"                \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                  \
                 : "r"(a.registers[0][0]), "r"(a.registers[0][1]), "r"(a.registers[1][0]), "r"(a.registers[1][1]), \
                   "r"(b.registers[0][n_half]), "r"(b.registers[1][n_half]), "r"(a_scales), "r"(b_scales))
#define MXFP8 "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X"
#define FP4 "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::"
    if constexpr (STEP_SCALES == 4) MMA(FP4 "4X", "e2m1.e2m1.f32.ue4m3");
    else if constexpr (STEP_SCALES == 2) MMA(FP4 "2X", "e2m1.e2m1.f32.ue8m0");
    else if constexpr (A == E4M3) MMA(MXFP8, "e4m3.e4m3.f32.ue8m0");
    else if constexpr (B == E4M3) MMA(MXFP8, "e5m2.e4m3.f32.ue8m0");
    else MMA(MXFP8, "e5m2.e5m2.f32.ue8m0");
#undef FP4
#undef MXFP8
#undef MMA
}

template <Type A, Type B, int STEP_SCALES>
DEVICE void block_scaled_gemm(const BlockScaledGemm& params) {
    extern __shared__ __align__(128) u8 stages[];
    const u32 memory = shared_address(stages);
    const BlockTile</*IS_WGRAD=*/false> tile(params.multistage);
    StageRing<1, K_MAJOR, K_MAJOR, BLOCK_SCALED_STAGES> ring(params.multistage, tile, memory);
    const ScaleRing<STEP_SCALES> scales(params, tile.origin, memory + BLOCK_SCALED_STAGES * STAGE_BYTES);
    u32 free_stage = 0;
    ROLLED for (int index = 0; index < BLOCK_SCALED_STAGES - 1; ++index, free_stage += STAGE_BYTES) {
        scales.fill(index);
        ring.fill(free_stage);
    }

    const u32 lane = threadIdx.x % 32;
    const u32 a_line = warp_origin().m + lane % 2 * 8 + lane / 4;
    const u32 b_line = BLOCK_M + warp_origin().n + lane / 4;
    WarpSums sums{};
    ROLLED for (int index = 0; index * ring.STAGE_K < tile.k; ++index) {
        // After this, every warp has read the stage before, and this one has arrived with its scales.
        cp_async_wait<BLOCK_SCALED_STAGES - 2>();
        __syncthreads();
        scales.fill(index + BLOCK_SCALED_STAGES - 1);
        ring.fill(free_stage);
        const u32 stage = ring.after(free_stage);
        UNROLLED_FOR(k_step, K_STEPS) {
            Fragment a[WARP_MN / 16];
            u32 a_scales[WARP_MN / 16];
            UNROLLED_FOR(i, WARP_MN / 16) {
                a[i] = ring.a.load(stage, i, k_step);
                a_scales[i] = scales.load(index, k_step, a_line + 16 * i);
            }
            Fragment b;
            UNROLLED_FOR(j, WARP_MN / 8) {
                if (j % 2 == 0) b = ring.b.load(stage, j / 2, k_step);
                const u32 b_scales = scales.load(index, k_step, b_line + 8 * j);
                UNROLLED_FOR(i, WARP_MN / 16)
                    mma_block_scaled<A, B, STEP_SCALES>(sums[i][j], a[i], b, j % 2, a_scales[i], b_scales);
            }
        }
        free_stage = stage;
    }

    // The epilogue takes over the stages, to which the copies past the end of k are still writing zeros.
    cp_async_wait<0>();
    __syncthreads();
    store_tile(params.multistage.gemm, tile, sums, memory);
}

#define BLOCK_SCALED_KERNEL(name, ...)                                          \
    HIGH_REGISTER_KERNEL(BLOCK_THREADS, block_scaled_##name, BlockScaledGemm) { \
        block_scaled_gemm<__VA_ARGS__>(params);                                 \
    }

// No recipe multiplies E4M3 by E5M2.
BLOCK_SCALED_KERNEL(e4m3_e4m3_e8m0, E4M3, E4M3, 1)
BLOCK_SCALED_KERNEL(e5m2_e4m3_e8m0, E5M2, E4M3, 1)
BLOCK_SCALED_KERNEL(e5m2_e5m2_e8m0, E5M2, E5M2, 1)
BLOCK_SCALED_KERNEL(e2m1x2_e2m1x2_e8m0, E2M1X2, E2M1X2, 2)
BLOCK_SCALED_KERNEL(e2m1x2_e2m1x2_e4m3, E2M1X2, E2M1X2, 4)
