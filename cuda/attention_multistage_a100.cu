// The multistage attention's forward kernels for wide heads on an A100. Each warp has two row tiles.
//
// With one, an A100 would spend as long reading shared memory as multiplying. It also has the shared memory for two
// such blocks, so that one's softmax overlaps the other's products.
#include "attention_multistage_forward.cuh"

HIGH_REGISTER_KERNEL(128, multistage_outputs_bfloat16_128, Attention) {
    attention_forward<KernelShape<BF16, 128, /*WARPS=*/4>>(params);
}

HIGH_REGISTER_KERNEL(128, multistage_outputs_float16_128, Attention) {
    attention_forward<KernelShape<F16, 128, /*WARPS=*/4>>(params);
}
