// Wrappers for the instructions of sm_90a that the warp-specialized kernels use: mbarriers, TMA and wgmma.
//
// A block has one producer warpgroup, which loads, and two consumer warpgroups, which multiply. A tile in shared memory
// has rows of 128 bytes and the 128-byte swizzle: a chunk's index in its row is XORed with the row's index modulo 8.
#pragma once
#include "tensor_core.cuh"

constexpr int PRODUCER_WARPS = 4;
constexpr int CONSUMER_WARPS = 8;
constexpr int HOPPER_THREADS = 32 * (PRODUCER_WARPS + CONSUMER_WARPS);
constexpr int ROW_BYTES = 128;

// A CUtensorMap.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

// The start of dynamic shared memory, rounded up to the 1024 bytes after which the swizzle repeats.
DEVICE u32 swizzle_aligned_memory() {
    extern __shared__ uint4 memory[];
    return (shared_address(memory) + 1023) & ~1023u;
}

// The shuffle tells the compiler that all lanes have the same value.
DEVICE int uniform_warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one lane of the warp. Unlike a test of the lane, it lets the assembler give TMA uniform registers directly.
DEVICE bool elect_one() {
    u32 is_elected;
    asm volatile("{.reg .pred elected; .reg .u32 lane; elect.sync lane|elected, -1; selp.u32 %0, 1, 0, elected;}"
                 : "=r"(is_elected));
    return is_elected;
}

// The producer lowers its registers per thread, so that the consumers can raise theirs.
template <int REGISTERS>
DEVICE void warpgroup_reg_dealloc() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void warpgroup_reg_alloc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Orders this thread's plain accesses to shared memory with those of the async proxy, which TMA and wgmma use.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Mbarrier {
    // In shared memory.
    u32 address;

    DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    // One arrival for the whole warp.
    DEVICE void sync_warp_and_arrive() const {
        __syncwarp();
        arrive_after_wgmma();
    }

    // The same for a warp that has not used shared memory since its `wgmma_wait`, which already synchronized its lanes.
    DEVICE void arrive_after_wgmma() const {
        if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    // One arrival for this thread. The phase then also waits for TMA to deliver this many bytes.
    DEVICE void arrive_and_expect_tx(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    // Waits for the phase of this parity to complete. So that a deadlock does not hang the GPU, it traps once the
    // global timer's upper half has ticked four times, which takes 13 to 17 seconds.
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

// A producer's or a consumer's position in a ring of stages. Each stage has a "full" barrier, on which the consumers
// wait, and an "empty" barrier, on which the producer waits.
struct Pipeline {
    // The shared address of the barriers, which take 16 bytes per stage.
    u32 barriers;
    u32 stages;
    u32 stage = 0;
    // Flips with each pass through the ring.
    u32 parity = 0;

    DEVICE Mbarrier full_barrier() const { return {barriers + 16 * stage}; }
    DEVICE Mbarrier empty_barrier() const { return {barriers + 16 * stage + 8}; }

    DEVICE void wait_until_full() const { full_barrier().wait(parity); }
    // In the first pass through the ring this returns at once.
    DEVICE void wait_until_empty() const { empty_barrier().wait(parity ^ 1); }

    DEVICE void advance() {
        if (++stage == stages) {
            stage = 0;
            parity ^= 1;
        }
    }

    DEVICE void init_barriers(u32 producer_arrivals, u32 consumer_arrivals = CONSUMER_WARPS) const {
        ROLLED for (Pipeline cursor = *this; !cursor.parity; cursor.advance()) {
            cursor.full_barrier().init(producer_arrivals);
            cursor.empty_barrier().init(consumer_arrivals);
        }
    }
};

// Starts loading one box of `map`. Elements outside the tensor arrive as zeros, and count toward the barrier's bytes.
DEVICE void tma_load(u32 destination, const TensorMap& map, Mbarrier barrier, int column, int row, int plane = 0) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5}], [%2];" ::
            "r"(destination),
        "l"(&map), "r"(barrier.address), "r"(column), "r"(row), "r"(plane)
        : "memory");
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

// The address that this lane gives to ldmatrix or stmatrix, to move the `index`th 16 x 16 block of 16-bit values in the
// 16 rows of a tile that start at `first_row_address`.
DEVICE u32 fragment_row_address(u32 first_row_address, int index) {
    const u32 lane = reread_lane();
    return first_row_address + lane % 16 * ROW_BYTES + 16 * ((2 * index + lane / 16) ^ lane % 8);
}

// Rounds a warp's 16 x 16 values, which are in the layout of accumulators, to `dtype`, and stores them. Lane `l` gives
// the address of half `l / 16` of row `l % 16`.
DEVICE void stmatrix_16x16(u32 address, const float* values, int dtype) {
    auto pair = [&](int i) { return narrow(values[2 * i], values[2 * i + 1], dtype); };
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(pair(0)),
                 "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
                 : "memory");
}

