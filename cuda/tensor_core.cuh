// Asynchronous tile copies, fragment loads and products.
#pragma once
#include "array.cuh"

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// One access each, which the compiler does not always see that it may make.
DEVICE void store_shared(u32 address, float a, float b) {
    asm volatile("st.shared.v2.f32 [%0], {%1,%2};" ::"r"(address), "f"(a), "f"(b) : "memory");
}
DEVICE void store_shared(u32 address, Quad q) {
    asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(address), "f"(q.at[0]), "f"(q.at[1]), "f"(q.at[2]),
                 "f"(q.at[3])
                 : "memory");
}

// Fills 16 shared bytes with `valid` global ones and then zeros. It is done after a wait and a barrier.
DEVICE void copy_aligned_chunk(u32 to, const u8* from, int valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(__cvta_generic_to_global(from)),
                 "r"(valid)
                 : "memory");
}

// Likewise from any address.
DEVICE void copy_chunk(void* to, const u8* from, int valid) {
    if (u64(from) % 16 == 0) return copy_aligned_chunk(shared_address(to), from, valid);
    u64 low = 0, high = 0;
    ROLLED for (int i = valid - 1; i >= 0; --i)
        high = high << 8 | low >> 56, low = low << 8 | from[i];
    *static_cast<ulonglong2*>(to) = {low, high};
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int LEFT_OPEN>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LEFT_OPEN) : "memory");
}

// 16 lines by 32 bytes of depth, as `[half of the depth][half of the lines]`.
struct Fragment {
    u32 at[2][2];
};

// Lanes 8i to 8i + 7 give the rows of `at[i / 2][i % 2]`.
template <bool TRANSPOSED>
DEVICE Fragment load_fragment(u32 row) {
    Fragment f;
#define LOAD(modifier)                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(f.at[0][0]), "=r"(f.at[0][1]), "=r"(f.at[1][0]), "=r"(f.at[1][1])    \
                 : "r"(row)                                                                  \
                 : "memory")
    if (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
    return f;
}

template <bool TRANSPOSED>
DEVICE Fragment load_fragment(const void* row) {
    return load_fragment<TRANSPOSED>(shared_address(row));
}

// Adds `a` times one half of the lines of `b`. A lane holds rows lane / 4 and 8 more, and columns 2 * (lane % 4) and
// one more.
template <Type A, Type B = A>
DEVICE void multiply(float (&sums)[4], const Fragment& a, const Fragment& b, int half) {
#define MMA(shape, types)                                                                                            \
    asm volatile(                                                                                                    \
        "mma.sync.aligned." shape ".row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                 \
        : "r"(a.at[0][0]), "r"(a.at[0][1]), "r"(a.at[1][0]), "r"(a.at[1][1]), "r"(b.at[0][half]), "r"(b.at[1][half]))
    if constexpr (A == BF16) MMA("m16n8k16", "bf16.bf16");
    else if constexpr (A == F16) MMA("m16n8k16", "f16.f16");
    else if constexpr (A == E4M3 && B == E4M3) MMA("m16n8k32", "e4m3.e4m3");
    else if constexpr (A == E4M3) MMA("m16n8k32", "e4m3.e5m2");
    else if constexpr (B == E4M3) MMA("m16n8k32", "e5m2.e4m3");
    else MMA("m16n8k32", "e5m2.e5m2");
#undef MMA
}
