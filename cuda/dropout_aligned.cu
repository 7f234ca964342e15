// Dropout of an aligned bf16 or f16 tensor whose first global column is a multiple of 128, with a fused cast.
#include "aligned.cuh"
#include "dropout.cuh"

// Bit i is set if element i of this lane's chunk is dropped.
//
// Each of a tile row's 16 counters decides for every 16th column. So each lane computes one, and the lanes then vote.
DEVICE u32 dropped_bits(const Dropout& params, const ChunkPosition& chunk, u32 position, u32 sample, u32 step) {
    const u32 lane = threadIdx.x % 32;
    const u32 counter = (params.first_column + chunk.column) / TILE * 16 + lane % 16;
    const uint4 random = params.philox.words(counter, position, sample, step);
    u32 votes = 0;
    UNROLLED_FOR(which, 8) {
        const bool is_dropped = PhiloxState::decision(random, which) < u32(params.element_dropout.threshold);
        const u32 ballot = __ballot_sync(ALL_LANES, is_dropped);
        if (which == lane % 16 / 2) votes = ballot;
    }
    return votes >> (lane / 16 * 16 + lane % 2 * 8);
}

template <Type TYPE>
DEVICE void drop(const Dropout& params) {
    const TileBuffer inputs{0};
    const TileBuffer residuals{1};
    const ChunkPosition chunk(params.emit.rows, params.emit.columns);
    chunk.start_loading(inputs, params.input, params.emit.columns);
    if (params.residual) chunk.start_loading(residuals, params.residual, params.emit.columns);

    // The divisions that find a row's token are slow, so each lane does them for one of the eight rows.
    const u32 step = params.philox.read_step();
    const i64 own_row = chunk.first_row + threadIdx.x % THREAD_ROWS;
    const i64 own_sample = params.tokens.sample(own_row);
    const i64 own_position = params.tokens.position(own_row);
    const float own_factor = params.element_dropout.keep_scale * params.path_factor(own_sample, own_position, step);
    wait_for_loads();

    ROLLED for (int row = 0; row < THREAD_ROWS; ++row) {
        auto of_row = [&](auto own) { return __shfl_sync(ALL_LANES, own, row, THREAD_ROWS); };
        const u32 dropped = dropped_bits(params, chunk, of_row(u32(own_position)), of_row(u32(own_sample)), step);
        const float factor = of_row(own_factor);
        ChunkValues values = widen_chunk<TYPE>(inputs[row]);
        UNROLLED_FOR(i, 8) values.at[i] = __fmul_rn(values.at[i], dropped >> i & 1 ? 0 : factor);
        if (params.residual) {
            values = widen_chunk<TYPE>(narrow_chunk<TYPE>(values));
            const ChunkValues residual = widen_chunk<TYPE>(residuals[row]);
            UNROLLED_FOR(i, 8) values.at[i] += residual.at[i];
        }
        inputs[row] = narrow_chunk<TYPE>(values);
    }
    emit_buffers<TYPE>(params.emit, chunk);
}

#define DROPOUT_KERNEL(name, dtype) \
    KERNEL(TILE_THREADS, dropout_##name, Dropout) { drop<dtype>(params); }
FOR_EACH_16_BIT_TYPE(DROPOUT_KERNEL)
