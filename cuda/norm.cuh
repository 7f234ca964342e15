// The arguments of the norm kernels.
#pragma once
#include "emit.cuh"

// What the forward pass saves of a row. Measuring from an origin keeps precision when the mean is large.
struct alignas(16) RowStatistics {
    // These two are zero unless the norm subtracts the mean. The origin is the row's first element in the aligned
    // kernels, whose 16-bit outputs hide its rounding, and the rounded mean in the others.
    float origin;
    float mean_offset;
    float inverse_std;
    float padding;

    DEVICE float normalize(float x) const { return (x - origin - mean_offset) * inverse_std; }
};

// What both passes know of the norm.
struct NormSettings {
    // Absent for L2 normalisation.
    Array gamma;
    // One for a zero-centred gamma or an absent one, and otherwise zero.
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
    // Only for the aligned kernels.
    i64 threads_per_row;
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
    // Only for the aligned kernels.
    i64 threads_per_row;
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
