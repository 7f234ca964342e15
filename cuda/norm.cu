// A block takes a band of rows, one after another, and reads each from global memory once.
//
// A layer norm measures from the row's first element, so that a large mean costs no precision.
#include "aligned.cuh"

struct Norm {
    Emit emit;
    Array input, statistics, gamma;
    i64 centres;
    Real gamma_offset, epsilon, divisor;
    // Beta in the forward pass, and the gradient that skipped the norm in the backward one.
    Array added, gradient, gamma_sums, beta_sums;
    // The scratch stands in for shared memory when rows are too long for that.
    i64 band_rows;
    Array scratch;
};

template <class Visit>
DEVICE void each_row(const Norm& a, Visit visit) {
    ROLLED for (i64 row = blockIdx.x * a.band_rows; row < min(a.emit.rows, (blockIdx.x + 1) * a.band_rows); ++row)
        visit(row, row * a.emit.columns);
}

#if __CUDA_ARCH__ < 890
constexpr int MOST_BAND_ROWS = 128;

// ROWS rows of f32, in which each thread has its own quads.
template <int ROWS>
struct Held {
    const Norm& norm;
    i64 quads;
    float4* memory;

    DEVICE explicit Held(const Norm& a) : norm(a), quads((a.emit.columns + 3) / 4) {
        extern __shared__ float4 shared[];
        memory = a.scratch ? a.scratch.as<float4>() + blockIdx.x * ROWS * quads : shared;
    }

    DEVICE Quad get(int row, i64 column) const {
        float4 all = memory[row * quads + column / 4];
        return {{all.x, all.y, all.z, all.w}};
    }

    DEVICE void put(int row, i64 column, Quad q) const {
        memory[row * quads + column / 4] = {q.at[0], q.at[1], q.at[2], q.at[3]};
    }

    template <class Visit>
    DEVICE void each(Visit visit) const {
        ROLLED for (i64 column = 4 * threadIdx.x; column < norm.emit.columns; column += 4 * blockDim.x)
            visit(column, clamped(norm.emit.columns - column, 4));
    }
};

enum { X, GAMMA, BETA, DY = BETA, GAMMA_SUMS, BETA_SUMS };

DEVICE Quad factors(const Norm& a, i64 column, int count) {
    Quad quad = a.gamma ? a.gamma.load(column, count) : Quad{{1, 1, 1, 1}};
    EACH(i, 4) quad.at[i] += a.gamma_offset;
    return quad;
}

WIDE_KERNEL(TILE_THREADS, forward, Norm) {
    Emitter emitter(a.emit);
    Held<3> held(a);
    held.each([&](i64 column, int count) {
        held.put(GAMMA, column, factors(a, column, count));
        held.put(BETA, column, a.added ? a.added.load(column, count) : Quad{});
    });
    each_row(a, [&](i64 row, i64 first) {
        held.each([&](i64 column, int count) { held.put(X, column, a.input.load(first + column, count)); });
        float origin = 0, mean = 0, squares = 0;
        if (a.centres) {
            origin = block_sum(threadIdx.x ? 0 : held.get(X, 0).at[0]);
            held.each([&](i64 column, int count) {
                Quad x = held.get(X, column);
                EACH(i, 4) mean += i < count ? x.at[i] - origin : 0;
            });
            mean = block_sum(mean) / a.divisor;
        }
        held.each([&](i64 column, int count) {
            Quad x = held.get(X, column);
            EACH(i, 4) squares += i < count ? (x.at[i] - origin - mean) * (x.at[i] - origin - mean) : 0;
        });
        float inverse = 1 / sqrtf(block_sum(squares) / a.divisor + a.epsilon);
        held.each([&](i64 column, int count) {
            Quad x = held.get(X, column), gamma = held.get(GAMMA, column), beta = held.get(BETA, column);
            EACH(i, 4) x.at[i] = fmaf((x.at[i] - origin - mean) * inverse, gamma.at[i], beta.at[i]);
            emitter.put(row, column, count, x);
        });
        if (threadIdx.x == 0) a.statistics.as<float4>()[row] = {origin, mean, inverse, 0};
    });
    emitter.finish();
}