// The same for 16 x 64 values, which become 16 rows of a tile.
DEVICE void stmatrix_16x64(u32 first_row_address, const float* values, int dtype) {
    UNROLLED_FOR(i, 4) stmatrix_16x16(fragment_row_address(first_row_address, i), values + 8 * i, dtype);
}

// An operand of wgmma in shared memory. If its contiguous axis is longer than 128 bytes, it is cut into panels of that
// width.
template <Major MAJOR>
struct SharedOperand {
    u32 address;
    // From one panel to the next.
    u32 panel_bytes;
    // Moves the operand on by this many chunks. What depends on `address` alone can then be computed before a loop.
    u32 offset_chunks = 0;

    // The matrix descriptor of the `k_step`th 32 bytes along k.
    DEVICE u64 descriptor(int k_step) const {
        constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
        // From one group of eight rows to the next. A descriptor counts in units of 16 bytes.
        constexpr u64 STRIDE_OFFSET = 8 * ROW_BYTES / 16;
        const u32 offset = MAJOR == MN_MAJOR ? 16 * k_step * ROW_BYTES : k_step / 4 * panel_bytes + k_step % 4 * 32;
        const u32 start = address / 16 % 0x4000;
        const u32 leading_offset = MAJOR == MN_MAJOR ? panel_bytes / 16 : 1;
        const u32 low_word = start + (leading_offset << 16) + offset / 16 + offset_chunks;
        return SWIZZLE_128_BYTES | STRIDE_OFFSET << 32 | low_word;
    }
};

