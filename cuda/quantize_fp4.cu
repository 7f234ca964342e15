// Casts to FP4, which src/kernels/quantize/fp4/mod.rs defines.
//
// A block stages a tile of the input in shared memory. A thread then takes 32 consecutive values along the GEMM's k
// axis: first of a row, for the row-wise copy, and then of a column. So it has whole scaling blocks in its registers.
#include "fp4.cuh"
#include "groups.cuh"
#include "reductions.cuh"
#include "swizzled_scales.cuh"
#include "tokens.cuh"

// As in src/kernels/quantize/fp4/cuda.rs.
constexpr int FP4_THREADS = 256;
constexpr int FP4_TILE_ROWS = 64;
constexpr int FP4_TILE_COLUMNS = 128;
constexpr int MAX_COLUMN_RANGES = 32;
// The values of a Hadamard transform or of NVFP4's block. A thread has two such runs, which are one block of MXFP4.
constexpr int RUN = 16;
constexpr int THREAD_VALUES = 2 * RUN;
constexpr u32 HADAMARD_SIGNS = 0xd7e8;

// The shards at which a padded copy's tiles restart. They take turns `repeats` times. A whole matrix is one shard.
struct RowShards {
    i64 count;
    i64 repeats;
    // The rows of a shard in one turn. The first `long_count` shards have the larger number.
    i64 long_count;
    i64 long_rows;
    i64 short_rows;
};

struct Fp4Input {
    Array values;
    i64 columns;
    // If their count is not zero, they take the place of the shards.
    Groups groups;
    RowShards shards;
    // The values that share a scale along k.
    i64 block_length;
};

struct MeasureFp4 {
    Fp4Input input;
    // One for each group. They must start at zero. The second is absent unless it is wanted.
    Array amaxes;
    Array hadamard_amaxes;
};

// What the cast along the rows, or that down the columns, writes. Any of the arrays may be absent.
struct Fp4Pass {
    i64 is_wanted;
    // These two have the input's orientation.
    Array codes;
    Array scales;
    // The codes as [columns, rows], from the pass down the columns.
    Array transposed;
    i64 transposed_row_bytes;
    Array swizzled_scales;
    // The scales of each line in `swizzled_scales`.
    i64 blocks_per_line;
    // Under NVFP4, each group's amax, and where the inverse of its scale goes.
    Array amaxes;
    Array tensor_scales;
    i64 is_padded;
    i64 has_hadamard;
};

// See `RandomNumbers` in Rust.
struct RandomBytes {
    i64 is_used;
    PhiloxState philox;
    // If their length is zero, a row goes by its group, whose global index counts from `first_group`.
    Tokens tokens;
    i64 first_group;
    // The local columns up to `range_ends[i]` lie `range_shifts[i]` further on among all ranks'.
    i64 range_ends[MAX_COLUMN_RANGES];
    i64 range_shifts[MAX_COLUMN_RANGES];

    DEVICE u32 global_column(i64 column) const {
        int range = 0;
        ROLLED while (range + 1 < MAX_COLUMN_RANGES && column >= range_ends[range])
            ++range;
        return column + range_shifts[range];
    }
};

struct CastFp4 {
    Fp4Input input;
    Fp4Pass rowwise;
    Fp4Pass columnwise;
    // As Rust's ScaleType: E4M3, or else E8M0 that is rounded up or down.
    i64 scale_dtype;
    i64 rounds_scales_down;
    i64 has_square_tiles;
    RandomBytes random;
};

// The block's tile, and the group or shard that it lies in. That is called its part.
struct Fp4Tile {
    i64 group = 0;
    // The part's rows. It is zero if the block has no tile.
    u32 length = 0;
    // From `first_input_row` on, the part has `consecutive_rows` of every `rows_per_turn`.
    u32 first_input_row = 0;
    u32 consecutive_rows;
    u32 rows_per_turn;
    // The scaling blocks that come before the part, down a column.
    u32 first_block = 0;
    // Where the tile starts in its part.
    u32 first_row;
    u32 first_column;