WIDE_KERNEL(TILE_THREADS, backward, Norm) {
    __shared__ float4 statistics[MOST_BAND_ROWS];
    i64 first_row = blockIdx.x * a.band_rows;
    ROLLED for (i64 row = threadIdx.x; row < min(a.band_rows, a.emit.rows - first_row); row += blockDim.x) {
        statistics[row] = a.statistics.as<float4>()[first_row + row];
    }
    __syncthreads();
    Held<5> held(a);
    held.each([&](i64 column, int count) {
        held.put(GAMMA, column, factors(a, column, count));
        EACH(i, 2) held.put(GAMMA_SUMS + i, column, {});
    });
    each_row(a, [&](i64 row, i64 first) {
        float4 saved = statistics[row - first_row];
        float origin = saved.x, mean = saved.y, inverse = saved.z, sum = 0, aligned = 0;
        held.each([&](i64 column, int count) {
            Quad x = a.input.load(first + column, count), dy = a.gradient.load(first + column, count);
            Quad gamma = held.get(GAMMA, column), gamma_sums = held.get(GAMMA_SUMS, column),
                 beta_sums = held.get(BETA_SUMS, column);
            EACH(i, 4) {
                x.at[i] = i < count ? (x.at[i] - origin - mean) * inverse : 0;
                gamma_sums.at[i] += dy.at[i] * x.at[i], beta_sums.at[i] += dy.at[i];
                dy.at[i] *= gamma.at[i];
                sum += dy.at[i], aligned += dy.at[i] * x.at[i];
            }
            held.put(X, column, x), held.put(DY, column, dy), held.put(GAMMA_SUMS, column, gamma_sums),
                held.put(BETA_SUMS, column, beta_sums);
        });
        float shift = a.centres ? block_sum(sum) / a.divisor : 0;
        aligned = block_sum(aligned) / a.divisor;
        held.each([&](i64 column, int count) {
            Quad x = held.get(X, column), dy = held.get(DY, column),
                 skipped = a.added ? a.added.load(first + column, count) : Quad{};
            EACH(i, 4)
                x.at[i] =
                    rounded(__fmul_rn(dy.at[i] - shift - x.at[i] * aligned, inverse), a.emit.type) + skipped.at[i];
            a.emit.dense.store(first + column, count, x);
        });
    });
    held.each([&](i64 column, int count) {
        if (a.gamma) a.gamma_sums.store(blockIdx.x * a.emit.columns + column, count, held.get(GAMMA_SUMS, column));
        if (a.centres) a.beta_sums.store(blockIdx.x * a.emit.columns + column, count, held.get(BETA_SUMS, column));
    });
}
#else
// A thread's quads of one row, in registers. Past the row's end they are zero.
template <int QUADS>
struct Row {
    uint2 at[QUADS];

    template <class Visit>
    DEVICE static void each(const Norm& a, Visit visit) {
        EACH(q, QUADS)
            if (int column = 4 * (threadIdx.x + q * TILE_THREADS); column < int(a.emit.columns)) visit(q, column);
    }

    // Nothing past this block's band.
    DEVICE static Row of(const Norm& a, Array from, i64 row) {
        Row loaded{};
        if (from && row < min(a.emit.rows, (blockIdx.x + 1) * a.band_rows))
            each(a, [&](int q, int column) { loaded.at[q] = load_packed(from, row * a.emit.columns + column); });
        return loaded;
    }
};

