// FlashAttention on mma.sync, for every GPU. A warp computes 16 rows of one result. attention.cuh defines the terms.
//
// The backward pass computes each of dQ, dK and dV in blocks of its own. It needs no atomics, so no sum depends on the
// blocks' order. Float32 takes the same route, with plain multiply-adds in place of the tensor cores.
#include "attention.cuh"
#include "attention_fp8.cuh"
#include "fp8.cuh"
#include "reductions.cuh"
#include "tensor_core.cuh"

// What a block computes. In the backward pass it is blockIdx.y.
enum Target { GRAD_QUERY, GRAD_KEY, GRAD_VALUE, OUTPUT };

// A row-major tile in shared memory. Its rows are padded by 16 bytes, which spreads them over the banks.
template <Type TYPE, int COLUMNS>
struct PaddedTile {
    static constexpr int ELEMENT_BYTES = TYPE == F32 ? 4 : 2;
    static constexpr int STRIDE_BYTES = COLUMNS * ELEMENT_BYTES + 16;
    u8* start;

    DEVICE PaddedTile from_row(int row) const { return {start + row * STRIDE_BYTES}; }

    DEVICE u8* address(int row, int column) const {
        // This is the tile of P or dS in f32. Four of its rows are written at a time, and they get different banks only
        // if they lie two rows apart.
        if (TYPE == F32 && COLUMNS == 16) row = (row & ~7) | (row & 3) * 2 | (row >> 2 & 1);
        return start + row * STRIDE_BYTES + column * ELEMENT_BYTES;
    }

    DEVICE float load_f32(int row, int column) const { return *reinterpret_cast<float*>(address(row, column)); }

    // Starts copying one head of `rows` tokens. It writes zeros past the sequence's end, and pads `head_dim` with zeros
    // to a multiple of 16.
    DEVICE void copy(int rows, const Heads& tensor, const Sequence& sequence, int first_position, i64 head,
                     int head_dim) const {
        const u8* head_start = tensor.values.as<u8>() + tensor.column(head) * ELEMENT_BYTES;
        const int chunks_per_row = (head_dim + 15) / 16 * ELEMENT_BYTES;
        ROLLED for (int index = threadIdx.x; index < rows * chunks_per_row; index += blockDim.x) {
            const int row = index / chunks_per_row;
            const int byte = index % chunks_per_row * 16;
            const int valid_bytes =
                first_position + row < sequence.length ? count_within(head_dim * ELEMENT_BYTES - byte, 16) : 0;
            const i64 offset = sequence.token(first_position + row) * tensor.token_stride * ELEMENT_BYTES + byte;
            copy_chunk(address(row, 0) + byte, head_start + (valid_bytes ? offset : 0), valid_bytes);
        }
    }
};

// One warp's `sums += A · B`, with m = 16. `sums[j]` is the `j`th 16 x 8 tile, in the layout of `mma_sync`.
template <Major B_MAJOR, Type TYPE, int A_COLUMNS, int B_COLUMNS, int N_TILES>
DEVICE void warp_gemm(float (&sums)[N_TILES][4], PaddedTile<TYPE, A_COLUMNS> a, PaddedTile<TYPE, B_COLUMNS> b, int n,
                      int k) {
    const int lane = threadIdx.x % 32;
    ROLLED for (int k_index = 0; k_index < k; k_index += TYPE == F32 ? 1 : 16) {
        if constexpr (TYPE == F32) {
            const float a_values[2] = {a.load_f32(lane / 4, k_index), a.load_f32(lane / 4 + 8, k_index)};
            UNROLLED_FOR(j, N_TILES)
                if (j / 2 * 16 < n)
                    UNROLLED_FOR(e, 4) {
                        const int column = 8 * j + lane % 4 * 2 + e % 2;
                        const float b_value =
                            B_MAJOR == MN_MAJOR ? b.load_f32(k_index, column) : b.load_f32(column, k_index);
                        sums[j][e] = fmaf(a_values[e / 2], b_value, sums[j][e]);
                    }
        } else {
            const Fragment a_fragment = ldmatrix_x4<false>(a.address(lane % 16, k_index + lane / 16 * 8));
            UNROLLED_FOR(j, N_TILES / 2)
                if (16 * j < n) {
                    const Fragment b_fragment =
                        B_MAJOR == MN_MAJOR
                            ? ldmatrix_x4<true>(
                                  b.address(k_index + lane / 16 * 8 + lane % 8, 16 * j + lane / 8 % 2 * 8))
                            : ldmatrix_x4<false>(b.address(16 * j + lane % 16, k_index + lane / 16 * 8));
                    UNROLLED_FOR(n_half, 2) mma_sync<TYPE>(sums[2 * j + n_half], a_fragment, b_fragment, n_half);
                }
        }
    }
}

