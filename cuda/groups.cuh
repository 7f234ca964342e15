// Consecutive runs of a matrix's rows, whose lengths only the device knows.
#pragma once
#include "fp8.cuh"

DEVICE Array shifted(Array array, i64 elements) {
    int size = array.type == F32 || array.type == I32 ? 4 : array.type == BF16 || array.type == F16 ? 2 : 1;
    return {array.data ? array.data + elements * size : nullptr, array.type};
}

struct Group {
    i64 index, start, length;

    // Its first among all groups' bands of `height` rows. A spare band for each group keeps them apart.
    DEVICE i64 first_band(i64 height) const { return height == 1 ? start : start / height + index; }

    DEVICE Matrix of(Matrix all) const {
        all.values = shifted(all.values, start * all.columns), all.rows = length;
        all.scales = shifted(all.scales, all.tile_rows ? first_band(all.tile_rows) * all.scales_per_row : index);
        return all;
    }
};

struct Groups {
    Array offsets;
    i64 count, rows;
    Fault fault;

    // It is empty after a fault.
    DEVICE Group at(i64 index) const {
        i64 start = offsets.as<int>()[index], end = offsets.as<int>()[index + 1];
        bool valid = 0 <= start && start <= end && end <= rows && (index > 0 || start == 0) &&
                     (index + 1 < count || end == rows);
        if (!valid) fault.raise(Fault::GROUPS, end, index + 1, rows);
        return {index, valid ? start : 0, valid ? end - start : 0};
    }

    // The group that has this band, or an empty one if the band is spare.
    DEVICE Group with_band(i64 band, int height) const {
        ROLLED for (i64 index = 0; index < count; ++index) {
            Group group = at(index);
            i64 within = band - group.first_band(height);
            if (within >= 0 && within * height < group.length) return group;
        }
        return {};
    }
};
