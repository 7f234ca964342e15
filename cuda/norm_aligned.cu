// Norms of aligned bf16 or f16 rows of up to 8,192 values, which stay in registers.
//
// `threads_per_row` threads share a row, and each holds up to four of its chunks. So a block works on several short
// rows at once. The loads of the next rows are in flight meanwhile.
#include "chunk.cuh"
#include "norm.cuh"

// As in src/kernels/norm/cuda.rs.
constexpr int CHUNKS = 4;

struct RowChunks {
    uint4 at[CHUNKS];
};

// Which chunks of which rows a thread takes.
struct RowThread {
    const i64 columns;
    const i64 end_row;
    // A power of two.
    const u32 threads_per_row;
    const u32 log2_threads = __popc(threads_per_row - 1);
    const u32 rows_at_once = TILE_THREADS >> log2_threads;
    // Which of the rows that the block works on at once is this thread's, and its position among that row's threads.
    const u32 slot = threadIdx.x >> log2_threads;
    const u32 rank = threadIdx.x & (threads_per_row - 1);
    const int chunk_count = (u32(columns) / 8 + threads_per_row - 1 - rank) >> log2_threads;

    DEVICE bool has(int chunk) const { return chunk < chunk_count; }
    // The element at which the thread's first chunk of a row starts, and the elements from one chunk to the next.
    DEVICE i64 first_index(i64 row) const { return row * u32(columns) + 8 * rank; }
    DEVICE u32 chunk_stride() const { return 8 * threads_per_row; }

    // Gives zeros outside the block's rows, and for an absent tensor.
    DEVICE RowChunks load(Array from, i64 row) const {
        RowChunks loaded{};
        const int count = from && row < end_row ? chunk_count : 0;
        const uint4* first = reinterpret_cast<uint4*>(from.as<u16>() + first_index(row));
        UNROLLED_FOR(chunk, CHUNKS)
            if (chunk < count) loaded.at[chunk] = first[chunk * threads_per_row];
        return loaded;
    }

    // Adds up each of `values` over the threads of the row. Consecutive calls must use different values of `turn`, 0 or
    // 1, which spares a second barrier.
    template <int COUNT>
    DEVICE void sum_over_row(float (&values)[COUNT], int turn) const {
        __shared__ float warp_sums[2][COUNT][TILE_THREADS / 32];
        if (threads_per_row < 32) {
            ROLLED for (u32 step = 1; step < threads_per_row; step *= 2)
                UNROLLED_FOR(i, COUNT) values[i] += __shfl_xor_sync(ALL_LANES, values[i], step);
            return;
        }
        UNROLLED_FOR(i, COUNT) values[i] = lanes_sum(values[i]);
        if (threadIdx.x % 32 == 0)
            UNROLLED_FOR(i, COUNT) warp_sums[turn][i][threadIdx.x / 32] = values[i];
        __syncthreads();
        const u32 warps_per_row = threads_per_row / 32;
        const u32 lane = threadIdx.x % 8;
        UNROLLED_FOR(i, COUNT)
            values[i] = lanes_sum<8>(lane < warps_per_row ? warp_sums[turn][i][slot * warps_per_row + lane] : 0);
    }
};

// Keeps the compiler from widening a parameter before the loop over rows, which would take twice the registers.
DEVICE uint4 unhoisted(uint4 chunk) {
    asm volatile("" : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w));
    return chunk;
}

template <Type TYPE>
DEVICE ChunkValues widen_gamma(const NormSettings& norm, uint4 gamma) {
    ChunkValues values = widen_chunk<TYPE>(gamma);
    UNROLLED_FOR(i, 8) values.at[i] += norm.gamma_offset;
    return values;
}

