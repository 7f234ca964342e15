// Writes the transpose of a slab of FP8 codes, 128 rows by 128 bytes, from swizzled shared memory to global memory.
#pragma once
#include "hopper.cuh"

// Where a slab's transpose goes.
struct TransposedSlab {
    // The place of its first code, which must be 16-byte aligned like `row_bytes`.
    u8* first_code;
    i64 row_bytes;
    // The rows and columns of the slab that are written. `rows` is rounded up to a multiple of 16.
    int rows;
    int columns;

    // One warp writes a quarter of the slab's columns: those of chunks `quarter` and `quarter + 4`.
    //
    // ldmatrix transposes only pairs of bytes, which gives a lane two rows by two columns of each matrix. The rows are
    // dealt to eight matrices so that a lane gets 16 consecutive ones, its neighbour the 16 that complete a sector, and
    // the eight rows of one matrix lie on different banks.
    DEVICE void store_quarter(u32 slab_address, int quarter) const {
        const int lane = reread_lane();
        // Row `lane % 8` of matrix `lane / 8` goes to the lanes whose index modulo 4 is `receiver`.
        const int receiver = lane % 8 / 2;
        const int source_row = 16 * (receiver % 2) + 2 * (lane / 8 ^ receiver % 2) + lane % 2;
        const int source_chunk = quarter + 4 * (receiver / 2);
        const u32 source = slab_address + source_row * ROW_BYTES + 16 * (source_chunk ^ source_row % 8);

        const int row = 16 * (lane % 2);
        const int column = 16 * (quarter + 4 * (lane % 4 / 2)) + 2 * (lane / 4);
        // Odd lanes got each two matrices in the opposite order.
        const u32 even_column_bytes = lane % 2 ? 0x2064 : 0x6420;
        u8* const destination = first_code + column * row_bytes + row;
        UNROLLED_FOR(step, 4) {
            const Fragment first = ldmatrix_x4<true>(source + 32 * step * ROW_BYTES);
            const Fragment second = ldmatrix_x4<true>(source + (32 * step + 8) * ROW_BYTES);
            UNROLLED_FOR(parity, 2) {
                auto word = [&](const u32(&matrices)[2]) {
                    return __byte_perm(matrices[0], matrices[1], even_column_bytes + 0x1111 * parity);
                };
                const uint4 codes{word(first.registers[0]), word(first.registers[1]), word(second.registers[0]),
                                  word(second.registers[1])};
                if (32 * step + row < rows && column < columns)
                    __stwb(reinterpret_cast<uint4*>(destination + parity * row_bytes + 32 * step), codes);
            }
        }
    }
};

// Has this warp start copying `count` rows of 128 bytes, from `first_row` on, into a swizzled tile. What lies past the
// `valid_rows` or the `valid_bytes` of a row becomes zero. Unlike TMA, it can stop at the end of a group.
DEVICE void copy_rows_padded(u32 tile_address, const u8* source, i64 row_bytes, int first_row, int count,
                             int valid_rows, int valid_bytes) {
    const int lane = reread_lane();
    const int chunk = lane % 8;
    ROLLED for (int row = first_row + lane / 8; row < first_row + count; row += 4) {
        const bool is_valid = row < valid_rows && 16 * chunk < valid_bytes;
        cp_async_chunk(tile_address + row * ROW_BYTES + 16 * (chunk ^ row % 8),
                       is_valid ? source + row * row_bytes + 16 * chunk : source, is_valid ? 16 : 0);
    }
}