    DEVICE explicit Fp4Tile(const Fp4Input& input) {
        const u32 tiles_per_row = (input.columns + FP4_TILE_COLUMNS - 1) / FP4_TILE_COLUMNS;
        first_column = blockIdx.x % tiles_per_row * FP4_TILE_COLUMNS;
        if (input.groups.count) find_group(input, blockIdx.x / tiles_per_row);
        else find_shard(input, blockIdx.x / tiles_per_row);
    }

    DEVICE void find_group(const Fp4Input& input, u32 row_tile) {
        const Group found = input.groups.with_row_tile(row_tile, FP4_TILE_ROWS);
        group = found.index;
        length = consecutive_rows = rows_per_turn = found.length;
        first_input_row = found.start;
        first_block = found.first_row_tile(input.block_length);
        first_row = (row_tile - found.first_row_tile(FP4_TILE_ROWS)) * FP4_TILE_ROWS;
    }

    DEVICE void find_shard(const Fp4Input& input, u32 row_tile) {
        const RowShards& shards = input.shards;
        const u32 block_length = input.block_length;
        rows_per_turn = shards.long_count * shards.long_rows + (shards.count - shards.long_count) * shards.short_rows;
        ROLLED for (int shard = 0; shard < shards.count; ++shard) {
            consecutive_rows = shard < shards.long_count ? shards.long_rows : shards.short_rows;
            length = shards.repeats * consecutive_rows;
            const u32 row_tiles = (length + FP4_TILE_ROWS - 1) / FP4_TILE_ROWS;
            if (row_tile < row_tiles) break;
            row_tile -= row_tiles;
            first_input_row += consecutive_rows;
            first_block += (length + block_length - 1) / block_length;
        }
        first_row = row_tile * FP4_TILE_ROWS;
    }

    DEVICE i64 input_row(u32 row) const {
        return first_input_row + row / consecutive_rows * rows_per_turn + row % consecutive_rows;
    }
};

// The padding lets the lanes of a warp read down a column, as well as along a row, without bank conflicts.
struct StagedFp4Tile {
    float values[FP4_TILE_ROWS][FP4_TILE_COLUMNS + 1];
    u32 random[FP4_TILE_ROWS][FP4_TILE_COLUMNS / 4 + 1];

    // Values outside the part or the matrix become zeros.
    DEVICE void load(const Fp4Input& input, const Fp4Tile& tile) {
        const u32 column = threadIdx.x % 32 * 4;
        const int count = count_within(input.columns - tile.first_column - column, 4);
        ROLLED for (u32 row = threadIdx.x / 32; row < FP4_TILE_ROWS; row += FP4_THREADS / 32) {
            Quad quad{};
            if (tile.first_row + row < tile.length)
                quad = input.values.load(
                    tile.input_row(tile.first_row + row) * input.columns + tile.first_column + column, count);
            UNROLLED_FOR(i, 4) values[row][column + i] = quad.at[i];
        }
    }

    DEVICE void draw(const RandomBytes& source, const Fp4Tile& tile) {
        constexpr int RUNS_PER_ROW = FP4_TILE_COLUMNS / RUN;
        const u32 step = source.philox.read_step();
        ROLLED for (u32 row = threadIdx.x / RUNS_PER_ROW; row < FP4_TILE_ROWS; row += FP4_THREADS / RUNS_PER_ROW) {
            // A row of padding takes the numbers of the last real one.
            const u32 index = min(tile.first_row + row, tile.length - 1);
            const u32 position = source.tokens.length ? source.tokens.position(tile.input_row(index)) : index;
            const u32 sample =
                source.tokens.length ? source.tokens.sample(tile.input_row(index)) : source.first_group + tile.group;
            const u32 column = threadIdx.x % RUNS_PER_ROW * RUN;
            u32* words = &random[row][column / 4];
            const u32 first = source.global_column(tile.first_column + column);
            const u32 last = source.global_column(tile.first_column + column + RUN - 1);
            if (first % RUN == 0 && last == first + RUN - 1) {
                const uint4 bits = source.philox.words(first / RUN, position, sample, step);
                UNROLLED_FOR(i, 4) words[i] = word_of(bits, i);
                continue;
            }
            ROLLED for (int i = 0; i < RUN; ++i) {
                const u32 global = source.global_column(tile.first_column + column + i);
                const uint4 bits = source.philox.words(global / RUN, position, sample, step);
                reinterpret_cast<u8*>(words)[i] = word_of(bits, global % RUN / 4) >> global % 4 * 8;
            }
        }
    }

