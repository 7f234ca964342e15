// LayerNorm, RMSNorm and L2 normalisation. A block takes several consecutive rows, one after another, and reads each
// from global memory once.
#include "aligned.cuh"

// What the forward pass saves of a row. Measuring from the row's first element keeps precision when the mean is large.
struct alignas(16) RowStatistics {
    // These two are zero unless the norm subtracts the mean.
    float first_element;
    float mean_offset;
    float inverse_std;
    float padding;

    DEVICE float normalize(float x) const { return (x - first_element - mean_offset) * inverse_std; }
};

// What both passes know of the norm.
struct NormSettings {
    // Absent for L2 normalisation.
    Array gamma;
    // One for a zero-centred gamma, and otherwise zero.
    float gamma_offset;
    bool is_layer_norm;
    // What sums over a row are divided by: its length, or one for L2 normalisation.
    float divisor;
};

struct NormForward {
    Emit emit;
    Array input;
    NormSettings norm;
    // Optional.
    Array beta;
    float epsilon;
    // Receives RowStatistics for each row.
    Array statistics;
    i64 rows_per_block;
    // Present if the rows are too long for shared memory.
    Array workspace;
};

struct NormBackward {
    Array input;
    NormSettings norm;
    Array statistics;
    Array grad_output;
    // An optional gradient that bypassed the norm. It is added after the norm's own has been rounded.
    Array grad_residual;
    Array grad_input;
    // [blocks, columns]: each block's part of the parameters' gradients.
    Array partial_dgamma;
    Array partial_dbeta;
    i64 rows;
    i64 columns;
    i64 rows_per_block;
    // Present if the rows are too long for shared memory.
    Array workspace;
};

// This block's rows of a [rows, columns] matrix.
struct BlockRows {
    const i64& rows;
    const i64& columns;
    const i64& rows_per_block;

    DEVICE i64 begin() const { return blockIdx.x * rows_per_block; }
    DEVICE i64 end() const { return min(rows, (blockIdx.x + 1) * rows_per_block); }

    // Calls `visit(row, index of its first element)`.
    template <class Visit>
    DEVICE void each_row(Visit visit) const {
        ROLLED for (i64 row = begin(); row < end(); ++row)
            visit(row, row * columns);
    }
};

// This file is compiled twice. The build for sm_80 holds the general kernels below, and every GPU loads it.
#if __CUDA_ARCH__ < 890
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
    Quad quad = norm.gamma ? norm.gamma.load(column, count) : Quad{{1, 1, 1, 1}};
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
            // The sum broadcasts thread 0's value.
            statistics.first_element = block_sum(threadIdx.x ? 0 : buffers.get(X, 0).at[0]);
            float sum = 0;
            buffers.each_quad([&](i64 column, int count) {
                Quad x = buffers.get(X, column);
                UNROLLED_FOR(i, 4) sum += i < count ? x.at[i] - statistics.first_element : 0;
            });
            statistics.mean_offset = block_sum(sum) / params.norm.divisor;
        }

        float squares = 0;
        auto centered = [&](float x) { return x - statistics.first_element - statistics.mean_offset; };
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
#else
// The build for sm_89 holds faster kernels for aligned bf16 tensors. GPUs from Ada on load it as well.

// A thread's quads of one row of bf16, in registers. Past the row's end they are zero.
template <int QUADS>
struct PackedRow {
    uint2 at[QUADS];

    // Calls `visit(q, column)` for this thread's quads.
    template <class Visit>
    DEVICE static void each_quad(const BlockRows& block, Visit visit) {
        UNROLLED_FOR(q, QUADS)
            if (int column = 4 * (threadIdx.x + q * TILE_THREADS); column < int(block.columns)) visit(q, column);
    }

    // An absent tensor, or a row after the block's last, gives zeros.
    DEVICE static PackedRow load(const BlockRows& block, Array from, i64 row) {
        PackedRow loaded{};
        if (from && row < block.end())
            each_quad(block,
                      [&](int q, int column) { loaded.at[q] = load_packed(from, row * block.columns + column); });
        return loaded;
    }
};

