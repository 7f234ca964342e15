// The multistage attention's forward kernels for every GPU.
#include "attention_multistage_forward.cuh"

HIGH_REGISTER_KERNEL(128, multistage_outputs_bfloat16_64, Attention) {
    attention_forward<KernelShape<BF16, 64, /*WARPS=*/4>>(params);
}

HIGH_REGISTER_KERNEL(128, multistage_outputs_float16_64, Attention) {
    attention_forward<KernelShape<F16, 64, /*WARPS=*/4>>(params);
}

HIGH_REGISTER_KERNEL(256, multistage_outputs_bfloat16_128, Attention) {
    attention_forward<KernelShape<BF16, 128, /*WARPS=*/8>>(params);
}

HIGH_REGISTER_KERNEL(256, multistage_outputs_float16_128, Attention) {
    attention_forward<KernelShape<F16, 128, /*WARPS=*/8>>(params);
}

// Under a soft cap every head is padded to 128.
HIGH_REGISTER_KERNEL(256, multistage_outputs_bfloat16_128_capped, Attention) {
    attention_forward<KernelShape<BF16, 128, /*WARPS=*/8, /*IS_CAPPED=*/true>>(params);
}

HIGH_REGISTER_KERNEL(256, multistage_outputs_float16_128_capped, Attention) {
    attention_forward<KernelShape<F16, 128, /*WARPS=*/8, /*IS_CAPPED=*/true>>(params);
}
