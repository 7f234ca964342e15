// The step counter of the random stream. It advances on the GPU, so that each replay of a graph draws new numbers.
#include "array.cuh"

struct NextStep {
    Array step;
    Array next_step;
};

KERNEL(1, next_step, NextStep) { *params.next_step.as<u32>() = *params.step.as<u32>() + 1; }