    DEVICE static u32 word_of(uint4 bits, u32 index) {
        return index == 0 ? bits.x : index == 1 ? bits.y : index == 2 ? bits.z : bits.w;
    }
};

// A thread's values. The lanes of a warp have consecutive lines, which are rows if `IS_ROWWISE` and else columns.
template <bool IS_ROWWISE>
struct ThreadValues {
    static constexpr int LINES = IS_ROWWISE ? FP4_TILE_ROWS : FP4_TILE_COLUMNS;
    // Where the first value lies in the tile.
    const u32 row = IS_ROWWISE ? threadIdx.x % LINES : threadIdx.x / LINES * THREAD_VALUES;
    const u32 column = IS_ROWWISE ? threadIdx.x / LINES * THREAD_VALUES : threadIdx.x % LINES;
    float at[THREAD_VALUES];

    DEVICE explicit ThreadValues(const StagedFp4Tile& staged) {
        UNROLLED_FOR(i, THREAD_VALUES)
            at[i] = IS_ROWWISE ? staged.values[row][column + i] : staged.values[row + i][column];
    }

    DEVICE u32 random_byte(const StagedFp4Tile& staged, int i) const {
        return reinterpret_cast<const u8*>(staged.random[IS_ROWWISE ? row : row + i])[IS_ROWWISE ? column + i : column];
    }

    // The fast Walsh-Hadamard transform of both runs, in the CPU's order.
    DEVICE void transform(i64 dtype) {
        UNROLLED_FOR(i, THREAD_VALUES) at[i] = __fmul_rn(at[i], HADAMARD_SIGNS >> i % RUN & 1 ? -0.25f : 0.25f);
        UNROLLED_FOR(level, 4)
            UNROLLED_FOR(low, THREAD_VALUES) {
                if (low >> level & 1) continue;
                const float first = at[low];
                const float second = at[low | 1 << level];
                at[low] = first + second;
                at[low | 1 << level] = first - second;
            }
        if (dtype == BF16)
            UNROLLED_FOR(i, THREAD_VALUES) at[i] = rounded(at[i], BF16);
    }

    // NaN and infinity count as `otherwise`.
    DEVICE float amax_of_run(int run, float otherwise) const {
        float amax = 0;
        UNROLLED_FOR(i, RUN) amax = fmaxf(amax, finite_magnitude(at[RUN * run + i], otherwise));
        return amax;
    }

    // Magnitudes order as their bits do, and an integer maximum gives the same result in any order.
    DEVICE void raise_amax(Array amaxes, i64 group) const {
        const float amax = lanes_max(fmaxf(amax_of_run(0, 0), amax_of_run(1, 0)));
        if (threadIdx.x % 32 == 0) atomicMax(amaxes.as<u32>() + group, __float_as_uint(amax));
    }
};

KERNEL(FP4_THREADS, measure_fp4, MeasureFp4) {
    __shared__ StagedFp4Tile staged;
    const Fp4Tile tile(params.input);
    if (tile.length == 0) return;
    staged.load(params.input, tile);
    __syncthreads();
    ThreadValues<false> values(staged);
    values.raise_amax(params.amaxes, tile.group);
    if (!params.hadamard_amaxes) return;
    values.transform(params.input.values.dtype);
    values.raise_amax(params.hadamard_amaxes, tile.group);
}

