// The amax histories of delayed scaling. src/kernels/scales/mod.rs describes their layout.
#include "reductions.cuh"

// The entries of one launch. They must fit the 4 KiB of a kernel's argument.
constexpr int MAX_AMAXES = 160;
constexpr int MAX_HISTORIES = 56;

struct AmaxEntry {
    // An f32 scalar.
    Array amax;
    i64 output_index;
};

struct ReduceAmaxes {
    // It starts at zero.
    Array output;
    i64 count;
    AmaxEntry entries[MAX_AMAXES];
};

// A thread takes an entry. Floats that are not negative order as their bits do.
KERNEL(MAX_AMAXES, largest_of_each, ReduceAmaxes) {
    if (threadIdx.x < params.count)
        atomicMax(params.output.as<u32>() + params.entries[threadIdx.x].output_index,
                  *params.entries[threadIdx.x].amax.as<u32>());
}

struct HistoryEntry {
    // This step's amax, as an f32 scalar. Zero leaves the history as it was.
    Array amax;
    // Absent before the first step.
    Array old_history;
    Array new_history;
    // How many past steps each holds.
    i64 old_length;
    i64 new_length;
    // Whether the next scale comes from the most recent amax. Otherwise it comes from the largest in the history.
    bool wants_most_recent;
};

struct UpdateHistories {
    HistoryEntry entries[MAX_HISTORIES];
};

// A block takes one history.
KERNEL(256, update, UpdateHistories) {
    const HistoryEntry& entry = params.entries[blockIdx.x];
    const float amax = *entry.amax.as<float>();
    auto old = [&](i64 index) {
        return entry.old_history && index <= entry.old_length ? entry.old_history.as<float>()[index] : 0;
    };
    float largest = 0;
    ROLLED for (i64 index = 1 + threadIdx.x; index <= entry.new_length; index += 256) {
        float value = amax == 0 ? old(index) : index == 1 ? amax : old(index - 1);
        entry.new_history.as<float>()[index] = value;
        largest = fmaxf(largest, value);
    }
    largest = block_max(largest);
    if (threadIdx.x == 0)
        *entry.new_history.as<float>() = amax == 0 ? old(0) : entry.wants_most_recent ? amax : largest;
}
