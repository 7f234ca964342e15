// Copies an operand's block scales into the layout that a GEMM wants, if its cast has not written that one.
#include "fp8.cuh"
#include "swizzled_scales.cuh"

struct ArrangeScales {
    // As in src/kernels/quantize/scale_layouts.rs.
    enum Arrangement { SWIZZLED, LINES_CONTIGUOUS, BLOCKS_CONTIGUOUS };

    Array input;
    // In `input`, the elements from the scales of one tile of lines to the next, and from one block along k to the
    // next.
    i64 line_stride;
    i64 block_stride;
    // The lines of the output that repeat one line of the input.
    i64 repeats;
    // The output's sizes, without and with their padding.
    i64 lines;
    i64 blocks;
    i64 padded_lines;
    i64 padded_blocks;
    i64 arrangement;
    Array output;
};

KERNEL(256, arrange_scales, ArrangeScales) {
    const i64 line = thread_in_grid() % params.padded_lines;
    const i64 block = thread_in_grid() / params.padded_lines;
    if (block >= params.padded_blocks) return;
    const bool is_inside = line < params.lines && block < params.blocks;
    const i64 source = line / params.repeats * params.line_stride + block * params.block_stride;
    if (params.arrangement == ArrangeScales::SWIZZLED) {
        params.output.as<u8>()[swizzled_scale_index(line, block, params.blocks)] =
            is_inside ? params.input.as<u8>()[source] : 0;
    } else {
        const i64 index = params.arrangement == ArrangeScales::LINES_CONTIGUOUS ? thread_in_grid()
                                                                                : line * params.padded_blocks + block;
        params.output.as<float>()[index] = is_inside ? params.input.as<float>()[source] : 0;
    }
}

// cuBLASLt has no place for NVFP4's tensor scales, so their product becomes its alpha. It then reads beta here too.
struct AlphaAndBeta {
    Array a_scale;
    Array b_scale;
    Real beta;
    // Eight floats. Alpha is the first and beta the fifth, so that both are aligned to 16 bytes.
    Array output;
};

KERNEL(32, alpha_and_beta, AlphaAndBeta) {
    params.output.as<float>()[0] = *params.a_scale.as<float>() * *params.b_scale.as<float>();
    params.output.as<float>()[4] = params.beta;
}
