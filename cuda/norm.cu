// LayerNorm, RMSNorm and L2 normalisation. A block takes several consecutive rows, one after another, and reads each
// from global memory once.
#include "norm.cuh"

constexpr int MAX_ROWS_PER_BLOCK = 128;

// ROWS rows of f32 in shared memory or the workspace. A thread touches only its own quads, so it needs no barrier.
template <int ROWS>
struct RowBuffers {
    const i64& columns;
    i64 quads;
    float4* memory;

    DEVICE RowBuffers(const i64& columns, const Array& workspace) : columns(columns), quads((columns + 3) / 4) {
        extern __shared__ float4 shared[];
        memory = workspace ? workspace.as<float4>() + blockIdx.x * ROWS * quads : shared;
    }

    DEVICE Quad get(int row, i64 column) const {
        float4 vector = memory[row * quads + column / 4];
        return {{vector.x, vector.y, vector.z, vector.w}};
    }

    DEVICE void put(int row, i64 column, Quad q) const {
        memory[row * quads + column / 4] = {q.at[0], q.at[1], q.at[2], q.at[3]};
    }

    // Calls `visit(column, count)` for this thread's quads.
    template <class Visit>
    DEVICE void each_quad(Visit visit) const {
        ROLLED for (i64 column = 4 * threadIdx.x; column < columns; column += 4 * blockDim.x)
            visit(column, count_within(columns - column, 4));
    }
};

DEVICE Quad load_gamma(const NormSettings& norm, i64 column, int count) {
    Quad quad = norm.gamma ? norm.gamma.load(column, count) : Quad{};
    UNROLLED_FOR(i, 4) quad.at[i] += norm.gamma_offset;
    return quad;
}

HIGH_REGISTER_KERNEL(TILE_THREADS, forward, NormForward) {
    enum { X, GAMMA, BETA, BUFFERS };
    const BlockRows block{params.emit.rows, params.emit.columns, params.rows_per_block};
    Emitter emitter(params.emit);
    RowBuffers<BUFFERS> buffers(params.emit.columns, params.workspace);
    buffers.each_quad([&](i64 column, int count) {
        buffers.put(GAMMA, column, load_gamma(params.norm, column, count));
        buffers.put(BETA, column, params.beta ? params.beta.load(column, count) : Quad{});
    });

    block.each_row([&](i64 row, i64 first) {
        buffers.each_quad(
            [&](i64 column, int count) { buffers.put(X, column, params.input.load(first + column, count)); });
        RowStatistics statistics{};
        if (params.norm.is_layer_norm) {
            auto mean_from = [&](float origin) {
                float sum = 0;
                buffers.each_quad([&](i64 column, int count) {
                    Quad x = buffers.get(X, column);
                    UNROLLED_FOR(i, 4) sum += i < count ? x.at[i] - origin : 0;
                });
                return block_sum(sum) / params.norm.divisor;
            };
            // The sum broadcasts thread 0's value.
            const float first_element = block_sum(threadIdx.x ? 0 : buffers.get(X, 0).at[0]);
            // Differences from an outlying first element round at its size, which would show in outputs near zero.
            statistics.origin = first_element + mean_from(first_element);
            statistics.mean_offset = mean_from(statistics.origin);
        }

        float squares = 0;
        auto centered = [&](float x) { return x - statistics.origin - statistics.mean_offset; };
        buffers.each_quad([&](i64 column, int count) {
            Quad x = buffers.get(X, column);
            UNROLLED_FOR(i, 4) squares += i < count ? centered(x.at[i]) * centered(x.at[i]) : 0;
        });
        statistics.inverse_std = 1 / sqrtf(block_sum(squares) / params.norm.divisor + params.epsilon);

        buffers.each_quad([&](i64 column, int count) {
            Quad x = buffers.get(X, column);
            Quad gamma = buffers.get(GAMMA, column);
            Quad beta = buffers.get(BETA, column);
            UNROLLED_FOR(i, 4) x.at[i] = fmaf(statistics.normalize(x.at[i]), gamma.at[i], beta.at[i]);
            emitter.put(row, column, count, x);
        });
        if (threadIdx.x == 0) params.statistics.as<RowStatistics>()[row] = statistics;
    });
    emitter.finish();
}

// With n the normalised input and g = dy * gamma, dx = (g - mean(g) - n * mean(g * n)) * inverse_std.
HIGH_REGISTER_KERNEL(TILE_THREADS, backward, NormBackward) {
    enum { NORMED, GAMMA, G, DGAMMA, DBETA, BUFFERS };
    __shared__ RowStatistics statistics[MAX_ROWS_PER_BLOCK];
    const BlockRows block{params.rows, params.columns, params.rows_per_block};
    const i64 first_row = block.begin();
    ROLLED for (i64 row = threadIdx.x; row < min(params.rows_per_block, params.rows - first_row); row += blockDim.x) {
        statistics[row] = params.statistics.as<RowStatistics>()[first_row + row];
    }
    __syncthreads();
    RowBuffers<BUFFERS> buffers(params.columns, params.workspace);
    buffers.each_quad([&](i64 column, int count) {
        buffers.put(GAMMA, column, load_gamma(params.norm, column, count));
        buffers.put(DGAMMA, column, {});
        buffers.put(DBETA, column, {});
    });

    block.each_row([&](i64 row, i64 first) {
        const RowStatistics saved = statistics[row - first_row];
        float sum_g = 0;
        float sum_gn = 0;
        buffers.each_quad([&](i64 column, int count) {
            Quad x = params.input.load(first + column, count);
            Quad dy = params.grad_output.load(first + column, count);
            Quad gamma = buffers.get(GAMMA, column);
            Quad dgamma = buffers.get(DGAMMA, column);
            Quad dbeta = buffers.get(DBETA, column);
            Quad normed, g;
            UNROLLED_FOR(i, 4) {
                normed.at[i] = i < count ? saved.normalize(x.at[i]) : 0;
                dgamma.at[i] += dy.at[i] * normed.at[i];
                dbeta.at[i] += dy.at[i];
                g.at[i] = dy.at[i] * gamma.at[i];
                sum_g += g.at[i];
                sum_gn += g.at[i] * normed.at[i];
            }
            buffers.put(NORMED, column, normed);
            buffers.put(G, column, g);
            buffers.put(DGAMMA, column, dgamma);
            buffers.put(DBETA, column, dbeta);
        });
        const float mean_g = params.norm.is_layer_norm ? block_sum(sum_g) / params.norm.divisor : 0;
        const float mean_gn = block_sum(sum_gn) / params.norm.divisor;

        buffers.each_quad([&](i64 column, int count) {
            Quad normed = buffers.get(NORMED, column);
            Quad g = buffers.get(G, column);
            Quad residual = params.grad_residual ? params.grad_residual.load(first + column, count) : Quad{};
            Quad dx;
            UNROLLED_FOR(i, 4) {
                float unrounded = __fmul_rn(g.at[i] - mean_g - normed.at[i] * mean_gn, saved.inverse_std);
                dx.at[i] = rounded(unrounded, params.grad_input.dtype) + residual.at[i];
            }
            params.grad_input.store(first + column, count, dx);
        });
    });

    buffers.each_quad([&](i64 column, int count) {
        if (params.norm.gamma)
            params.partial_dgamma.store(blockIdx.x * params.columns + column, count, buffers.get(DGAMMA, column));
        if (params.norm.is_layer_norm)
            params.partial_dbeta.store(blockIdx.x * params.columns + column, count, buffers.get(DBETA, column));
    });
}
