#include "reductions.cuh"

constexpr int MOST_AMAXES = 160, MOST_UPDATES = 70;

struct AmaxEntry {
    Array amax;
    i64 slot;
};

// The output starts at zero.
struct Largest {
    Array output;
    i64 count;
    AmaxEntry entries[MOST_AMAXES];
};

KERNEL(MOST_AMAXES, largest_of_each, Largest) {
    if (threadIdx.x < a.count)
        atomicMax(a.output.as<u32>() + a.entries[threadIdx.x].slot, *a.entries[threadIdx.x].amax.as<u32>());
}

struct HistoryEntry {
    Array before, after;
    i64 length_before, length, most_recent;
};

struct Updates {
    Array amaxes;
    HistoryEntry entries[MOST_UPDATES];
};

// A block takes one history.
KERNEL(256, update, Updates) {
    const auto& entry = a.entries[blockIdx.x];
    float amax = a.amaxes.as<float>()[blockIdx.x], largest = 0;
    auto before = [&](i64 index) {
        return entry.before && index <= entry.length_before ? entry.before.as<float>()[index] : 0;
    };
    ROLLED for (i64 index = 1 + threadIdx.x; index <= entry.length; index += 256) {
        float value = amax == 0 ? before(index) : index == 1 ? amax : before(index - 1);
        entry.after.as<float>()[index] = value;
        largest = fmaxf(largest, value);
    }
    largest = block_max(largest);
    if (threadIdx.x == 0) *entry.after.as<float>() = amax == 0 ? before(0) : entry.most_recent ? amax : largest;
}
