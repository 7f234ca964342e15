#include "array.cuh"

constexpr int AXES = 5, MOST_PIECES = 4;

// Axes are listed from the last, and strides count units of `unit` bytes.
struct Piece {
    u8 *from, *to;
    i64 unit, units, sizes[AXES], from_strides[AXES], to_strides[AXES];
};

struct Copy {
    Piece pieces[MOST_PIECES];
};

KERNEL(256, copy, Copy) {
    const Piece& piece = a.pieces[blockIdx.y];
    ROLLED for (i64 index = thread_in_grid(); index < piece.units; index += threads_in_grid()) {
        i64 from = 0, to = 0, rest = index;
        EACH(axis, AXES)
            if (rest) {
                i64 at = rest % piece.sizes[axis];
                from += at * piece.from_strides[axis], to += at * piece.to_strides[axis], rest /= piece.sizes[axis];
            }
        if (piece.unit == 16) reinterpret_cast<uint4*>(piece.to)[to] = reinterpret_cast<uint4*>(piece.from)[from];
        else if (piece.unit == 4) reinterpret_cast<u32*>(piece.to)[to] = reinterpret_cast<u32*>(piece.from)[from];
        else piece.to[to] = piece.from[from];
    }
}
