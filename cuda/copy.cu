// Strided copies of any element type, for concatenating, splitting and transposing.
#include "array.cuh"

constexpr int COPY_AXES = 5;
constexpr int MAX_COPIES = 4;

struct StridedCopy {
    u8* from;
    u8* to;
    // A thread moves one word of 16, 4, 2 or 1 bytes at a time.
    i64 word_bytes;
    i64 words;
    // The axes are listed from the innermost. Strides count words.
    i64 sizes[COPY_AXES];
    i64 from_strides[COPY_AXES];
    i64 to_strides[COPY_AXES];
};

struct CopyBatch {
    StridedCopy copies[MAX_COPIES];
};

// blockIdx.y selects the copy.
KERNEL(256, copy, CopyBatch) {
    const StridedCopy& job = params.copies[blockIdx.y];
    ROLLED for (i64 index = thread_in_grid(); index < job.words; index += threads_in_grid()) {
        i64 from = 0;
        i64 to = 0;
        i64 outer_index = index;
        UNROLLED_FOR(axis, COPY_AXES)
            if (outer_index) {
                i64 coordinate = outer_index % job.sizes[axis];
                from += coordinate * job.from_strides[axis];
                to += coordinate * job.to_strides[axis];
                outer_index /= job.sizes[axis];
            }
        if (job.word_bytes == 16) reinterpret_cast<uint4*>(job.to)[to] = reinterpret_cast<uint4*>(job.from)[from];
        else if (job.word_bytes == 4) reinterpret_cast<u32*>(job.to)[to] = reinterpret_cast<u32*>(job.from)[from];
        else if (job.word_bytes == 2) reinterpret_cast<u16*>(job.to)[to] = reinterpret_cast<u16*>(job.from)[from];
        else job.to[to] = job.from[from];
    }
}
