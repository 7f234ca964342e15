// Reductions in a fixed order: along an axis, across tensors, and to the global norm for gradient clipping.
#include "reductions.cuh"

// output[outer, inner] = factor * the sum of input[outer, length, inner] over `length`
struct SumAxis {
    Array input;
    Array output;
    i64 length;
    i64 inner;
    float factor;
};

// A block takes 32 columns of one outer index. If there is only one column, all its threads share that.
KERNEL(256, sum_axis, SumAxis) {
    u32 block_columns = params.inner == 1 ? 1 : 32;
    u32 blocks_per_row = (params.inner + 31) / 32;
    i64 outer = blockIdx.x / blocks_per_row;
    i64 column = i64(blockIdx.x % blocks_per_row) * 32 + threadIdx.x % block_columns;
    float sum = 0;
    ROLLED for (i64 row = threadIdx.x / block_columns; row < params.length && column < params.inner;
                row += 256 / block_columns) {
        sum += params.input.get((outer * params.length + row) * params.inner + column);
    }
    sum = reduce_across_warps(block_columns == 1 ? lanes_sum(sum) : sum, Add{});
    if (threadIdx.x < block_columns && column < params.inner)
        params.output.set(outer * params.inner + column, sum * params.factor);
}

constexpr int MAX_INPUTS = 8;

// The element-wise sum or maximum of several matrices, over the same range of each one's columns.
struct ReduceTensors {
    // The result of the previous launch, if there are more than MAX_INPUTS inputs in all.
    Array partial_result;
    // [rows, columns]
    Array output;
    i64 rows;
    i64 columns;
    i64 input_columns;
    i64 first_column;
    bool is_max;
    i64 input_count;
    // [rows, input_columns]
    Array inputs[MAX_INPUTS];
};

KERNEL(256, across, ReduceTensors) {
    const i64 quads_per_row = (params.columns + 3) / 4;
    ROLLED for (i64 index = thread_in_grid(); index < params.rows * quads_per_row; index += threads_in_grid()) {
        const i64 row = index / quads_per_row;
        const i64 column = index % quads_per_row * 4;
        const i64 output_index = row * params.columns + column;
        const int count = count_within(params.columns - column, 4);
        Quad total = params.partial_result.load(output_index, params.partial_result ? count : 0);
        ROLLED for (int input = 0; input < params.input_count; ++input) {
            Quad next = params.inputs[input].load(row * params.input_columns + params.first_column + column, count);
            UNROLLED_FOR(i, 4) {
                float old = total.at[i];
                float value = next.at[i];
                if (input == 0 && !params.partial_result) total.at[i] = value;
                else if (!params.is_max) total.at[i] = old + value;
                // Unlike fmaxf, this keeps a NaN.
                else total.at[i] = value > old || value != value ? value : old;
            }
        }
        params.output.store(output_index, count, total);
    }
}

struct AddSquares {
    Array input;
    // An f64 for each block, which the block adds to.
    Array block_sums;
    i64 elements;
};

KERNEL(256, add_squares, AddSquares) {
    double sum = 0;
    ROLLED for (i64 index = 4 * thread_in_grid(); index < params.elements; index += 4 * threads_in_grid()) {
        Quad quad = params.input.load(index, count_within(params.elements - index, 4));
        UNROLLED_FOR(i, 4) sum += double(quad.at[i]) * quad.at[i];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) params.block_sums.as<double>()[blockIdx.x] += sum;
}

struct RootOfSum {
    Array block_sums;
    Array output;
    i64 count;
};

KERNEL(256, root_of_sum, RootOfSum) {
    double sum = 0;
    ROLLED for (i64 index = threadIdx.x; index < params.count; index += 256)
        sum += params.block_sums.as<double>()[index];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *params.output.as<float>() = sqrt(sum);
}

struct ClippingFactor {
    Array norm;
    Array output;
    float max_norm;
};

KERNEL(1, clipping_factor, ClippingFactor) {
    float norm = *params.norm.as<float>();
    *params.output.as<float>() = norm > params.max_norm && norm < infinity() ? params.max_norm / norm : 1;
}
