// The parts of sm_90a: mbarriers, TMA and wgmma.
//
// A block has one warpgroup that loads and two that multiply. A tile in shared memory is rows of 128 bytes, whose
// 16-byte chunks are swizzled by the row's number.
#pragma once
#include "tensor_core.cuh"

constexpr int WARPGROUP = 128, CONSUMER_WARPS = 8, HOPPER_THREADS = 3 * WARPGROUP, ROW_BYTES = 128;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// The start of dynamic shared memory, moved up to where a swizzle's pattern starts.
DEVICE u32 swizzle_aligned_memory() {
    extern __shared__ uint4 memory[];
    return (shared_address(memory) + 1023) & ~1023u;
}

// Reading it anew keeps the compiler from holding what depends on it in registers across a main loop.
DEVICE u32 fresh_lane() {
    u32 lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

// The compiler then knows that all lanes agree.
DEVICE int warp_in_block() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

template <int REGISTERS>
DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Between this thread's plain accesses to shared memory and TMA's.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
    u32 address;

    DEVICE void expect(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    DEVICE void arrive_for_warp() const {
        __syncwarp();
        arrive_after_products();
    }

    // For a warp that has not used shared memory since it waited for its wgmma, where all its lanes met.
    DEVICE void arrive_after_products() const {
        if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    DEVICE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    // It traps once the timer's upper half has ticked four times, which takes 13 to 17 seconds.
    DEVICE void wait(u32 parity) const {
        asm volatile(
            "{\n"
            ".reg .pred done;\n"
            ".reg .u32 start, waited;\n"
            "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
            "@done bra DONE;\n"
            "mov.u32 start, %%globaltimer_hi;\n"
            "AGAIN:\n"
            "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
            "@done bra DONE;\n"
            "mov.u32 waited, %%globaltimer_hi;\n"
            "sub.u32 waited, waited, start;\n"
            "setp.lt.u32 done, waited, 4;\n"
            "@done bra AGAIN;\n"
            "trap;\n"
            "DONE:\n"
            "}" ::"r"(address),
            "r"(parity)
            : "memory");
    }
};

// One side's place in a ring of stages, each with a barrier for being full and one for being free.
struct Ring {
    u32 barriers, stages, stage = 0, parity = 0;

    DEVICE Barrier full() const { return {barriers + 16 * stage}; }
    DEVICE Barrier free() const { return {barriers + 16 * stage + 8}; }
    DEVICE void wait_until_full() const { full().wait(parity); }
    // The first round passes at once.
    DEVICE void wait_until_free() const { free().wait(parity ^ 1); }

    DEVICE void advance() {
        if (++stage == stages) stage = 0, parity ^= 1;
    }

    DEVICE void set_up(u32 fillers) const {
        ROLLED for (Ring each = *this; !each.parity; each.advance())
            each.full().expect(fillers), each.free().expect(CONSUMER_WARPS);
    }
};

// Elements outside the tensor arrive as zeros, and count toward the barrier's bytes.
DEVICE void load_box(u32 to, const TensorMap& map, Barrier barrier, int column, int row, int plane = 0) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5}], [%2];" ::
            "r"(to),
        "l"(&map), "r"(barrier.address), "r"(column), "r"(row), "r"(plane)
        : "memory");
}

// Elements outside the tensor are dropped.
DEVICE void store_box(const TensorMap& map, u32 from, int column, int row) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2,%3,%4}], [%1];" ::"l"(&map), "r"(from),
                 "r"(column), "r"(row), "r"(0)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until their shared memory may be written again.
template <int LEFT_OPEN>
DEVICE void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(LEFT_OPEN) : "memory");
}

