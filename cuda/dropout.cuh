// residual + drop_path(dropout(input)). src/kernels/dropout/mod.rs says which random bits each element takes.
#pragma once
#include "emit.cuh"
#include "tokens.cuh"

struct Dropout {
    Emit emit;
    Array input;
    // Optional.
    Array residual;
    PhiloxState philox;
    DropoutRate element_dropout;
    // Stochastic depth, which drops a whole sample or packed document.
    DropoutRate path_dropout;
    Tokens tokens;
    // Where this rank's columns start among all ranks'.
    i64 first_column;
    Documents documents;

    // What stochastic depth multiplies a token by.
    DEVICE float path_factor(i64 sample, i64 position, u32 step) const {
        if (!path_dropout.threshold) return path_dropout.keep_scale;
        const i64 document = max(documents.count_started(position) - 1, 0ll);
        return path_dropout.factor(philox.decision(~0u, 0, sample + document, step, 0));
    }
};