// The scale of a block. Its amax is infinite if any of its values is not finite.
struct Fp4Scale {
    u32 byte;
    // What the values are multiplied by.
    float factor;

    DEVICE Fp4Scale(const CastFp4& params, float tensor_scale, float amax) {
        const bool is_finite = amax < infinity();
        if (params.scale_dtype == E4M3) {
            const Codec codec(E4M3);
            byte = is_finite ? codec.encode(amax, __fmul_rn(tensor_scale, 1 / LARGEST_E2M1)) : 0x7f;
            factor = fminf(1 / __fmul_rn(codec.decode(byte), 1 / tensor_scale), LARGEST_F32);
        } else {
            const u32 exact = __float_as_uint(amax * (1 / LARGEST_E2M1));
            const u32 rounded_up = exact > 0x400000 ? (exact + 0x7fffff) >> 23 : 0;
            const u32 rounded_down = max(__float_as_uint(amax) >> 23, 2u) - 2;
            byte = !is_finite ? 0xff : params.rounds_scales_down ? rounded_down : rounded_up;
            factor = __uint_as_float((254 - byte) << 23);
        }
        if (!is_finite) factor = not_a_number();
    }
};

// The codes of a run, the first in the lowest bits, with its scale.
struct EncodedRun {
    u64 codes;
    u32 scale;
};

// Stores a run of `row` of the tile's part, which starts at `column`.
DEVICE void store_run_of_row(const CastFp4& params, const Fp4Tile& tile, u32 row, u32 column, EncodedRun run) {
    const Fp4Pass& pass = params.rowwise;
    const u32 columns = params.input.columns;
    const u32 block_length = params.input.block_length;
    if (row >= tile.length || column >= columns) return;

    const i64 input_row = tile.input_row(row);
    const u32 row_bytes = (columns + 1) / 2;
    UNROLLED_FOR(half, 2) {
        const u32 byte = column / 2 + 4 * half;
        pass.codes.store_bytes(input_row * row_bytes + byte, count_within(i64(row_bytes) - byte, 4),
                               run.codes >> 32 * half);
    }

    if (column % block_length) return;
    const u32 block = column / block_length;
    const u32 blocks = (columns + block_length - 1) / block_length;
    if (!params.has_square_tiles) pass.scales.as<u8>()[input_row * blocks + block] = run.scale;
    else if (row % block_length == 0)
        pass.scales.as<u8>()[i64(tile.first_block + row / block_length) * blocks + block] = run.scale;
    if (pass.swizzled_scales)
        pass.swizzled_scales.as<u8>()[swizzled_scale_index(input_row, block, pass.blocks_per_line)] = run.scale;
}

// Stores a run of `column`, which starts at `row` of the tile's part. The whole warp must call it.
DEVICE void store_run_of_column(const CastFp4& params, const Fp4Tile& tile, u32 row, u32 column, EncodedRun run) {
    const Fp4Pass& pass = params.columnwise;
    const u32 columns = params.input.columns;
    const u32 block_length = params.input.block_length;
    const u32 stored_rows =
        pass.is_padded ? (tile.length + block_length - 1) / block_length * block_length : tile.length;
    if (row >= stored_rows) return;
    const i64 output_row = (pass.is_padded ? i64(tile.first_block) * block_length : tile.first_input_row) + row;

    // Two lanes share each byte, and take turns to store them.
    const u64 neighbour = __shfl_xor_sync(ALL_LANES, run.codes, 1);
    const u64 low = column % 2 ? neighbour : run.codes;
    const u64 high = column % 2 ? run.codes : neighbour;
    const u32 row_bytes = (columns + 1) / 2;
    if (pass.codes && column / 2 < row_bytes) ROLLED
        for (u32 i = column % 2; i < min(stored_rows - row, u32(RUN)); i += 2)
            pass.codes.as<u8>()[(output_row + i) * row_bytes + column / 2] = (low >> 4 * i & 15) | (high >> 4 * i & 15)
                                                                                                       << 4;
    if (column >= columns) return;
    if (pass.transposed)
        *reinterpret_cast<u64*>(pass.transposed.as<u8>() + column * pass.transposed_row_bytes + output_row / 2) =
            run.codes;

    if (row % block_length) return;
    const u32 block = tile.first_block + row / block_length;
    if (pass.scales) pass.scales.as<u8>()[i64(block) * columns + column] = run.scale;
    if (pass.swizzled_scales)
        pass.swizzled_scales.as<u8>()[swizzled_scale_index(column, block, pass.blocks_per_line)] = run.scale;
}