DEVICE float2 load_shared_pair(u32 address) {
    float2 pair;
    asm volatile("ld.shared.v2.f32 {%0,%1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address) : "memory");
    return pair;
}

DEVICE float load_shared(u32 address) {
    float value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
    return value;
}

DEVICE void store_shared(u32 address, float value) {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

// This lane's part in moving the `i`th 16 columns of 16 rows of a tile.
DEVICE u32 fragment_row(u32 rows, int i) {
    const u32 lane = fresh_lane();
    return rows + lane % 16 * ROW_BYTES + 16 * ((2 * i + lane / 16) ^ lane % 8);
}

// Narrows a warp's 16 x 64 values, which are in a product's layout, into 16 rows of a tile.
DEVICE void store_narrowed(u32 rows, const float* values, int type) {
    auto pair = [&](int i) { return narrow(values[2 * i], values[2 * i + 1], type); };
    EACH(i, 4)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(fragment_row(rows, i)),
                     "r"(pair(4 * i)), "r"(pair(4 * i + 1)), "r"(pair(4 * i + 2)), "r"(pair(4 * i + 3))
                     : "memory");
}

// An operand of wgmma in shared memory. Its "lines" are the result's rows or columns.
template <bool BY_DEPTH>
struct Operand {
    u32 address;
    // If each row is one depth, from one 64 lines to the next. Otherwise from 128 bytes of depth to the next.
    u32 panel_bytes;

    // Of the `step`th 32 bytes of depth.
    DEVICE u64 descriptor(int step) const {
        const u32 offset = BY_DEPTH ? 16 * step * ROW_BYTES : step / 4 * panel_bytes + step % 4 * 32;
        const u32 low = address / 16 % 0x4000 + ((BY_DEPTH ? panel_bytes / 16 : 1) << 16) + offset / 16;
        return 1ull << 62 | u64(8 * ROW_BYTES / 16) << 32 | low;
    }
};

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <int N>
DEVICE void pin(float (&values)[N]) {
    EACH(i, N) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
DEVICE void pin(u32 (&values)[N]) {
    EACH(i, N) asm volatile("" : "+r"(values[i])::"memory");
}

template <class... Registers>
DEVICE void begin_products(Registers&... registers) {
    (pin(registers), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int LEFT_OPEN, class... Registers>
DEVICE void wait_for_products(Registers&... registers) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT_OPEN) : "memory");
    (pin(registers), ...);
}

#define SUMS_8(i)                                                                                               \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
        "+f"(d[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define FIRST_32                                                                                                      \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%" \
    "30,%31"
#define NEXT_32                                                                                                        \
    "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59," \
    "%60,%61,%62,%63"
#define WGMMA_64(kind, operands, ...)                                                                                 \
    asm volatile("{.reg .pred adds; setp.ne.u32 adds, %32, 0; wgmma.mma_async.sync.aligned.m64n64" kind " {" FIRST_32 \
                 "}, " operands ";}"                                                                                  \
                 : SUMS_32(0)                                                                                         \
                 : "r"(u32(adds)), __VA_ARGS__)
#define WGMMA_128(kind, operands, ...)                                                                                 \
    asm volatile("{.reg .pred adds; setp.ne.u32 adds, %64, 0; wgmma.mma_async.sync.aligned.m64n128" kind " {" FIRST_32 \
                 "," NEXT_32 "}, " operands ";}"                                                                       \
                 : SUMS_32(0), SUMS_32(32)                                                                             \
                 : "r"(u32(adds)), __VA_ARGS__)
#define EITHER_HALF(WGMMA, ...)                                       \
    if constexpr (A == BF16) WGMMA("k16.f32.bf16.bf16", __VA_ARGS__); \
    else WGMMA("k16.f32.f16.f16", __VA_ARGS__)

// Starts one step of a warpgroup's 64 rows by 2N columns. `d[i]` is in row 8 * (i / 2 % 2) + lane / 4 of the warp's 16,
// and in column 8 * (i / 4) + 2 * (lane % 4) + i % 2. FP8 cannot be read by depth.
template <Type A, Type B, int N, bool A_BY_DEPTH, bool B_BY_DEPTH>
DEVICE void start_product(float (&d)[N], Operand<A_BY_DEPTH> left, Operand<B_BY_DEPTH> right, int step, bool adds) {
    const u64 a = left.descriptor(step), b = right.descriptor(step);
#define FP8(types) WGMMA_128("k32.f32." types, "%65, %66, adds, 1, 1", "l"(a), "l"(b))
    if constexpr (A == E4M3 && B == E4M3) FP8("e4m3.e4m3");
    else if constexpr (A == E4M3) FP8("e4m3.e5m2");
    else if constexpr (B == E4M3) FP8("e5m2.e4m3");
    else if constexpr (A == E5M2) FP8("e5m2.e5m2");
    else if constexpr (N == 64) {
        EITHER_HALF(WGMMA_128, "%65, %66, adds, 1, 1, %67, %68", "l"(a), "l"(b), "n"(+A_BY_DEPTH), "n"(+B_BY_DEPTH));
    } else {
        EITHER_HALF(WGMMA_64, "%33, %34, adds, 1, 1, %35, %36", "l"(a), "l"(b), "n"(+A_BY_DEPTH), "n"(+B_BY_DEPTH));
    }
#undef FP8
}

// Starts adding all steps of a left operand that is an earlier product, narrowed to pairs.
template <Type A, int N, int PAIRS>
DEVICE void start_products(float (&d)[N], const u32 (&left)[PAIRS], Operand<true> right) {
    constexpr bool adds = true;
    EACH(step, PAIRS / 4) {
        const u64 b = right.descriptor(step);
#define LEFT "r"(left[4 * step]), "r"(left[4 * step + 1]), "r"(left[4 * step + 2]), "r"(left[4 * step + 3])
        if constexpr (N == 64) {
            EITHER_HALF(WGMMA_128, "{%65,%66,%67,%68}, %69, adds, 1, 1, 1", LEFT, "l"(b));
        } else {
            EITHER_HALF(WGMMA_64, "{%33,%34,%35,%36}, %37, adds, 1, 1, 1", LEFT, "l"(b));
        }
#undef LEFT
    }
}

template <int PAIRS>
DEVICE void narrow_all(u32 (&pairs)[PAIRS], const float* values, int type) {
    EACH(i, PAIRS) pairs[i] = narrow(values[2 * i], values[2 * i + 1], type);
}
