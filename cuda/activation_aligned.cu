// Activations of aligned bf16 or f16 tensors and their gradients, with a fused cast.
#include "activation_pass.cuh"
#include "aligned.cuh"

template <Type TYPE>
DEVICE void activate(const ActivationPass& params) {
    const Formula& formula = params.formula;
    const bool is_gated = formula.gated;
    const bool is_backward = bool(params.grad_output);
    const TileBuffer gates{0};
    const TileBuffer linears{1};
    const TileBuffer gradients{is_gated ? 2 : 1};

    const ChunkPosition position(params.emit.rows, params.width);
    const i64 stride = is_gated ? 2 * params.width : params.width;
    position.start_loading(gates, params.input, stride);
    if (is_gated) position.start_loading(linears, params.input, stride, params.width);
    if (is_backward) position.start_loading(gradients, params.grad_output, params.width);
    wait_for_loads();

    ROLLED for (int row = 0; row < position.count; ++row) {
        const ChunkValues x = widen_chunk<TYPE>(gates[row]);
        ChunkValues result;
        if (!is_backward) {
            formula.with_constant_curve([&](int curve) {
                UNROLLED_FOR(i, 8) result.at[i] = formula.at(curve, x.at[i]).x;
            });
            if (is_gated) {
                const ChunkValues linear = widen_chunk<TYPE>(linears[row]);
                UNROLLED_FOR(i, 8) result.at[i] *= formula.factor(linear.at[i]);
            }
        } else {
            float2 curves[8];
            formula.with_constant_curve([&](int curve) {
                UNROLLED_FOR(i, 8) curves[i] = formula.at(curve, x.at[i]);
            });
            const ChunkValues dy = widen_chunk<TYPE>(gradients[row]);
            UNROLLED_FOR(i, 8) result.at[i] = dy.at[i] * curves[i].y;
            if (is_gated) {
                ChunkValues linear = widen_chunk<TYPE>(linears[row]);
                // An input that was clamped has no gradient.
                UNROLLED_FOR(i, 8) {
                    result.at[i] = x.at[i] > formula.limit ? 0 : result.at[i] * formula.factor(linear.at[i]);
                    linear.at[i] = fabsf(linear.at[i]) > formula.limit ? 0 : dy.at[i] * curves[i].x;
                }
                linears[row] = narrow_chunk<TYPE>(linear);
            }
        }
        gates[row] = narrow_chunk<TYPE>(result);
    }
    // A gated backward pass has two results: the gradients of the gate and of the linear half.
    emit_buffers<TYPE>(params.emit, position, is_gated && is_backward ? 2 : 1);
}

#define ACTIVATION_KERNEL(name, dtype) \
    KERNEL(TILE_THREADS, activation_##name, ActivationPass) { activate<dtype>(params); }
FOR_EACH_16_BIT_TYPE(ACTIVATION_KERNEL)