// The positions of one score's query and key.
struct ScorePosition {
    int query;
    int key;
};

// One step of the online softmax. It turns a tile of `scores` into unnormalized probabilities after dropout, and
// rescales `output` to the new maximum. A thread has two rows, each of which it shares with three other lanes.
template <int SCORE_TILES, int OUTPUT_TILES, class DropoutScale>
DEVICE void online_softmax(float (&scores)[SCORE_TILES][4], float (&output)[OUTPUT_TILES][4], float (&row_max)[2],
                           float (&row_sum)[2], bool has_fp8_probabilities, DropoutScale dropout_scale) {
    UNROLLED_FOR(h, 2) {
        const float old_max = row_max[h];
        UNROLLED_FOR(j, SCORE_TILES) row_max[h] = fmaxf(row_max[h], fmaxf(scores[j][2 * h], scores[j][2 * h + 1]));
        row_max[h] = lanes_max<4>(row_max[h]);

        float tile_sum = 0;
        UNROLLED_FOR(j, SCORE_TILES)
            UNROLLED_FOR(e, 2) {
                const float probability = expf(scores[j][2 * h + e] - row_max[h]);
                tile_sum += probability;
                scores[j][2 * h + e] = probability;
            }
        if (has_fp8_probabilities) {
            const Codec codec(E4M3);
            const float scale = probability_scale(row_max[h]);
            const float inverse_scale = 1 / scale;
            UNROLLED_FOR(j, SCORE_TILES)
                UNROLLED_FOR(e, 2)
                    scores[j][2 * h + e] = codec.decode(codec.encode(scores[j][2 * h + e], scale)) * inverse_scale;
        }
        UNROLLED_FOR(j, SCORE_TILES)
            UNROLLED_FOR(e, 2) scores[j][2 * h + e] *= dropout_scale(4 * j + 2 * h + e);

        const float correction = expf(old_max - row_max[h]);
        row_sum[h] = row_sum[h] * correction + lanes_sum<4>(tile_sum);
        UNROLLED_FOR(j, OUTPUT_TILES)
            UNROLLED_FOR(e, 2) output[j][2 * h + e] *= correction;
    }
}

