// The cast of an aligned bf16 or f16 tensor, with every other output of an Emit.
#include "aligned.cuh"

struct ConvertAligned {
    Emit emit;
    Array input;
};

template <Type TYPE>
DEVICE void convert(const ConvertAligned& params) {
    const ChunkPosition position(params.emit.rows, params.emit.columns);
    position.start_loading({0}, params.input, params.emit.columns);
    Emitter emitter(params.emit);
    wait_for_loads();
    AlignedTile<TYPE>{params.emit, position, {0}, TileScratch::in_buffer(1)}.write_outputs(emitter);
    emitter.finish();
}

#define CONVERT_KERNEL(name, dtype) \
    KERNEL(TILE_THREADS, convert_##name, ConvertAligned) { convert<dtype>(params); }
FOR_EACH_16_BIT_TYPE(CONVERT_KERNEL)
