// A warp takes a token.
#include "reductions.cuh"

struct Rows {
    Array table, indices, rows;
    i64 table_rows, tokens, columns;
    Fault fault;

    // The token's row of the table, or -1 after a fault.
    DEVICE i64 row_of(i64 token) const {
        i64 index = indices.as<int>()[token];
        if (index >= 0 && index < table_rows) return index;
        fault.raise(Fault::INDEX, index, token, table_rows);
        return -1;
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

// The first token with an index sums all that have it, in order, so that no two warps write one row.
KERNEL(256, scatter_add, Rows) {
    i64 token = thread_in_grid() / 32;
    if (token >= a.tokens) return;
    i64 row = a.row_of(token);
    int lane = threadIdx.x % 32;
    auto matches = [&](i64 first, i64 end) {
        return __ballot_sync(ALL_LANES, first + lane < end && a.indices.as<int>()[first + lane] == row);
    };
    if (row < 0) return;
    ROLLED for (i64 first = 0; first < token; first += 32)
        if (matches(first, token)) return;
    ROLLED for (i64 start = 0; start < a.columns; start += 128) {
        i64 column = start + 4 * lane;
        int count = clamped(a.columns - column, 4);
        Quad sum{};
        ROLLED for (i64 first = token; first < a.tokens; first += 32) {
            for (u32 found = matches(first, a.tokens); found; found &= found - 1) {
                Quad term = a.rows.load((first + __popc(~found & (found - 1))) * a.columns + column, count);
                EACH(i, 4) sum.at[i] += term.at[i];
            }
        }
        Quad old = a.table.load(row * a.columns + column, count);
        EACH(i, 4) sum.at[i] += old.at[i];
        a.table.store(row * a.columns + column, count, sum);
    }
}