template <bool IS_ROWWISE>
DEVICE void cast_fp4_pass(const CastFp4& params, const Fp4Tile& tile, const StagedFp4Tile& staged) {
    constexpr float NVFP4_MAX = LARGEST_E2M1 * 448;
    const Fp4Pass& pass = IS_ROWWISE ? params.rowwise : params.columnwise;
    if (!pass.is_wanted) return;
    float tensor_scale = 1;
    if (pass.amaxes) {
        const float amax = pass.amaxes.as<float>()[tile.group];
        if (amax > 0) tensor_scale = fminf(fmaxf(NVFP4_MAX / amax, SMALLEST_NORMAL_F32), LARGEST_F32);
        const bool is_leader = threadIdx.x == 0 && tile.first_column == 0 && tile.first_row == 0 &&
                               (params.input.groups.count || tile.first_input_row == 0);
        if (is_leader && pass.tensor_scales) pass.tensor_scales.as<float>()[tile.group] = 1 / tensor_scale;
    }

    ThreadValues<IS_ROWWISE> values(staged);
    if (!IS_ROWWISE && pass.has_hadamard) values.transform(params.input.values.dtype);
    float amaxes[2] = {values.amax_of_run(0, infinity()), values.amax_of_run(1, infinity())};
    const bool has_long_blocks = params.input.block_length > RUN;
    if (has_long_blocks) amaxes[0] = amaxes[1] = fmaxf(amaxes[0], amaxes[1]);
    if (params.has_square_tiles)
        UNROLLED_FOR(run, 2) amaxes[run] = has_long_blocks ? lanes_max(amaxes[run]) : lanes_max<RUN>(amaxes[run]);

    // Adding zero clears the sign of a zero, as NVFP4's reference does. Adding negative zero changes nothing.
    const float zero = params.scale_dtype == E4M3 ? 0.0f : -0.0f;
    const bool is_stochastic = params.random.is_used;
    UNROLLED_FOR(run, 2) {
        const Fp4Scale scale(params, tensor_scale, amaxes[run]);
        u32 words[2]{};
        UNROLLED_FOR(i, RUN) {
            const float scaled = __fadd_rn(__fmul_rn(values.at[RUN * run + i], scale.factor), zero);
            const u32 random_byte = is_stochastic ? values.random_byte(staged, RUN * run + i) : 0;
            words[i / 8] |= to_e2m1(scaled, is_stochastic, random_byte) << i % 8 * 4;
        }
        const EncodedRun encoded{u64(words[1]) << 32 | words[0], scale.byte};
        const u32 row = tile.first_row + values.row;
        const u32 column = tile.first_column + values.column;
        if (IS_ROWWISE) store_run_of_row(params, tile, row, column + RUN * run, encoded);
        else store_run_of_column(params, tile, row + RUN * run, column, encoded);
    }
}

KERNEL(FP4_THREADS, cast_fp4, CastFp4) {
    __shared__ StagedFp4Tile staged;
    const Fp4Tile tile(params.input);
    if (tile.length == 0) return;
    staged.load(params.input, tile);
    if (params.random.is_used) staged.draw(params.random, tile);
    __syncthreads();
    cast_fp4_pass<true>(params, tile, staged);
    cast_fp4_pass<false>(params, tile, staged);
}
