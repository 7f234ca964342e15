// Attention heads that lie among others, as the queries, keys and values do in the output of a fused projection.
#pragma once
#include "array.cuh"

// The selected heads of a tensor of [tokens, heads, head_dim]. A token's heads form equal blocks, and the same run of
// heads is selected from each: in `q q k v q q k v`, the keys are one head of each block, from the third on.
struct Heads {
    // The whole tensor.
    Array values;
    // These four are in elements. The first is where the run starts in its block.
    i64 first_column;
    i64 head_stride;
    i64 block_stride;
    i64 token_stride;
    i64 heads_per_block;

    // Where the `head`th selected head starts in its token. It takes a division, so keep it out of inner loops.
    DEVICE i64 column(u32 head) const {
        const u32 block = head / u32(heads_per_block);
        return first_column + block * block_stride + (head - block * u32(heads_per_block)) * head_stride;
    }

    // Where that head of `token` starts in `values`.
    DEVICE i64 index(i64 token, u32 head) const { return token * token_stride + column(head); }
};
