// The argument of the activation kernels. A gated activation's input rows are [gate | linear].
#pragma once
#include "activation.cuh"
#include "emit.cuh"

// One kernel serves both passes, since they differ only in their last step.
struct ActivationPass {
    Emit emit;
    Array input;
    // Absent in the forward pass.
    Array grad_output;
    // The columns of the forward pass's output.
    i64 width;
    Formula formula;
};