// The loads of the next two rows are in flight while one is worked on.
template <int QUADS>
DEVICE void forward_aligned(const NormForward& params) {
    using Row = PackedRow<QUADS>;
    const BlockRows block{params.emit.rows, params.emit.columns, params.rows_per_block};
    AlignedEmitter emitter(params.emit);
    const i64 first_row = block.begin();
    const Row packed_gamma = Row::load(block, params.norm.gamma, 0);
    const Row packed_beta = Row::load(block, params.beta, 0);
    Row next = Row::load(block, params.input, first_row);
    Row after_next = Row::load(block, params.input, first_row + 1);

    block.each_row([&](i64 row, i64 first) {
        Quad x[QUADS];
        UNROLLED_FOR(q, QUADS) x[q] = unpacked(next.at[q]);
        next = after_next;
        after_next = Row::load(block, params.input, row + 2);

        RowStatistics statistics{};
        if (params.norm.is_layer_norm) {
            // The sum broadcasts thread 0's value.
            statistics.first_element = block_sum(threadIdx.x ? 0 : x[0].at[0]);
            float sum = 0;
            Row::each_quad(block, [&](int q, int) {
                UNROLLED_FOR(i, 4) {
                    x[q].at[i] -= statistics.first_element;
                    sum += x[q].at[i];
                }
            });
            statistics.mean_offset = block_sum(sum) / params.norm.divisor;
        }

        float squares = 0;
        Row::each_quad(block, [&](int q, int) {
            UNROLLED_FOR(i, 4) {
                x[q].at[i] -= statistics.mean_offset;
                squares = fmaf(x[q].at[i], x[q].at[i], squares);
            }
        });
        statistics.inverse_std = 1 / sqrtf(block_sum(squares) / params.norm.divisor + params.epsilon);

        Row::each_quad(block, [&](int q, int column) {
            const Quad gamma = unpacked(packed_gamma.at[q]);
            const Quad beta = unpacked(packed_beta.at[q]);
            UNROLLED_FOR(i, 4)
                x[q].at[i] =
                    fmaf(x[q].at[i] * statistics.inverse_std, gamma.at[i] + params.norm.gamma_offset, beta.at[i]);
            emitter.put(first + column, packed(x[q]));
        });
        if (threadIdx.x == 0) params.statistics.as<RowStatistics>()[row] = statistics;
    });
    emitter.finish();
}

// With n the normalised input and g = dy * gamma, dx = (g - mean(g) - n * mean(g * n)) * inverse_std.
template <int QUADS>
DEVICE void backward_aligned(const NormBackward& params) {
    using Row = PackedRow<QUADS>;
    const BlockRows block{params.rows, params.columns, params.rows_per_block};
    const i64 first_row = block.begin();
    const Row packed_gamma = Row::load(block, params.norm.gamma, 0);
    Row next_x = Row::load(block, params.input, first_row);
    Row next_dy = Row::load(block, params.grad_output, first_row);
    Quad dgamma[QUADS]{};
    Quad dbeta[QUADS]{};

    block.each_row([&](i64 row, i64 first) {
        const Row packed_x = next_x;
        const Row packed_dy = next_dy;
        const Row packed_residual = Row::load(block, params.grad_residual, row);
        const RowStatistics saved = params.statistics.as<RowStatistics>()[row];
        next_x = Row::load(block, params.input, row + 1);
        next_dy = Row::load(block, params.grad_output, row + 1);
        // Calls `visit(i, n, dy, g)`. Both passes over the row compute these, since keeping them would take registers.
        auto each_element = [&](int q, auto visit) {
            const Quad x = unpacked(packed_x.at[q]);
            const Quad dy = unpacked(packed_dy.at[q]);
            const Quad gamma = unpacked(packed_gamma.at[q]);
            UNROLLED_FOR(i, 4)
                visit(i, saved.normalize(x.at[i]), dy.at[i], dy.at[i] * (gamma.at[i] + params.norm.gamma_offset));
        };

        float sum_g = 0;
        float sum_gn = 0;
        Row::each_quad(block, [&](int q, int) {
            each_element(q, [&](int i, float normed, float dy, float g) {
                dgamma[q].at[i] += dy * normed;
                dbeta[q].at[i] += dy;
                sum_g += g;
                sum_gn += g * normed;
            });
        });
        const float mean_g = params.norm.is_layer_norm ? block_sum(sum_g) / params.norm.divisor : 0;
        const float mean_gn = block_sum(sum_gn) / params.norm.divisor;

        Row::each_quad(block, [&](int q, int column) {
            Quad dx;
            const Quad residual = unpacked(packed_residual.at[q]);
            each_element(q, [&](int i, float normed, float, float g) {
                dx.at[i] = (g - mean_g - normed * mean_gn) * saved.inverse_std;
            });
            dx = unpacked(packed(dx));
            UNROLLED_FOR(i, 4) dx.at[i] += residual.at[i];
            store_packed(params.grad_input, first + column, packed(dx));
        });
    });

    Row::each_quad(block, [&](int q, int column) {
        params.partial_dgamma.store(blockIdx.x * params.columns + column, 4, dgamma[q]);
        if (params.norm.is_layer_norm) params.partial_dbeta.store(blockIdx.x * params.columns + column, 4, dbeta[q]);
    });
}

// Each is named for the longest row that it takes.
KERNEL(TILE_THREADS, forward_4096, NormForward) { forward_aligned<4>(params); }
HIGH_REGISTER_KERNEL(TILE_THREADS, backward_4096, NormBackward) { backward_aligned<4>(params); }
HIGH_REGISTER_KERNEL(TILE_THREADS, forward_8192, NormForward) { forward_aligned<8>(params); }
HIGH_REGISTER_KERNEL(TILE_THREADS, backward_8192, NormBackward) { backward_aligned<8>(params); }
#endif
