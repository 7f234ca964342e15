// What all GEMM kernels take, and their epilogue.
#pragma once
#include "fp8.cuh"

// Its "lines" are the output's rows on the left, and its columns on the right.
struct Factor {
    Matrix matrix;
    // Whether the sum runs along the matrix's rows.
    i64 rowwise;
};

struct Gemm {
    Factor left, right;
    i64 rows, columns, depth;
    Array output, earlier, addend, bias, residual;

    DEVICE void finish(i64 row, i64 column, int most, Quad sums) const {
        int count = row < rows ? clamped(columns - column, most) : 0;
        i64 index = row * columns + column;
        ROLLED for (int term = 0; term < 4; ++term) {
            Array array = term == 0 ? earlier : term == 1 ? addend : term == 2 ? bias : residual;
            if (!array) continue;
            Quad values = array.load(term == 2 ? column : index, count);
            EACH(i, 4) sums.at[i] = (term == 3 ? rounded(sums.at[i], output.type) : sums.at[i]) + values.at[i];
        }
        output.store(index, count, sums);
    }

    // The first row and column of this block's square tile. Blocks go down eight tiles at a time, to share them in L2.
    DEVICE longlong2 corner(int size) const {
        u32 down = (rows + size - 1) / size, across = (columns + size - 1) / size;
        u32 first = blockIdx.x / across / 8 * 8, within = blockIdx.x - first * across, height = min(down - first, 8u);
        return {i64(first + within % height) * size, i64(within / height) * size};
    }
};
