// Wrappers for the instructions of sm_80 that the tensor-core kernels use: cp.async, ldmatrix and mma.sync.
// The FP8 forms of mma.sync need sm_89.
//
// A "chunk" is 16 bytes: the unit of cp.async, one row of an ldmatrix, and what a swizzle moves as a whole.
#pragma once
#include "array.cuh"

// Which axis of an operand is contiguous. The values are those of wgmma's transpose flags.
enum Major { K_MAJOR, MN_MAJOR };

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A volatile read keeps the compiler from holding what depends on the lane in registers across a main loop.
DEVICE u32 reread_lane() {
    u32 lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

// These are assembly because the compiler does not always see that it may use one vector load or store.
DEVICE uint4 load_shared_chunk(u32 address) {
    uint4 chunk;
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
                 : "r"(address)
                 : "memory");
    return chunk;
}

DEVICE void store_shared(u32 address, float first, float second) {
    asm volatile("st.shared.v2.f32 [%0], {%1,%2};" ::"r"(address), "f"(first), "f"(second) : "memory");
}

DEVICE void store_shared(u32 address, Quad quad) {
    asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(address), "f"(quad.at[0]), "f"(quad.at[1]),
                 "f"(quad.at[2]), "f"(quad.at[3])
                 : "memory");
}

// Starts filling a chunk of shared memory with `valid_bytes` from global memory, and zeros after them. Other threads
// may read it after `cp_async_wait` and a barrier.
DEVICE void cp_async_chunk(u32 destination, const u8* source, int valid_bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination),
                 "l"(__cvta_generic_to_global(source)), "r"(valid_bytes)
                 : "memory");
}

// The same from any address. cp.async needs 16-byte alignment, so any other source is copied synchronously, byte by
// byte.
DEVICE void copy_chunk(void* destination, const u8* source, int valid_bytes) {
    if (u64(source) % 16 == 0) return cp_async_chunk(shared_address(destination), source, valid_bytes);
    u64 low = 0;
    u64 high = 0;
    ROLLED for (int i = valid_bytes - 1; i >= 0; --i) {
        high = high << 8 | low >> 56;
        low = low << 8 | source[i];
    }
    *static_cast<ulonglong2*>(destination) = {low, high};
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most MAX_PENDING of this thread's committed groups of copies are unfinished.
template <int MAX_PENDING>
DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(MAX_PENDING) : "memory");
}

// One lane's four registers of a warp-wide operand of mma.sync, which is 16 along m or n by 32 bytes along k.
struct Fragment {
    // Indexed by the half of k, and then by the half of m or n.
    u32 registers[2][2];
};

// Loads four 8 x 8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the rows of `registers[i / 2][i % 2]`.
template <bool TRANSPOSED>
DEVICE Fragment ldmatrix_x4(u32 row_address) {
    Fragment fragment;
    auto& r = fragment.registers;
#define LDMATRIX(modifier)                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(r[0][0]), "=r"(r[0][1]), "=r"(r[1][0]), "=r"(r[1][1])                \
                 : "r"(row_address)                                                          \
                 : "memory")
    if (TRANSPOSED) LDMATRIX(".trans");
    else LDMATRIX("");
#undef LDMATRIX
    return fragment;
}

template <bool TRANSPOSED>
DEVICE Fragment ldmatrix_x4(const void* row) {
    return ldmatrix_x4<TRANSPOSED>(shared_address(row));
}

// Adds `a` times one half of `b` to a 16 x 8 tile. A lane's `d[i]` is in row lane / 4 + 8 * (i / 2), and in column
// 2 * (lane % 4) + i % 2.
template <Type A, Type B = A>
DEVICE void mma_sync(float (&d)[4], const Fragment& a, const Fragment& b, int n_half) {
#define MMA(shape, types)                                                                                          \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." types                                                   \
                 ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                      \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                  \
                 : "r"(a.registers[0][0]), "r"(a.registers[0][1]), "r"(a.registers[1][0]), "r"(a.registers[1][1]), \
                   "r"(b.registers[0][n_half]), "r"(b.registers[1][n_half]))
    if constexpr (A == BF16) MMA("m16n8k16", "bf16.bf16");
    else if constexpr (A == F16) MMA("m16n8k16", "f16.f16");
    else if constexpr (A == E4M3 && B == E4M3) MMA("m16n8k32", "e4m3.e4m3");
    else if constexpr (A == E4M3) MMA("m16n8k32", "e4m3.e5m2");
    else if constexpr (B == E4M3) MMA("m16n8k32", "e5m2.e4m3");
    else MMA("m16n8k32", "e5m2.e5m2");
#undef MMA
}