template <Type TYPE>
DEVICE void forward(const NormForward& params) {
    const NormSettings& norm = params.norm;
    const BlockRows block{params.emit.rows, params.emit.columns, params.rows_per_block};
    const RowThread thread{block.columns, block.end(), u32(params.threads_per_row)};
    Emitter emitter(params.emit);
    const RowChunks gamma = thread.load(norm.gamma, 0);
    const RowChunks beta = thread.load(params.beta, 0);
    const float inverse_divisor = 1 / norm.divisor;
    auto load_origin = [&](i64 row) -> u32 {
        return norm.is_layer_norm && row < thread.end_row ? params.input.as<u16>()[row * block.columns] : 0;
    };
    RowChunks next = thread.load(params.input, block.begin() + thread.slot);
    u32 next_origin = load_origin(block.begin() + thread.slot);

    int turn = 0;
    ROLLED for (i64 first_row = block.begin(); first_row < thread.end_row; first_row += thread.rows_at_once) {
        const i64 row = first_row + thread.slot;
        RowStatistics statistics{widen(next_origin, TYPE)};
        ChunkValues x[CHUNKS];
        UNROLLED_FOR(chunk, CHUNKS) x[chunk] = widen_chunk<TYPE>(next.at[chunk]);
        next = thread.load(params.input, row + thread.rows_at_once);
        next_origin = load_origin(row + thread.rows_at_once);

        // Chunks past the row's end stay zero.
        if (norm.is_layer_norm) {
            float sum[1] = {0};
            UNROLLED_FOR(chunk, CHUNKS) {
                const float origin = thread.has(chunk) ? statistics.origin : 0;
                UNROLLED_FOR(i, 8) sum[0] += x[chunk].at[i] -= origin;
            }
            thread.sum_over_row(sum, turn ^= 1);
            statistics.mean_offset = sum[0] * inverse_divisor;
            UNROLLED_FOR(chunk, CHUNKS) {
                const float mean_offset = thread.has(chunk) ? statistics.mean_offset : 0;
                UNROLLED_FOR(i, 8) x[chunk].at[i] -= mean_offset;
            }
        }

        float squares[1] = {0};
        UNROLLED_FOR(chunk, CHUNKS)
            UNROLLED_FOR(i, 8) squares[0] = fmaf(x[chunk].at[i], x[chunk].at[i], squares[0]);
        thread.sum_over_row(squares, turn ^= 1);
        statistics.inverse_std = 1 / sqrtf(squares[0] * inverse_divisor + params.epsilon);
        if (row >= thread.end_row) continue;

        const i64 first_index = thread.first_index(row);
        UNROLLED_FOR(chunk, CHUNKS)
            if (thread.has(chunk)) {
                const ChunkValues scales = widen_gamma<TYPE>(norm, unhoisted(gamma.at[chunk]));
                const ChunkValues shifts = widen_chunk<TYPE>(unhoisted(beta.at[chunk]));
                UNROLLED_FOR(i, 8)
                    x[chunk].at[i] = fmaf(x[chunk].at[i] * statistics.inverse_std, scales.at[i], shifts.at[i]);
                emit_chunk<TYPE>(emitter, first_index + chunk * thread.chunk_stride(), narrow_chunk<TYPE>(x[chunk]));
            }
        if (thread.rank == 0) params.statistics.as<RowStatistics>()[row] = statistics;
    }
    emitter.finish();
}

// Adds up one chunk of the threads' sums over the rows that the block worked on at once, and stores that.
DEVICE void store_partial_sums(const RowThread& thread, Array to, int chunk, const ChunkValues& sums) {
    __shared__ float4 staged[2][TILE_THREADS];
    // Redundant: in the first call. In later ones it keeps a thread from overwriting what others still read.
    __syncthreads();
    UNROLLED_FOR(half, 2)
        staged[half][threadIdx.x] = {sums.at[4 * half], sums.at[4 * half + 1], sums.at[4 * half + 2],
                                     sums.at[4 * half + 3]};
    __syncthreads();
    if (thread.slot != 0 || !thread.has(chunk)) return;
    ROLLED for (int half = 0; half < 2; ++half) {
        float4 total{};
        ROLLED for (u32 other = thread.rank; other < TILE_THREADS; other += thread.threads_per_row) {
            const float4 terms = staged[half][other];
            total = {total.x + terms.x, total.y + terms.y, total.z + terms.z, total.w + terms.w};
        }
        __stwb(
            reinterpret_cast<float4*>(to.as<float>() + thread.first_index(blockIdx.x) + chunk * thread.chunk_stride()) +
                half,
            total);
    }
}

