// The groups of a grouped GEMM or cast: consecutive ranges of a matrix's rows, whose lengths only the GPU knows.
#pragma once
#include "fp8.cuh"

// The same tensor from this many elements on.
DEVICE Array shifted(Array array, i64 elements) {
    int size = array.dtype == F32 || array.dtype == I32 ? 4 : array.dtype == BF16 || array.dtype == F16 ? 2 : 1;
    return {array.data ? array.data + elements * size : nullptr, array.dtype};
}

struct Group {
    i64 index;
    // Its rows.
    i64 start;
    i64 length;

    // A row tile is `height` rows tall. Row tiles restart at each group, and this is the number of its first.
    // Leaving one spare row tile per group makes that number independent of the other groups' lengths.
    DEVICE i64 first_row_tile(i64 height) const { return height == 1 ? start : start / height + index; }

    // This group's rows and scales, out of a matrix that holds every group.
    DEVICE Matrix slice(Matrix matrix) const {
        matrix.values = shifted(matrix.values, start * matrix.columns);
        matrix.rows = length;
        matrix.scales =
            shifted(matrix.scales, matrix.tile_rows ? first_row_tile(matrix.tile_rows) * matrix.scales_per_row : index);
        return matrix;
    }
};

struct Groups {
    // count + 1 values of I32, which must rise from zero to `rows`.
    Array offsets;
    i64 count;
    i64 rows;
    Fault fault;

    // Invalid offsets raise a fault, and give an empty group.
    DEVICE Group at(i64 index) const {
        i64 start = offsets.as<int>()[index];
        i64 end = offsets.as<int>()[index + 1];
        bool is_valid = 0 <= start && start <= end && end <= rows && (index > 0 || start == 0) &&
                        (index + 1 < count || end == rows);
        if (!is_valid) fault.raise(Fault::GROUPS, end, index + 1, rows);
        return {index, is_valid ? start : 0, is_valid ? end - start : 0};
    }

    // The group that has this row tile, or an empty one if the row tile is spare.
    DEVICE Group with_row_tile(i64 row_tile, int height) const {
        ROLLED for (i64 index = 0; index < count; ++index) {
            Group group = at(index);
            i64 row_tile_in_group = row_tile - group.first_row_tile(height);
            if (row_tile_in_group >= 0 && row_tile_in_group * height < group.length) return group;
        }
        return {};
    }
};

// A matrix's rows, divided into groups, or else into weights of equal size.
struct RowParts {
    // Their count is zero if there are none.
    Groups groups;
    i64 rows_per_weight;

    struct Tile {
        // Past the last weight, it starts outside the matrix.
        Group part;
        // Counted within the part.
        u32 first_row;
    };

    // Row tiles of this `height` restart at each part.
    DEVICE Tile find_tile(u32 row_tile, int height) const {
        if (groups.count) {
            const Group group = groups.with_row_tile(row_tile, height);
            return {group, u32(row_tile - group.first_row_tile(height)) * height};
        }
        const u32 tiles_per_weight = (rows_per_weight + height - 1) / height;
        const i64 index = row_tile / tiles_per_weight;
        return {{index, index * rows_per_weight, rows_per_weight}, row_tile % tiles_per_weight * height};
    }
};