// Two more rows are on their way while one is worked on.
template <int QUADS>
DEVICE void forward_aligned(const Norm& a) {
    using Quads = Row<QUADS>;
    AlignedEmitter emitter(a.emit);
    const i64 first_row = blockIdx.x * a.band_rows;
    const Quads gamma = Quads::of(a, a.gamma, 0), beta = Quads::of(a, a.added, 0);
    Quads next = Quads::of(a, a.input, first_row), later = Quads::of(a, a.input, first_row + 1);
    each_row(a, [&](i64 row, i64 first) {
        Quad x[QUADS];
        EACH(q, QUADS) x[q] = unpacked(next.at[q]);
        next = later, later = Quads::of(a, a.input, row + 2);
        float origin = 0, mean = 0, squares = 0;
        if (a.centres) {
            origin = block_sum(threadIdx.x ? 0 : x[0].at[0]);
            Quads::each(a, [&](int q, int) {
                EACH(i, 4) mean += x[q].at[i] -= origin;
            });
            mean = block_sum(mean) / a.divisor;
        }
        Quads::each(a, [&](int q, int) {
            EACH(i, 4) x[q].at[i] -= mean, squares = fmaf(x[q].at[i], x[q].at[i], squares);
        });
        const float inverse = 1 / sqrtf(block_sum(squares) / a.divisor + a.epsilon);
        Quads::each(a, [&](int q, int column) {
            const Quad factors = unpacked(gamma.at[q]), terms = unpacked(beta.at[q]);
            EACH(i, 4) x[q].at[i] = fmaf(x[q].at[i] * inverse, factors.at[i] + a.gamma_offset, terms.at[i]);
            emitter.put(first + column, packed(x[q]));
        });
        if (threadIdx.x == 0) a.statistics.as<float4>()[row] = {origin, mean, inverse, 0};
    });
    emitter.finish();
}

template <int QUADS>
DEVICE void backward_aligned(const Norm& a) {
    using Quads = Row<QUADS>;
    const i64 first_row = blockIdx.x * a.band_rows;
    const Quads gamma = Quads::of(a, a.gamma, 0);
    Quads next_x = Quads::of(a, a.input, first_row), next_dy = Quads::of(a, a.gradient, first_row);
    Quad gamma_sums[QUADS]{}, beta_sums[QUADS]{};
    each_row(a, [&](i64 row, i64 first) {
        const Quads inputs = next_x, gradients = next_dy, skipped = Quads::of(a, a.added, row);
        const float4 saved = a.statistics.as<float4>()[row];
        next_x = Quads::of(a, a.input, row + 1), next_dy = Quads::of(a, a.gradient, row + 1);
        auto each = [&](int q, auto visit) {
            const Quad x = unpacked(inputs.at[q]), dy = unpacked(gradients.at[q]), factors = unpacked(gamma.at[q]);
            EACH(i, 4)
                visit(i, (x.at[i] - saved.x - saved.y) * saved.z, dy.at[i],
                      dy.at[i] * (factors.at[i] + a.gamma_offset));
        };
        float sum = 0, aligned = 0;
        Quads::each(a, [&](int q, int) {
            each(q, [&](int i, float normed, float dy, float scaled) {
                gamma_sums[q].at[i] += dy * normed, beta_sums[q].at[i] += dy, sum += scaled, aligned += scaled * normed;
            });
        });
        const float shift = a.centres ? block_sum(sum) / a.divisor : 0;
        aligned = block_sum(aligned) / a.divisor;
        Quads::each(a, [&](int q, int column) {
            Quad dx, added = unpacked(skipped.at[q]);
            each(q, [&](int i, float normed, float, float scaled) {
                dx.at[i] = (scaled - shift - normed * aligned) * saved.z;
            });
            dx = unpacked(packed(dx));
            EACH(i, 4) dx.at[i] += added.at[i];
            store_packed(a.emit.dense, first + column, packed(dx));
        });
    });
    Quads::each(a, [&](int q, int column) {
        a.gamma_sums.store(blockIdx.x * a.emit.columns + column, 4, gamma_sums[q]);
        if (a.centres) a.beta_sums.store(blockIdx.x * a.emit.columns + column, 4, beta_sums[q]);
    });
}

KERNEL(TILE_THREADS, forward_4096, Norm) { forward_aligned<4>(a); }
WIDE_KERNEL(TILE_THREADS, backward_4096, Norm) { backward_aligned<4>(a); }
WIDE_KERNEL(TILE_THREADS, forward_8192, Norm) { forward_aligned<8>(a); }
WIDE_KERNEL(TILE_THREADS, backward_8192, Norm) { backward_aligned<8>(a); }
#endif
