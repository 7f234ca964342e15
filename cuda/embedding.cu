// A warp takes a token.
#include "reductions.cuh"

struct Rows {
    Array table, indices, rows, links;
    // The table is a run of all the rows that an index may name.
    i64 table_rows, first_row, all_rows, tokens, columns;
    Fault fault;

    // The token's row of the table, or -1 if that lacks it.
    DEVICE i64 row_of(i64 token) const {
        i64 index = indices.as<int>()[token];
        if (index < 0 || index >= all_rows) fault.raise(Fault::INDEX, index, token, all_rows);
        return index >= first_row && index < first_row + table_rows ? index - first_row : -1;
    }
};

// Here the columns are bytes.
KERNEL(256, gather, Rows) {
    i64 token = thread_in_grid() / 32;
    if (token >= a.tokens) return;
    i64 row = a.row_of(token);
    ROLLED for (i64 column = threadIdx.x % 32 * 4; column < a.columns; column += 128) {
        int count = clamped(a.columns - column, 4);
        a.rows.store_bytes(token * a.columns + column, count,
                           a.table.load_bytes(row * a.columns + column, row < 0 ? 0 : count));
    }
}

// For each token, the next with its index or else -1, and whether it is the first with it. A thread takes a token.
KERNEL(256, link, Rows) {
    __shared__ int others[256];
    const i64 token = thread_in_grid();
    const int own = token < a.tokens ? a.indices.as<int>()[token] : 0;
    int2 link{-1, 1};
    ROLLED for (i64 first = 0; first < a.tokens; first += 256) {
        __syncthreads();
        if (first + threadIdx.x < a.tokens) others[threadIdx.x] = a.indices.as<int>()[first + threadIdx.x];
        __syncthreads();
        for (int other = 0; other < clamped(a.tokens - first, 256); ++other) {
            if (others[other] != own) continue;
            if (first + other < token) link.y = 0;
            if (first + other > token && link.x < 0) link.x = first + other;
        }
    }
    if (token < a.tokens) a.links.as<int2>()[token] = link;
}

// The first token with an index sums all that have it, in order, so that no two warps write one row.
KERNEL(256, scatter_add, Rows) {
    constexpr int QUADS = 4;
    i64 token = thread_in_grid() / 32;
    if (token >= a.tokens) return;
    int2 link = a.links.as<int2>()[token];
    i64 row = link.y ? a.row_of(token) : -1;
    ROLLED for (i64 column = threadIdx.x % 32 * 4; row >= 0 && column < a.columns; column += 128 * QUADS) {
        Quad sums[QUADS]{};
        auto add = [&](Array from, i64 line) {
            EACH(q, QUADS) {
                Quad term = from.load(line * a.columns + column + 128 * q, clamped(a.columns - column - 128 * q, 4));
                EACH(i, 4) sums[q].at[i] += term.at[i];
            }
        };
        ROLLED for (i64 next = token; next >= 0; next = next == token ? link.x : a.links.as<int2>()[next].x)
            add(a.rows, next);
        add(a.table, row);
        EACH(q, QUADS)
            a.table.store(row * a.columns + column + 128 * q, clamped(a.columns - column - 128 * q, 4), sums[q]);
    }
}
