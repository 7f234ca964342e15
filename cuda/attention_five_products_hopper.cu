// Attention's backward pass on sm_90a with five products: the blocks of dK and dV also compute their keys' part of dQ.
//
// They add those parts to sums in f32, one block after the other, as in FlashAttention-3's deterministic mode. Each
// tile of queries has a counter of the parts that it has received, and a block waits until that says it is next. The
// last keys go first, because under a causal mask their block reaches a tile of queries first. A second kernel then
// scales and stores the sums.
//
// A block takes its keys by a ticket, in the same order. So it only ever waits for blocks that have started.
#include "attention_backward_hopper.cuh"

// As in src/kernels/attention/cuda/hopper.rs.
constexpr int STAGES = 2;

// Each warpgroup computes 64 x 64 of a tile's dQ: half the columns if HEAD_DIM is 128, or else half the queries. The
// sums hold those in the order of its registers, as a float4 for each of its threads in turn.
constexpr int WARPGROUP_THREADS = 128;
constexpr int VALUES_PER_THREAD = 32;
constexpr int HALF_TILE_BYTES = WARPGROUP_THREADS * VALUES_PER_THREAD * 4;
constexpr int GRAD_QUERY_TILE_BYTES = 2 * HALF_TILE_BYTES;

struct FiveProductAttention {
    HopperAttention hopper;
    // These two have an entry for each query head and each of its tiles. The first part overwrites a tile's sums.
    Array grad_query_sums;
    // It starts at zero, and so does the ticket.
    Array parts_added;
    Array next_ticket;
    i64 tiles_per_head;
};

// Waits until other blocks have raised `counter` to `count`. It traps as late as `Mbarrier::wait` does.
DEVICE void wait_for_count(const u32* counter, u32 count) {
    auto has_arrived = [&] {
        u32 value;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
        return value >= count;
    };
    auto timer_ticks = [] {
        u32 ticks;
        asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(ticks));
        return ticks;
    };
    if (has_arrived()) return;
    const u32 start = timer_ticks();
    do {
        if (timer_ticks() - start >= 4) __trap();
    } while (!has_arrived());
}

template <Type TYPE, int HEAD_DIM>
struct FiveProductKernel {
    static constexpr int ROWS = STREAMED_QUERIES<HEAD_DIM>;
    // A row for each key, and a column for each query.
    using DsTile = HeadTile<RESIDENT_ROWS, ROWS>;
    // Two tiles of dS, and one of dQ.
    static constexpr int EXTRA_BYTES = 2 * DsTile::BYTES + GRAD_QUERY_TILE_BYTES;
    using Pass = KeysPass<TYPE, HEAD_DIM, /*IS_CAPPED=*/false, STAGES, EXTRA_BYTES>;

    const FiveProductAttention& five;
    Pass pass;
    const u32 dq_tile = pass.own_memory + 2 * DsTile::BYTES;
    // The consumers fill its one stage, and a producer warp empties it.
    Pipeline dq_pipeline{pass.pipeline.barriers + 16 * STAGES, 1};

