// Attention's backward pass on sm_90a with seven products. One kernel computes dQ with resident queries, and a second
// dK and dV with resident keys. Each computes S and dP for itself, so no sum depends on the blocks' order.
#include "attention_backward_hopper.cuh"

// As in src/kernels/attention/cuda/hopper.rs.
constexpr int STREAMED_KEYS = 128;
constexpr int STAGES_OF_KEYS = 2;
constexpr int STAGES_OF_QUERIES = 4;

// The statistics of a thread's two resident queries.
struct ResidentStats {
    QueryStats rows[2];
    bool is_any_huge;

    DEVICE bool has_huge_max() const { return is_any_huge; }

    DEVICE ScoreStats of_scores(Statistic statistic, int) const {
        ScoreStats values;
        UNROLLED_FOR(i, 8) values.at[i] = rows[i / 2 % 2].at[statistic];
        return values;
    }
};

// Computes dQ. It also computes D, and leaves that for the kernel of dK and dV.
template <Type TYPE, int HEAD_DIM, bool IS_CAPPED>
struct QueriesKernel {
    using Pass = BackwardPass<TYPE, HEAD_DIM, IS_CAPPED, /*ARE_KEYS_RESIDENT=*/false, STREAMED_KEYS, STAGES_OF_KEYS>;

    Pass pass;
    const Attention& params = pass.params;

    DEVICE void produce() {
        const auto& block = pass.block;
        const int head = block.resident_head;
        const int kv_head = head / block.query_heads_per_kv_head;
        block.load(pass.resident_qk, {block.query(head), block.grad_output(head)}, block.resident_start,
                   pass.resident_loaded);
        pass.load_streamed_head(block.key(kv_head), block.value(kv_head));
    }

    // Reads O and the saved statistics while the resident tiles arrive, and then waits for those.
    DEVICE ResidentStats compute_stats(int warp) const {
        const auto& block = pass.block;
        // Four lanes share a row.
        constexpr int CHUNKS = HEAD_DIM / 8 / 4;
        const u32 lane = threadIdx.x % 32;
        auto row = [&](int h) { return 16 * warp + lane / 4 + 8 * h; };
        auto position = [&](int h) { return int(block.resident_start + row(h)); };
        // Neighbouring rows start in different halves of a panel, and so in different banks.
        auto chunk = [&](int i) { return (4 * i + lane % 4) ^ (lane & 4); };

        const i64 first_statistic = params.first_statistic(block.queries, block.sample, block.resident_head);
        uint4 output[2][CHUNKS]{};
        float2 saved[2]{};
        UNROLLED_FOR(h, 2)
            if (position(h) < block.resident_length) {
                const i64 token = block.queries.token(position(h));
                const u16* source = params.output.values.template as<u16>() + token * params.output.token_stride +
                                    block.resident_head * HEAD_DIM;
                UNROLLED_FOR(i, CHUNKS) output[h][i] = reinterpret_cast<const uint4*>(source)[chunk(i)];
                saved[h] = params.softmax_stats.template as<float2>()[first_statistic + position(h)];
            }

        pass.resident_loaded.wait(0);
        ResidentStats stats;
        UNROLLED_FOR(h, 2) {
            float dot = 0;
            UNROLLED_FOR(i, CHUNKS) {
                const ChunkValues o = widen_chunk<TYPE>(output[h][i]);
                const ChunkValues d_o =
                    widen_chunk<TYPE>(load_shared_chunk(pass.resident_dov.chunk_address(row(h), chunk(i))));
                UNROLLED_FOR(e, 8) dot = fmaf(o.at[e], d_o.at[e], dot);
            }
            dot = lanes_sum<4>(dot);
            stats.rows[h] = QueryStats::of(saved[h], dot);
        }
        // Two lanes of each four store one row each.
        const int h = lane % 4;
        if (h < 2 && position(h) < block.resident_length) {
            params.store_delta(first_statistic + position(h), block.queries.token(position(h)), block.resident_head,
                               h == 0 ? stats.rows[0].at[DELTA] : stats.rows[1].at[DELTA]);
        }
        stats.is_any_huge = __any_sync(ALL_LANES, stats.rows[0].at[HUGE_MAX] != 0 || stats.rows[1].at[HUGE_MAX] != 0);
        return stats;
    }

    DEVICE void consume(int warp) {
        const auto& block = pass.block;
        const typename Pass::Masks masks{block, warp};
        const typename Pass::Store result{block, pass.resident_qk, warp};
        const ResidentStats stats = compute_stats(warp);
        float dq[HEAD_DIM / 2]{};
        pass.for_each_tile([&](int start) {
            typename Pass::ScoreOperands operands;
            pass.compute_scores(operands, masks, stats, block.resident_head, start);
            // dQ += dS · K
            wgmma_fence(dq, operands.ds);
            wgmma_rs<TYPE>(dq, operands.ds, pass.streamed_qk().mn_major());
            wgmma_commit();
            wgmma_wait<0>(dq);
            pass.pipeline.empty_barrier().arrive_after_wgmma();
        });
        result.store(params.grad_query, dq, {params.softmax_scale, params.softmax_scale});
    }

    DEVICE void run() {
        const auto& block = pass.block;
        store_inverse_scale(block.hopper_params.emit);
        if (block.is_empty()) return;
        auto init_barriers = [&] {
            pass.resident_loaded.init(1);
            pass.pipeline.init_barriers(1);
        };
        auto produce_in_first_warp = [&](int warp) {
            if (warp == 0) produce();
        };
        specialize_warps(init_barriers, produce_in_first_warp, [&](int warp) { consume(warp); });
    }
};

template <Type TYPE, int HEAD_DIM, bool IS_CAPPED>
DEVICE void run_keys_kernel(const HopperAttention& params) {
    KeysPass<TYPE, HEAD_DIM, IS_CAPPED, STAGES_OF_QUERIES> pass(params, blockIdx.x, FIRST_TOKENS_FIRST);
    const auto& block = pass.block;
    if (block.is_empty()) return;
    auto produce = [&](int warp) {
        if (warp >= pass.FIRST_STATS_WARP) return pass.copy_stats(warp);
        if (warp != 0) return;
        block.load(pass.resident_qk, {block.key(block.resident_head), block.value(block.resident_head)},
                   block.resident_start, pass.resident_loaded);
        pass.load_queries();
    };
    auto multiply = [&](auto& operands) {
        pass.issue_dk_and_dv(operands);
        pass.template wait_for_dk_and_dv_and_release_stage<0>(operands);
    };
    specialize_warps([&] { pass.init_barriers(); }, produce, [&](int warp) { pass.consume(warp, multiply); });
}

// Each kernel is named for its resident tokens. Under a causal mask the last queries and the first keys have the most
// work, so their blocks start first.
#define BACKWARD_KERNELS(name, dtype, head_dim, is_capped)                                                           \
    HIGH_REGISTER_KERNEL(HOPPER_THREADS, queries_##name, HopperAttention) {                                          \
        QueriesKernel<dtype, head_dim, is_capped>{{{params, blockIdx.x, LAST_TOKENS_FIRST}, /*own_bytes=*/0}}.run(); \
    }                                                                                                                \
    HIGH_REGISTER_KERNEL(HOPPER_THREADS, keys_##name, HopperAttention) {                                             \
        run_keys_kernel<dtype, head_dim, is_capped>(params);                                                         \
    }
FOR_EACH_VARIANT(BACKWARD_KERNELS)
