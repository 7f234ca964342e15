// The multistage GEMM's argument and tile sizes, and how a block finds its tile and copies its operands.
//
// A block of 2 x 4 warps takes 128 x 256 outputs, and each warp 64 x 64 of them. A stage holds 64 bytes along k, which
// is two k-steps of mma.sync.
#pragma once
#include "gemm.cuh"
#include "groups.cuh"
#include "swizzled_tile.cuh"

// As in src/kernels/gemm/cuda/multistage.rs.
constexpr int BLOCK_THREADS = 256;
constexpr int BLOCK_M = 128;
constexpr int BLOCK_N = 256;
constexpr int WARP_MN = 64;
constexpr int K_STEPS = 2;
constexpr int STAGE_ROW_BYTES = K_STEPS * K_STEP_BYTES;
// A stage holds a tile of A, and then one of B.
constexpr int A_TILE_BYTES = BLOCK_M * STAGE_ROW_BYTES;
constexpr int STAGE_BYTES = (BLOCK_M + BLOCK_N) * STAGE_ROW_BYTES;

// An operand as the tensor cores take it, which may be a transposed or widened copy. Its rows are 16-byte aligned, and
// zeros fill the last chunk of each.
struct ReadyOperand {
    Array elements;
    i64 row_bytes;
};

struct MultistageGemm {
    // Its operands give only their scales. If there are groups, it is like `GroupedGemm::stacked`.
    Gemm gemm;
    ReadyOperand a;
    ReadyOperand b;
    // Their count is zero in a plain GEMM.
    Groups groups;
};

// The part of an operand that one GEMM reads, which is all of it unless there are groups.
struct OperandRange {
    // Its rows, before any transpose.
    Group rows;
    int mn_start;
    int k_start;

    DEVICE OperandRange(Group rows, bool is_k_major)
        : rows(rows), mn_start(is_k_major ? rows.start : 0), k_start(is_k_major ? 0 : rows.start) {}
};

// A block's tile, and the GEMM that it belongs to. The groups divide k if `IS_WGRAD`, and otherwise m.
template <bool IS_WGRAD>
struct BlockTile {
    // The rows of A.
    Group group;
    // The sizes of this group's GEMM.
    int m;
    int n;
    int k;
    TileOrigin<int> origin;

    DEVICE explicit BlockTile(const MultistageGemm& params) : m(params.gemm.m), n(params.gemm.n), k(params.gemm.k) {
        constexpr u32 GROUP_M = 16;
        const u32 n_tiles = (n + BLOCK_N - 1) / BLOCK_N;
        auto [m_tile, n_tile] = rasterize(blockIdx.x, gridDim.x / n_tiles, n_tiles, GROUP_M);
        if (params.groups.count == 0) {
            group = {0, 0, IS_WGRAD ? k : m};
        } else if (IS_WGRAD) {
            const u32 m_tiles = (m + BLOCK_M - 1) / BLOCK_M;
            group = params.groups.at(m_tile / m_tiles);
            m_tile %= m_tiles;
            k = group.length;
        } else {
            group = params.groups.with_row_tile(m_tile, BLOCK_M);
            m_tile -= group.first_row_tile(BLOCK_M);
            m = group.length;
        }
        origin = {int(m_tile * BLOCK_M), int(n_tile * BLOCK_N)};
    }

    // Only the GPU knows the groups' lengths, so some blocks have no tile.
    DEVICE bool is_spare() const { return m == 0; }

    DEVICE OperandRange a_range(const Gemm& gemm) const { return {group, bool(gemm.a.is_k_major)}; }

    DEVICE OperandRange b_range(const Gemm& gemm) const {
        const i64 weight_rows = gemm.b.is_k_major ? n : k;
        const Group weight{group.index, group.index * weight_rows, weight_rows};
        return {IS_WGRAD ? group : weight, bool(gemm.b.is_k_major)};
    }

    // Where this group's output starts, among those of all groups.
    DEVICE i64 first_output_row() const { return IS_WGRAD ? group.index * m : group.start; }
};

// Where a warp's outputs start in its block's tile.
DEVICE TileOrigin<u32> warp_origin() {
    const u32 warp = threadIdx.x / 32;
    return {warp / 4 * WARP_MN, warp % 4 * WARP_MN};
}