    // The three products that follow S and dP.
    DEVICE void multiply(typename Pass::ScoreOperands& operands, int warp) {
        // dQ sums over the keys of both warpgroups, so they exchange dS. Its tiles alternate: once a warpgroup is past
        // one tile's barrier, the other has finished with the tile before.
        const DsTile ds_tile = DsTile{pass.own_memory}.next(dq_pipeline.parity);
        ds_tile.store_rows(warp, operands.ds);
        fence_proxy_async();
        pass.issue_dk_and_dv(operands);
        sync_consumer_warps();

        // dQ = dS · K
        const int warpgroup = warp / 4;
        const auto ds = ds_tile.mn_major(HEAD_DIM == 128 ? 0 : warpgroup);
        const auto keys = pass.resident_qk.mn_major(HEAD_DIM == 128 ? warpgroup : 0);
        float dq[VALUES_PER_THREAD];
        // Redundant: the fence of dK and dV has come since the last use of these registers.
        wgmma_fence(dq);
        UNROLLED_FOR(k_step, RESIDENT_ROWS / 16) wgmma_ss<TYPE, TYPE>(dq, ds, keys, k_step, k_step > 0);
        wgmma_commit();
        pass.template wait_for_dk_and_dv_and_release_stage<1>(operands);

        dq_pipeline.wait_until_empty();
        wgmma_wait<0>(dq);
        const u32 address = dq_tile + warpgroup * HALF_TILE_BYTES + threadIdx.x % WARPGROUP_THREADS * 16;
        UNROLLED_FOR(i, VALUES_PER_THREAD / 4)
            asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(address + i * WARPGROUP_THREADS * 16),
                         "f"(dq[4 * i]), "f"(dq[4 * i + 1]), "f"(dq[4 * i + 2]), "f"(dq[4 * i + 3])
                         : "memory");
        fence_proxy_async();
        dq_pipeline.full_barrier().sync_warp_and_arrive();
        dq_pipeline.advance();
    }

    // How many blocks add to the tile of queries at `start` before this one: those of later keys that it sees.
    DEVICE u32 earlier_parts(int start) const {
        const auto& block = pass.block;
        const u32 last_visible_key = min(block.keys.length - 1, start + ROWS - 1 - block.min_offset);
        return last_visible_key / RESIDENT_ROWS - u32(block.resident_start) / RESIDENT_ROWS;
    }

    // Adds each tile of dQ to the sums when its turn has come. Only the first lane of a warp may call it.
    DEVICE void add_grad_query() {
        const u32 first_tile = pass.block.first_query_tile(ROWS);
        pass.for_each_query_head([&](int head) {
            pass.for_each_tile([&](int start) {
                const i64 tile = head * five.tiles_per_head + first_tile + u32(start) / ROWS;
                u32* counter = five.parts_added.as<u32>() + tile;
                u8* sums = five.grad_query_sums.as<u8>() + tile * GRAD_QUERY_TILE_BYTES;
                const u32 turn = earlier_parts(start);
                wait_for_count(counter, turn);
                // Unchecked: the counter is in the generic proxy, and the sums in TMA's. In global memory the
                // interpreter does not tell the two apart.
                asm volatile("fence.proxy.async.global;" ::: "memory");

                dq_pipeline.wait_until_full();
#define COPY_TILE(instruction) \
    asm volatile(instruction " [%0], [%1], %2;" ::"l"(sums), "r"(dq_tile), "n"(GRAD_QUERY_TILE_BYTES) : "memory")
                if (turn == 0) COPY_TILE("cp.async.bulk.global.shared::cta.bulk_group");
                else COPY_TILE("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32");
#undef COPY_TILE
                asm volatile("cp.async.bulk.commit_group;" ::: "memory");
                asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
                dq_pipeline.empty_barrier().arrive_after_wgmma();
                dq_pipeline.advance();

                // The next block may start once the sums have been written, and not just read from shared memory.
                asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
                // Unchecked: as above.
                asm volatile("fence.proxy.async.global;" ::: "memory");
                asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
            });
        });
    }

    DEVICE void produce(int warp) {
        const auto& block = pass.block;
        if (warp >= Pass::FIRST_STATS_WARP) {
            pass.copy_stats(warp);
        } else if (warp == 0) {
            block.load_within_document(pass.resident_qk,
                                       {block.key(block.resident_head), block.value(block.resident_head)},
                                       block.resident_start, pass.resident_loaded);
            pass.load_queries();
        } else if (threadIdx.x % 32 == 0) {
            add_grad_query();
        }
    }

    DEVICE void run() {
        if (pass.block.is_empty()) return;
        auto init_barriers = [&] {
            pass.init_barriers();
            dq_pipeline.full_barrier().init(CONSUMER_WARPS);
            dq_pipeline.empty_barrier().init(1);
        };
        auto consume = [&](int warp) { pass.consume(warp, [&](auto& operands) { multiply(operands, warp); }); };
        specialize_warps(init_barriers, [&](int warp) { produce(warp); }, consume);
    }
};

// How many blocks have taken a ticket before this one. All its threads must call it.
DEVICE u32 take_ticket(Array next_ticket) {
    __shared__ u32 ticket;
    if (threadIdx.x == 0) ticket = atomicAdd(next_ticket.as<u32>(), 1);
    __syncthreads();
    // The shuffle tells the compiler that all lanes have the same value.
    return __shfl_sync(ALL_LANES, ticket, 0);
}

// Stores dQ from its sums, with a warp for each 16 queries of a block.
template <Type TYPE, int HEAD_DIM>
DEVICE void store_grad_query(const FiveProductAttention& five) {
    constexpr int ROWS = STREAMED_QUERIES<HEAD_DIM>;
    using Block = AttentionBlock</*ARE_KEYS_RESIDENT=*/false, ROWS>;
    const Attention& params = five.hopper.attention;
    const Block block{five.hopper, blockIdx.x, FIRST_TOKENS_FIRST};
    store_inverse_scale(five.hopper.emit);
    if (block.is_empty()) return;
    const int warp = uniform_warp_index();
    const ResultStore<TYPE, HEAD_DIM, Block> result{block, {swizzle_aligned_memory()}, warp};

    const int position = block.resident_start + 16 * warp;
    const i64 tile = block.resident_head * five.tiles_per_head + block.first_query_tile(ROWS) + position / ROWS;
    float dq[HEAD_DIM / 2]{};
    // Nothing has written the sums of a tile that sees no key.
    if (position < block.resident_length && five.parts_added.as<u32>()[tile] > 0) {
        const int first_half = position % ROWS / 64;
        const u8* start = five.grad_query_sums.as<u8>() + tile * GRAD_QUERY_TILE_BYTES + first_half * HALF_TILE_BYTES;
        UNROLLED_FOR(i, HEAD_DIM / 8) {
            const float4 sums =
                reinterpret_cast<const float4*>(start)[i * WARPGROUP_THREADS + threadIdx.x % WARPGROUP_THREADS];
            const float values[] = {sums.x, sums.y, sums.z, sums.w};
            UNROLLED_FOR(e, 4) dq[4 * i + e] = values[e];
        }
    }
    result.store(params.grad_query, dq, {params.softmax_scale, params.softmax_scale});
}

#define FIVE_PRODUCT_KERNELS(name, dtype, head_dim)                                                   \
    HIGH_REGISTER_KERNEL(HOPPER_THREADS, five_products_##name, FiveProductAttention) {                \
        const u32 ticket = take_ticket(params.next_ticket);                                           \
        FiveProductKernel<dtype, head_dim>{params, {params.hopper, ticket, LAST_TOKENS_FIRST}}.run(); \
    }                                                                                                 \
    KERNEL(32 * CONSUMER_WARPS, grad_query_##name, FiveProductAttention) { store_grad_query<dtype, head_dim>(params); }
FOR_EACH_TYPE_AND_HEAD_DIM(FIVE_PRODUCT_KERNELS)
