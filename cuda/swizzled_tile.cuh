// A row-major tile in shared memory, which cp.async fills and ldmatrix reads, both without bank conflicts.
#pragma once
#include "tensor_core.cuh"

constexpr int CHUNK_BYTES = 16;
// What one mma.sync takes along k.
constexpr int K_STEP_BYTES = 32;

// The byte offset of a chunk. The swizzle gives different banks to the eight rows that ldmatrix reads together, and
// repeats every eight rows.
template <int ROW_BYTES>
DEVICE u32 swizzled_offset(u32 row, u32 chunk) {
    static_assert(ROW_BYTES == 64 || ROW_BYTES % 128 == 0);
    return row * ROW_BYTES + (chunk ^ (ROW_BYTES == 64 ? row >> 1 & 3 : row & 7)) * CHUNK_BYTES;
}

// The same value, from a shuffle. The assembler cannot repeat that, so it keeps the value in a register. Otherwise it
// would compute it again in each iteration of a main loop.
DEVICE u32 in_register(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// Which operand of mma.sync a fragment is.
enum Side { A_SIDE, B_SIDE };

// Loads a warp's fragments from such a tile. A row runs along k if the tile is K-major. Otherwise it runs along m or n,
// and must have 16-bit elements.
//
// ldmatrix fills four consecutive registers. The machine's MMA wants B's two halves of k side by side, and A's two
// halves of m, so any other order would cost moves.
template <int ROW_BYTES, Major MAJOR, Side SIDE>
struct FragmentLoader {
    // Fragments that lie this many apart along a row have the same swizzle.
    static constexpr int PERIOD = ROW_BYTES == 64 ? 2 : 4;
    // This lane's address for each of the first fragments along a row. All others are a constant away from these.
    u32 addresses[PERIOD];

    // `mn_start` must be a multiple of 16 if the tile is K-major, and else of 64.
    DEVICE FragmentLoader(u32 tile, u32 mn_start) {
        const u32 lane = threadIdx.x % 32;
        const u32 mn_half = SIDE == A_SIDE ? lane / 8 % 2 : lane / 16;
        const u32 k_half = SIDE == A_SIDE ? lane / 16 : lane / 8 % 2;
        const u32 row = lane % 8 + (MAJOR == K_MAJOR ? mn_start + 8 * mn_half : 8 * k_half);
        const u32 chunk = MAJOR == K_MAJOR ? k_half : mn_start / 8 + mn_half;
        UNROLLED_FOR(i, PERIOD) addresses[i] = in_register(tile + swizzled_offset<ROW_BYTES>(row, chunk + 2 * i));
    }

    // The `mn_index`th 16 along m or n by the `k_step`th 32 bytes along k, of the tile `offset` bytes further on.
    DEVICE Fragment load(u32 offset, int mn_index, int k_step) const {
        const int down = MAJOR == K_MAJOR ? mn_index : k_step;
        const int along = MAJOR == K_MAJOR ? k_step : mn_index;
        const u32 distance = 16 * down * ROW_BYTES + along / PERIOD * PERIOD * 2 * CHUNK_BYTES;
        const Fragment loaded = ldmatrix_x4<MAJOR == MN_MAJOR>(addresses[along % PERIOD] + offset + distance);
        const auto& r = loaded.registers;
        return SIDE == A_SIDE ? loaded : Fragment{{{r[0][0], r[1][0]}, {r[0][1], r[1][1]}}};
    }
};

// Starts copying a chunk, or filling it with zeros if it is not inside its tensor. Then `source` may be any address.
//
// The hint has L2 fetch the whole line, whose other chunks are needed next.
DEVICE void cp_async_or_zero(u32 destination, const u8* source, bool is_inside) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(is_inside ? CHUNK_BYTES : 0)
                 : "memory");
}

// What lies at an address in shared memory.
template <class T>
DEVICE T& in_shared(u32 address) {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
}
