// What all GEMM kernels take, and their epilogue.
#pragma once
#include "fp8.cuh"

// Its "lines" are the output's rows on the left, and its columns on the right.
struct Factor {
    Matrix matrix;
    // Whether the sum runs along the matrix's rows.
    i64 rowwise;

    DEVICE bool has_square_tiles() const { return matrix.tile_rows == matrix.tile_columns; }
};

// Tiles go down `band` at a time and then across, so that those that run together share their operands in L2.
DEVICE uint2 place_of_tile(u32 tile, u32 down, u32 across, u32 band) {
    u32 first = tile / across / band * band, within = tile - first * across, height = min(down - first, band);
    return {first + within % height, within / height};
}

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

    // The first row and column of this block's square tile.
    DEVICE longlong2 corner(int size) const {
        uint2 at = place_of_tile(blockIdx.x, (rows + size - 1) / size, (columns + size - 1) / size, 8);
        return {i64(at.x) * size, i64(at.y) * size};
    }
};
