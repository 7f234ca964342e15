// The embedding lookup, and its backward pass, which is deterministic because it uses no atomics.
#include "reductions.cuh"

// The tokens' indices into a vocabulary, of which the table may hold only a shard.
struct EmbeddingIndices {
    // An I32 for each token.
    Array indices;
    i64 tokens;
    i64 first_row;
    i64 table_rows;
    i64 vocabulary_size;
    Fault fault;

    // The token's row of the table, or -1 if another shard has it.
    DEVICE i64 table_row(i64 token) const {
        i64 index = indices.as<int>()[token];
        if (index < 0 || index >= vocabulary_size) fault.raise(Fault::INDEX, index, token, vocabulary_size);
        return index >= first_row && index < first_row + table_rows ? index - first_row : -1;
    }
};

struct EmbeddingGather {
    Array table;
    EmbeddingIndices lookup;
    Array output;
    // Rows are copied as bytes, so they may have any type.
    i64 row_bytes;
};

// A warp takes a token.
KERNEL(256, gather, EmbeddingGather) {
    i64 token = thread_in_grid() / 32;
    if (token >= params.lookup.tokens) return;
    i64 row = params.lookup.table_row(token);
    ROLLED for (i64 byte = threadIdx.x % 32 * 4; byte < params.row_bytes; byte += 128) {
        int count = count_within(params.row_bytes - byte, 4);
        params.output.store_bytes(token * params.row_bytes + byte, count,
                                  params.table.load_bytes(row * params.row_bytes + byte, row < 0 ? 0 : count));
    }
}

// The tokens that have one index form a linked list, in their order.
struct alignas(8) TokenLink {
    // The list's last token has -1.
    int next;
    int is_first;
};

struct LinkTokens {
    Array indices;
    // Receives a TokenLink for each token.
    Array links;
    i64 tokens;
};

// A thread takes a token, and compares its index with all others, 256 at a time.
KERNEL(256, link, LinkTokens) {
    __shared__ int other_indices[256];
    const i64 token = thread_in_grid();
    const int index = token < params.tokens ? params.indices.as<int>()[token] : 0;
    TokenLink link{-1, true};
    ROLLED for (i64 first = 0; first < params.tokens; first += 256) {
        __syncthreads();
        if (first + threadIdx.x < params.tokens)
            other_indices[threadIdx.x] = params.indices.as<int>()[first + threadIdx.x];
        __syncthreads();
        for (int other = 0; other < count_within(params.tokens - first, 256); ++other) {
            if (other_indices[other] != index) continue;
            if (first + other < token) link.is_first = false;
            if (first + other > token && link.next < 0) link.next = first + other;
        }
    }
    if (token < params.tokens) params.links.as<TokenLink>()[token] = link;
}

struct EmbeddingScatterAdd {
    Array table;
    EmbeddingIndices lookup;
    // [tokens, columns]: what is added.
    Array rows;
    Array links;
    i64 columns;
    // The row of the table that nothing is added to, or -1.
    i64 padding_row;
};

// A warp takes a token. That of the first token of each list sums the whole list, so no two warps write one row.
KERNEL(256, scatter_add, EmbeddingScatterAdd) {
    constexpr int QUADS = 4;
    i64 token = thread_in_grid() / 32;
    if (token >= params.lookup.tokens) return;
    TokenLink link = params.links.as<TokenLink>()[token];
    i64 row = link.is_first ? params.lookup.table_row(token) : -1;
    if (row == params.padding_row) return;
    ROLLED for (i64 column = threadIdx.x % 32 * 4; row >= 0 && column < params.columns; column += 128 * QUADS) {
        Quad sums[QUADS]{};
        auto add_row = [&](Array from, i64 from_row) {
            UNROLLED_FOR(q, QUADS) {
                Quad term = from.load(from_row * params.columns + column + 128 * q,
                                      count_within(params.columns - column - 128 * q, 4));
                UNROLLED_FOR(i, 4) sums[q].at[i] += term.at[i];
            }
        };
        ROLLED for (i64 next = token; next >= 0;
                    next = next == token ? link.next : params.links.as<TokenLink>()[next].next)
            add_row(params.rows, next);
        add_row(params.table, row);
        UNROLLED_FOR(q, QUADS)
            params.table.store(row * params.columns + column + 128 * q,
                               count_within(params.columns - column - 128 * q, 4), sums[q]);
    }
}