// Keeps the compiler from moving a use of these registers across a wgmma's fence or wait. It emits no instruction.
template <int N>
DEVICE void fence_registers(float (&values)[N]) {
    UNROLLED_FOR(i, N) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
DEVICE void fence_registers(u32 (&values)[N]) {
    UNROLLED_FOR(i, N) asm volatile("" : "+r"(values[i])::"memory");
}

// Must come between any other use of these registers and the wgmma that takes them.
template <class... Registers>
DEVICE void wgmma_fence(Registers&... registers) {
    (fence_registers(registers), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most MAX_PENDING committed groups are unfinished. `registers` are those of the groups that it waits
// for.
template <int MAX_PENDING, class... Registers>
DEVICE void wgmma_wait(Registers&... registers) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(MAX_PENDING) : "memory");
    (fence_registers(registers), ...);
}

// The text of a wgmma for n = 64, 128 or 256. These macros use `d`, `should_accumulate` and `A` of the function around
// them.
#define ACCUMULATORS_8(i)                                                                                       \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
        "+f"(d[i + 7])
#define ACCUMULATORS_32(i) ACCUMULATORS_8(i), ACCUMULATORS_8(i + 8), ACCUMULATORS_8(i + 16), ACCUMULATORS_8(i + 24)
#define OPERANDS_0_TO_31                                     \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
    "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define OPERANDS_32_TO_63                                              \
    "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
    "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OPERANDS_64_TO_127                                                         \
    "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"             \
    "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"             \
    "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
    "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA_N64(k_and_types, operands, ...)                                                                  \
    asm volatile("{.reg .pred adds; setp.ne.u32 adds, %32, 0; wgmma.mma_async.sync.aligned.m64n64" k_and_types \
                 " {" OPERANDS_0_TO_31 "}, " operands ";}"                                                     \
                 : ACCUMULATORS_32(0)                                                                          \
                 : "r"(u32(should_accumulate)), __VA_ARGS__)
#define WGMMA_N128(k_and_types, operands, ...)                                                                  \
    asm volatile("{.reg .pred adds; setp.ne.u32 adds, %64, 0; wgmma.mma_async.sync.aligned.m64n128" k_and_types \
                 " {" OPERANDS_0_TO_31 "," OPERANDS_32_TO_63 "}, " operands ";}"                                \
                 : ACCUMULATORS_32(0), ACCUMULATORS_32(32)                                                      \
                 : "r"(u32(should_accumulate)), __VA_ARGS__)
#define WGMMA_N256(k_and_types, operands, ...)                                                                   \
    asm volatile("{.reg .pred adds; setp.ne.u32 adds, %128, 0; wgmma.mma_async.sync.aligned.m64n256" k_and_types \
                 " {" OPERANDS_0_TO_31 "," OPERANDS_32_TO_63 "," OPERANDS_64_TO_127 "}, " operands ";}"          \
                 : ACCUMULATORS_32(0), ACCUMULATORS_32(32), ACCUMULATORS_32(64), ACCUMULATORS_32(96)             \
                 : "r"(u32(should_accumulate)), __VA_ARGS__)
#define BF16_OR_F16(WGMMA, ...)                                       \
    if constexpr (A == BF16) WGMMA("k16.f32.bf16.bf16", __VA_ARGS__); \
    else WGMMA("k16.f32.f16.f16", __VA_ARGS__)

// Issues one wgmma with both operands in shared memory: 64 x (2 * COUNT) outputs, over the `k_step`th 32 bytes along k.
// FP8 operands must be K-major.
//
// Each warp of the warpgroup holds 16 rows. A lane's `d[i]` is in row lane / 4 + 8 * (i / 2 % 2) of those, and in
// column 8 * (i / 4) + 2 * (lane % 4) + i % 2. This is "the layout of accumulators".
template <Type A, Type B, int COUNT, Major A_MAJOR, Major B_MAJOR>
DEVICE void wgmma_ss(float (&d)[COUNT], SharedOperand<A_MAJOR> a, SharedOperand<B_MAJOR> b, int k_step,
                     bool should_accumulate) {
    const u64 a_descriptor = a.descriptor(k_step);
    const u64 b_descriptor = b.descriptor(k_step);
#define DESCRIPTORS "l"(a_descriptor), "l"(b_descriptor)
#define TRANSPOSES "n"(int(A_MAJOR)), "n"(int(B_MAJOR))
#define WGMMA_FP8(types)                                                                             \
    if constexpr (COUNT == 128) WGMMA_N256("k32.f32." types, "%129, %130, adds, 1, 1", DESCRIPTORS); \
    else WGMMA_N128("k32.f32." types, "%65, %66, adds, 1, 1", DESCRIPTORS)
    if constexpr (A == E4M3 && B == E4M3) {
        WGMMA_FP8("e4m3.e4m3");
    } else if constexpr (A == E4M3) {
        WGMMA_FP8("e4m3.e5m2");
    } else if constexpr (B == E4M3) {
        WGMMA_FP8("e5m2.e4m3");
    } else if constexpr (A == E5M2) {
        WGMMA_FP8("e5m2.e5m2");
    } else if constexpr (COUNT == 128) {
        BF16_OR_F16(WGMMA_N256, "%129, %130, adds, 1, 1, %131, %132", DESCRIPTORS, TRANSPOSES);
    } else if constexpr (COUNT == 64) {
        BF16_OR_F16(WGMMA_N128, "%65, %66, adds, 1, 1, %67, %68", DESCRIPTORS, TRANSPOSES);
    } else {
        BF16_OR_F16(WGMMA_N64, "%33, %34, adds, 1, 1, %35, %36", DESCRIPTORS, TRANSPOSES);
    }
#undef WGMMA_FP8
#undef TRANSPOSES
#undef DESCRIPTORS
}

// Issues `d += a · b` over all of k, with `a` in registers: earlier accumulators, rounded to pairs of 16-bit values.
template <Type A, int COUNT, int PAIRS>
DEVICE void wgmma_rs(float (&d)[COUNT], const u32 (&a)[PAIRS], SharedOperand<MN_MAJOR> b) {
    constexpr bool should_accumulate = true;
    UNROLLED_FOR(k_step, PAIRS / 4) {
        const u64 b_descriptor = b.descriptor(k_step);
#define A_REGISTERS "r"(a[4 * k_step]), "r"(a[4 * k_step + 1]), "r"(a[4 * k_step + 2]), "r"(a[4 * k_step + 3])
        if constexpr (COUNT == 64) {
            BF16_OR_F16(WGMMA_N128, "{%65,%66,%67,%68}, %69, adds, 1, 1, 1", A_REGISTERS, "l"(b_descriptor));
        } else {
            BF16_OR_F16(WGMMA_N64, "{%33,%34,%35,%36}, %37, adds, 1, 1, 1", A_REGISTERS, "l"(b_descriptor));
        }
#undef A_REGISTERS
    }
}

// Issues `d = a · b` over all of k in E4M3, with `a` in registers.
template <int COUNT, int WORDS>
DEVICE void wgmma_rs_e4m3(float (&d)[COUNT], const u32 (&a)[WORDS], SharedOperand<K_MAJOR> b) {
    UNROLLED_FOR(k_step, WORDS / 4) {
        const bool should_accumulate = k_step > 0;
        const u64 b_descriptor = b.descriptor(k_step);
#define OPERANDS \
    "r"(a[4 * k_step]), "r"(a[4 * k_step + 1]), "r"(a[4 * k_step + 2]), "r"(a[4 * k_step + 3]), "l"(b_descriptor)
        if constexpr (COUNT == 64) WGMMA_N128("k32.f32.e4m3.e4m3", "{%65,%66,%67,%68}, %69, adds, 1, 1", OPERANDS);
        else WGMMA_N64("k32.f32.e4m3.e4m3", "{%33,%34,%35,%36}, %37, adds, 1, 1", OPERANDS);
#undef OPERANDS
    }
}

// Rounds accumulators to `dtype`, as the A operand of `wgmma_rs`.
template <int PAIRS>
DEVICE void round_to_pairs(u32 (&pairs)[PAIRS], const float* values, int dtype) {
    UNROLLED_FOR(i, PAIRS) pairs[i] = narrow(values[2 * i], values[2 * i + 1], dtype);
}