// Computes one block's rows of its target. For each streamed tile it computes S, turns that into P or dS, and adds:
//
//   O += P · V        dQ += dS · K        dK += dSᵀ · Q        dV += Pᵀ · dO
template <Type TYPE, int MAX_HEAD_DIM, bool IS_FORWARD>
DEVICE void attend(const Attention& params) {
    // As in src/kernels/attention/cuda/portable.rs.
    constexpr int STREAMED_ROWS = TYPE == F32 ? 16 : 32;
    constexpr int SCORE_TILES = STREAMED_ROWS / 8;
    extern __shared__ uint4 memory[];

    // Find this block's target, head, sequence and resident tokens.
    const Target target = IS_FORWARD ? OUTPUT : Target(blockIdx.y);
    const bool are_keys_resident = target == GRAD_KEY || target == GRAD_VALUE;
    // Whether the target is dQ or dK.
    const bool needs_ds = target <= GRAD_KEY;
    const SequenceLayout& resident_layout = are_keys_resident ? params.kv_layout : params.query_layout;
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    const int resident_rows = blockDim.x / 2;
    const u32 blocks_per_head = (resident_layout.length + resident_rows - 1) / resident_rows;
    const u32 query_heads_per_kv_head = u32(params.query_layout.heads) / u32(params.kv_layout.heads);
    if (blockIdx.x >= blocks_per_head * resident_layout.heads * params.samples) return;
    const i64 resident_head = blockIdx.x / blocks_per_head % u32(resident_layout.heads);
    const i64 sample = blockIdx.x / blocks_per_head / u32(resident_layout.heads);
    const Sequence queries(params.query_layout, sample, params.samples, params.fault);
    const Sequence keys(params.kv_layout, sample, params.samples, params.fault);
    const Sequence resident = are_keys_resident ? keys : queries;
    const Sequence streamed = are_keys_resident ? queries : keys;
    const int resident_start = blockIdx.x % blocks_per_head * resident_rows;
    const int diagonal = params.diagonal(sample);
    if (resident_start >= resident.length) return;

    // S comes from the "qk" tiles, of which one holds Q and the other K. Likewise dP comes from dO and V in the "dov"
    // tiles.
    const PaddedTile<TYPE, MAX_HEAD_DIM> resident_qk{reinterpret_cast<u8*>(memory)};
    const auto streamed_qk = resident_qk.from_row(resident_rows);
    const auto streamed_dov = streamed_qk.from_row(STREAMED_ROWS);
    const auto resident_dov = streamed_dov.from_row(STREAMED_ROWS);
    // This warp's rows of P or dS. The forward pass has no `resident_dov`, so they take its place.
    const auto p_or_ds =
        PaddedTile<TYPE, STREAMED_ROWS>{resident_dov.from_row(IS_FORWARD ? 0 : resident_rows).start}.from_row(16 *
                                                                                                              warp);
    resident_qk.copy(resident_rows, are_keys_resident ? params.key : params.query, resident, resident_start,
                     resident_head, params.head_dim_qk);
    if (needs_ds) {
        resident_dov.copy(resident_rows, are_keys_resident ? params.value : params.grad_output, resident,
                          resident_start, resident_head, params.head_dim_v);
    }

    const int result_columns = needs_ds ? params.head_dim_qk : params.head_dim_v;
    // This thread has two resident rows: this one, and the one eight further on.
    const int row = resident_start + 16 * warp + lane / 4;
    // The streamed tokens that are in the window of at least one resident token.
    int streamed_begin = max(0, are_keys_resident ? resident_start - diagonal - int(params.window_right)
                                                  : resident_start + diagonal - int(params.window_left));
    const int streamed_end = min(
        streamed.length, resident_rows + (are_keys_resident ? resident_start - diagonal + int(params.window_left)
                                                            : resident_start + diagonal + int(params.window_right)));
    if (IS_FORWARD)
        streamed_begin = params.first_key_tile(sample, resident_head, streamed_begin, streamed_end, STREAMED_ROWS);

    // The softmax starts as if the sink were the first key. Without one the maximum still starts finite, so that a
    // masked score minus it is minus infinity and not NaN.
    const float sink = IS_FORWARD && params.sinks ? params.sinks.get(resident_head) : -infinity();
    float result[MAX_HEAD_DIM / 8][4]{};
    float row_max[2];
    float row_sum[2];
    UNROLLED_FOR(h, 2) {
        row_max[h] = sink == -infinity() ? -LARGEST_F32 : sink;
        row_sum[h] = sink != -infinity();
    }

    // It stays finite under the smallest caps, so that a score of zero does not become NaN.
    const float inverse_cap = fminf(1 / params.soft_cap, LARGEST_F32);

    // dK and dV sum over all query heads that share their head.
    ROLLED for (u32 head_in_group = 0; head_in_group < (are_keys_resident ? query_heads_per_kv_head : 1);
                ++head_in_group) {
        const i64 query_head =
            are_keys_resident ? resident_head * query_heads_per_kv_head + head_in_group : resident_head;
        const i64 streamed_head = are_keys_resident ? query_head : u32(query_head) / query_heads_per_kv_head;
        const i64 first_statistic = params.first_statistic(queries, sample, query_head);
        const float alibi_slope = params.alibi_slopes ? params.alibi_slopes.as<float>()[query_head] : 0;
        ROLLED for (int streamed_start = streamed_begin; streamed_start < streamed_end;
                    streamed_start += STREAMED_ROWS) {
            __syncthreads();
            streamed_qk.copy(STREAMED_ROWS, are_keys_resident ? params.query : params.key, streamed, streamed_start,
                             streamed_head, params.head_dim_qk);
            streamed_dov.copy(STREAMED_ROWS, are_keys_resident ? params.grad_output : params.value, streamed,
                              streamed_start, streamed_head, params.head_dim_v);
            cp_async_commit();
            cp_async_wait<0>();
            __syncthreads();
            if (resident_start + 16 * warp >= resident.length) continue;

            // Look up the masks and the dropout as one bit per score. `scores[j][e]` has the index 4 * j + e.
            auto position_of = [&](int index) {
                const int resident_position = row + index / 2 % 2 * 8;
                const int streamed_position = streamed_start + index / 4 * 8 + lane % 4 * 2 + index % 2;
                return are_keys_resident ? ScorePosition{streamed_position, resident_position}
                                         : ScorePosition{resident_position, streamed_position};
            };
            auto is_out_of_range = [&](ScorePosition at) {
                const int distance = at.key - at.query - diagonal;
                return at.query >= queries.length || at.key >= keys.length || distance > int(params.window_right) ||
                       -distance > int(params.window_left);
            };
            u32 masked_bits = 0;
            u32 dropped_bits = 0;
            if (params.masks[0].values || params.dropout.threshold) {
                ROLLED for (int index = 0; index < 4 * SCORE_TILES; ++index) {
                    const ScorePosition at = position_of(index);
                    if (is_out_of_range(at)) continue;
                    masked_bits |= params.is_masked(sample, query_head, at.query, at.key) << index;
                    dropped_bits |=
                        (params.dropout.threshold && params.is_dropped(sample, query_head, at.query, at.key)) << index;
                }
            }
            auto dropout_scale = [&](int index) {
                return dropped_bits >> index & 1 ? 0 : params.dropout.keep_scale.value;
            };

            // Compute S and dP. The backward pass turns S into P or dS at once, from the saved statistics.
            float scores[SCORE_TILES][4]{};
            float dp[SCORE_TILES][4]{};
            warp_gemm<K_MAJOR>(scores, resident_qk.from_row(16 * warp), streamed_qk, STREAMED_ROWS, params.head_dim_qk);
            if (needs_ds)
                warp_gemm<K_MAJOR>(dp, resident_dov.from_row(16 * warp), streamed_dov, STREAMED_ROWS,
                                   params.head_dim_v);
            UNROLLED_FOR(j, SCORE_TILES)
                UNROLLED_FOR(e, 4) {
                    const int index = 4 * j + e;
                    const ScorePosition at = position_of(index);
                    const bool is_hidden = is_out_of_range(at) || masked_bits >> index & 1;
                    float score = __fmul_rn(scores[j][e], params.softmax_scale);
                    float cap_derivative = 1;
                    if (params.soft_cap != 0) {
                        const float tanh = tanhf(score * inverse_cap);
                        score = __fmul_rn(tanh, params.soft_cap);
                        cap_derivative = fmaf(-tanh, tanh, 1);
                    }
                    if (params.bias.values && !is_hidden) {
                        const float bias =
                            params.bias.values.get(params.bias.index(sample, query_head, at.query, at.key));
                        score = fmaf(bias, params.bias_scale, score);
                    }
                    scores[j][e] =
                        is_hidden ? -infinity() : fmaf(-alibi_slope, abs(at.key - at.query - diagonal), score);
                    if (IS_FORWARD) continue;
                    if (is_hidden) {
                        scores[j][e] = 0;
                        continue;
                    }

                    const i64 stats_index = first_statistic + at.query;
                    const auto [max_score, inverse_sum] = params.softmax_stats.as<float2>()[stats_index];
                    const float probability = expf(scores[j][e] - max_score) * inverse_sum;
                    scores[j][e] = probability *
                                   (needs_ds ? dp[j][e] * dropout_scale(index) - params.delta.as<float>()[stats_index]
                                             : dropout_scale(index));
                    if (params.grad_bias.values && target == GRAD_QUERY) {
                        params.grad_bias.values
                            .as<float>()[params.grad_bias.index(sample, query_head, at.query, at.key)] =
                            scores[j][e] * params.bias_scale;
                    }
                    // The bias is added after the cap, so its gradient does not pass through that.
                    if (needs_ds) scores[j][e] *= cap_derivative;
                }
            if (IS_FORWARD)
                online_softmax(scores, result, row_max, row_sum, params.has_fp8_probabilities, dropout_scale);

            // P or dS passes through shared memory, to become the A operand of the result's GEMM.
            UNROLLED_FOR(j, SCORE_TILES)
                UNROLLED_FOR(h, 2) {
                    u8* pair = p_or_ds.address(lane / 4 + 8 * h, 8 * j + lane % 4 * 2);
                    if (TYPE == F32) *reinterpret_cast<float2*>(pair) = {scores[j][2 * h], scores[j][2 * h + 1]};
                    else *reinterpret_cast<u32*>(pair) = narrow(scores[j][2 * h], scores[j][2 * h + 1], TYPE);
                }
            __syncwarp();
            warp_gemm<MN_MAJOR>(result, p_or_ds, needs_ds ? streamed_qk : streamed_dov, result_columns, STREAMED_ROWS);
        }
    }
    // If no tile was streamed, nothing has waited for the resident copies, and they must not outlive the block.
    cp_async_commit();
    cp_async_wait<0>();

    // Scale the result and store it. Giving the type as a constant spares `Array::set` its branches.
    const Heads& result_heads = IS_FORWARD             ? params.output
                                : target == GRAD_QUERY ? params.grad_query
                                : target == GRAD_KEY   ? params.grad_key
                                                       : params.grad_value;
    const Array destination{result_heads.values.data, TYPE};
    UNROLLED_FOR(h, 2)
        if (row + 8 * h < resident.length) {
            const i64 row_start = result_heads.index(resident.token(row + 8 * h), resident_head);
            const float scale = IS_FORWARD ? (row_sum[h] == 0 ? 0 : 1 / row_sum[h])
                                : needs_ds ? params.softmax_scale.value
                                           : 1;
            const i64 stats_index = params.first_statistic(queries, sample, resident_head) + row + 8 * h;
            if (IS_FORWARD && lane % 4 == 0) params.softmax_stats.as<float2>()[stats_index] = {row_max[h], scale};
            UNROLLED_FOR(j, MAX_HEAD_DIM / 8)
                UNROLLED_FOR(e, 2) {
                    const int column = 8 * j + lane % 4 * 2 + e;
                    if (column < result_columns) destination.set(row_start + column, result[j][2 * h + e] * scale);
                }
        }
}

#define BOTH_PASSES(name, dtype, head_dim)                                                                       \
    HIGH_REGISTER_KERNEL(128, forward_##name##_##head_dim, Attention) { attend<dtype, head_dim, true>(params); } \
    HIGH_REGISTER_KERNEL(128, backward_##name##_##head_dim, Attention) { attend<dtype, head_dim, false>(params); }
#define ALL_HEAD_DIMS(name, dtype) \
    BOTH_PASSES(name, dtype, 64) BOTH_PASSES(name, dtype, 128) BOTH_PASSES(name, dtype, 256)

ALL_HEAD_DIMS(float32, F32)
ALL_HEAD_DIMS(bfloat16, BF16)
ALL_HEAD_DIMS(float16, F16)