// Copies one operand into the stages, one k-tile after another. What lies outside the operand becomes zero.
//
// A thread's chunks all have the same k: they lie in one column of a K-major tile, or in one row of an MN-major one.
template <int ELEMENT_BYTES, Major MAJOR, int TILE_MN>
struct TileCopier {
    static constexpr bool IS_K_MAJOR = MAJOR == K_MAJOR;
    static constexpr int STAGE_K = STAGE_ROW_BYTES / ELEMENT_BYTES;
    static constexpr int CHUNK_ELEMENTS = CHUNK_BYTES / ELEMENT_BYTES;
    static constexpr int ROW_BYTES = IS_K_MAJOR ? STAGE_ROW_BYTES : TILE_MN * ELEMENT_BYTES;
    static constexpr int THREADS_PER_ROW = IS_K_MAJOR ? STAGE_ROW_BYTES / CHUNK_BYTES : BLOCK_THREADS / STAGE_K;
    // How far apart a thread's chunks are along m or n.
    static constexpr int MN_STEP = 64;
    static_assert(MN_STEP == (IS_K_MAJOR ? BLOCK_THREADS / THREADS_PER_ROW : THREADS_PER_ROW * CHUNK_ELEMENTS));

    // Of this thread's first chunk.
    const u8* source;
    u32 destination;
    u32 row_bytes;
    // The elements from that chunk to the operand's end.
    int mn_left;
    int k_left;

    // `tile` is in the first stage. `mn` and `k` are the sizes of `range`.
    DEVICE TileCopier(u32 tile, const ReadyOperand& operand, OperandRange range, int mn_origin, int mn, int k)
        : row_bytes(in_register(operand.row_bytes)) {
        const u32 row = threadIdx.x / THREADS_PER_ROW;
        const u32 chunk = threadIdx.x % THREADS_PER_ROW;
        const int first_mn = mn_origin + (IS_K_MAJOR ? row : chunk * CHUNK_ELEMENTS);
        const int first_k = IS_K_MAJOR ? chunk * CHUNK_ELEMENTS : row;
        const u32 source_row = IS_K_MAJOR ? range.mn_start + first_mn : range.k_start + first_k;
        const u32 source_column = IS_K_MAJOR ? range.k_start + first_k : range.mn_start + first_mn;
        source = operand.elements.as<u8>() + u64(source_row) * row_bytes + source_column * ELEMENT_BYTES;
        destination = in_register(tile + swizzled_offset<ROW_BYTES>(row, chunk));
        mn_left = in_register(mn - first_mn);
        k_left = k - first_k;
    }

    // `stage` is that stage's offset in bytes.
    DEVICE void copy_next(u32 stage) {
        UNROLLED_FOR(i, TILE_MN / MN_STEP) {
            const int mn = i * MN_STEP;
            const u8* chunk = IS_K_MAJOR ? source + u64(row_bytes) * mn : source + mn * ELEMENT_BYTES;
            const u32 distance = mn * (IS_K_MAJOR ? ROW_BYTES : ELEMENT_BYTES);
            cp_async_or_zero(destination + stage + distance, chunk, mn < mn_left && k_left > 0);
        }
        source = IS_K_MAJOR ? source + STAGE_ROW_BYTES : source + u64(row_bytes) * STAGE_K;
        k_left -= STAGE_K;
    }
};

// The ring of stages in shared memory, and a warp's way into and out of it.
template <int ELEMENT_BYTES, Major A_MAJOR, Major B_MAJOR, int STAGES>
struct StageRing {
    using ACopier = TileCopier<ELEMENT_BYTES, A_MAJOR, BLOCK_M>;
    using BCopier = TileCopier<ELEMENT_BYTES, B_MAJOR, BLOCK_N>;
    static constexpr int STAGE_K = ACopier::STAGE_K;

    ACopier a_copier;
    BCopier b_copier;
    FragmentLoader<ACopier::ROW_BYTES, A_MAJOR, A_SIDE> a;
    FragmentLoader<BCopier::ROW_BYTES, B_MAJOR, B_SIDE> b;

    template <class Tile>
    DEVICE StageRing(const MultistageGemm& params, const Tile& tile, u32 memory)
        : a_copier(memory, params.a, tile.a_range(params.gemm), tile.origin.m, tile.m, tile.k),
          b_copier(memory + A_TILE_BYTES, params.b, tile.b_range(params.gemm), tile.origin.n, tile.n, tile.k),
          a(memory, warp_origin().m),
          b(memory + A_TILE_BYTES, warp_origin().n) {}

    // A stage goes by its offset in bytes.
    DEVICE static u32 after(u32 stage) { return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }

    // Starts copying the next k-tile, as one group. Past the end of k it reads nothing.
    DEVICE void fill(u32 stage) {
        a_copier.copy_next(stage);
        b_copier.copy_next(stage);
        cp_async_commit();
    }
};

// A warp's outputs, as 4 x 8 tiles in the layout of `mma_sync`.
using WarpSums = float[WARP_MN / 16][WARP_MN / 8][4];