// With n the normalised input and g = dy * gamma, dx = (g - mean(g) - n * mean(g * n)) * inverse_std.
template <Type TYPE>
DEVICE void backward(const NormBackward& params) {
    const NormSettings& norm = params.norm;
    const BlockRows block{params.rows, params.columns, params.rows_per_block};
    const RowThread thread{block.columns, block.end(), u32(params.threads_per_row)};
    const RowChunks gamma = thread.load(norm.gamma, 0);
    const float inverse_divisor = 1 / norm.divisor;
    auto load_statistics = [&](i64 row) {
        return row < thread.end_row ? params.statistics.as<RowStatistics>()[row] : RowStatistics{};
    };
    RowChunks next_x = thread.load(params.input, block.begin() + thread.slot);
    RowChunks next_dy = thread.load(params.grad_output, block.begin() + thread.slot);
    RowStatistics next_statistics = load_statistics(block.begin() + thread.slot);
    ChunkValues dgamma[CHUNKS]{};
    ChunkValues dbeta[CHUNKS]{};

    int turn = 0;
    ROLLED for (i64 first_row = block.begin(); first_row < thread.end_row; first_row += thread.rows_at_once) {
        const i64 row = first_row + thread.slot;
        const RowStatistics saved = next_statistics;
        ChunkValues normed[CHUNKS]{};
        ChunkValues g[CHUNKS]{};
        enum { SUM_G, SUM_GN };
        float sums[2] = {0, 0};
        UNROLLED_FOR(chunk, CHUNKS)
            if (thread.has(chunk)) {
                const ChunkValues x = widen_chunk<TYPE>(next_x.at[chunk]);
                const ChunkValues dy = widen_chunk<TYPE>(next_dy.at[chunk]);
                const ChunkValues scales = widen_gamma<TYPE>(norm, unhoisted(gamma.at[chunk]));
                UNROLLED_FOR(i, 8) {
                    normed[chunk].at[i] = saved.normalize(x.at[i]);
                    g[chunk].at[i] = dy.at[i] * scales.at[i];
                    dgamma[chunk].at[i] += dy.at[i] * normed[chunk].at[i];
                    dbeta[chunk].at[i] += dy.at[i];
                    sums[SUM_G] += g[chunk].at[i];
                    sums[SUM_GN] += g[chunk].at[i] * normed[chunk].at[i];
                }
            }
        const RowChunks residual = thread.load(params.grad_residual, row);
        next_x = thread.load(params.input, row + thread.rows_at_once);
        next_dy = thread.load(params.grad_output, row + thread.rows_at_once);
        next_statistics = load_statistics(row + thread.rows_at_once);

        thread.sum_over_row(sums, turn ^= 1);
        const float mean_g = norm.is_layer_norm ? sums[SUM_G] * inverse_divisor : 0;
        const float mean_gn = sums[SUM_GN] * inverse_divisor;
        UNROLLED_FOR(chunk, CHUNKS)
            if (thread.has(chunk) && row < thread.end_row) {
                ChunkValues dx;
                UNROLLED_FOR(i, 8)
                    dx.at[i] = (g[chunk].at[i] - mean_g - normed[chunk].at[i] * mean_gn) * saved.inverse_std;
                dx = widen_chunk<TYPE>(narrow_chunk<TYPE>(dx));
                const ChunkValues addends = widen_chunk<TYPE>(residual.at[chunk]);
                UNROLLED_FOR(i, 8) dx.at[i] += addends.at[i];
                store_chunk(params.grad_input, thread.first_index(row) + chunk * thread.chunk_stride(),
                            narrow_chunk<TYPE>(dx));
            }
    }

    UNROLLED_FOR(chunk, CHUNKS) {
        if (norm.gamma) store_partial_sums(thread, params.partial_dgamma, chunk, dgamma[chunk]);
        if (norm.is_layer_norm) store_partial_sums(thread, params.partial_dbeta, chunk, dbeta[chunk]);
    }
}

#define NORM_KERNELS(name, dtype)                                                 \
    KERNEL(TILE_THREADS, forward_##name, NormForward) { forward<dtype>(params); } \
    HIGH_REGISTER_KERNEL(TILE_THREADS, backward_##name, NormBackward) { backward<dtype>(params); }
FOR_EACH_16_BIT_TYPE(NORM_KERNELS)
