#include "array.cuh"

struct NextStep {
    Array step, next;
};

KERNEL(1, next_step, NextStep) { *a.next.as<u32>() = *a.step.as<u32>() + 1; }
