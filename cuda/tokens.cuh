// Which token a row holds, and the random numbers that belong to it.
#pragma once
#include "array.cuh"

struct Tokens {
    i64 length, inner, first_position, first_sample;

    DEVICE i64 position(i64 row) const { return first_position + row / inner % length; }
    DEVICE i64 sample(i64 row) const { return first_sample + row / inner / length * inner + row % inner; }
};

// The I32 offsets of packed documents.
struct Documents {
    Array offsets;
    i64 count;

    // How many offsets are at or before `position`.
    DEVICE i64 started(i64 position) const {
        i64 low = 0, high = count;
        while (low < high) {
            i64 middle = (low + high) / 2;
            if (offsets.as<u32>()[middle] <= position) low = middle + 1;
            else high = middle;
        }
        return low;
    }
};

// Philox4x32-10, with the step as the counter's last word.
struct Draw {
    u64 key;
    Array step;

    DEVICE u32 read_step() const { return step ? *step.as<u32>() : 0; }

    DEVICE uint4 words(u32 a, u32 b, u32 c, u32 d) const {
        u32 low_key = key, high_key = key >> 32;
        EACH(round, 10) {
            u64 first = u64(a) * 0xd2511f53, second = u64(c) * 0xcd9e8d57;
            a = u32(second >> 32) ^ b ^ low_key, b = second, c = u32(first >> 32) ^ d ^ high_key, d = first;
            low_key += 0x9e3779b9, high_key += 0xbb67ae85;
        }
        return {a, b, c, d};
    }

    // One of the eight 16-bit halves of a counter's words.
    DEVICE static u32 decision(uint4 all, u32 which) {
        return (which < 2 ? all.x : which < 4 ? all.y : which < 6 ? all.z : all.w) >> which % 2 * 16 & 0xffff;
    }

    DEVICE u32 decision(u32 a, u32 b, u32 c, u32 d, u32 which) const { return decision(words(a, b, c, d), which); }
};

struct Chance {
    i64 threshold;
    Real kept;

    DEVICE float factor(u32 decision) const { return decision < threshold ? 0.0f : kept.value; }
};
