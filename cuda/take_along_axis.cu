// Picking elements along one axis by their indices, and the backward pass, which uses no atomics.
#include "block_row.cuh"

// Indices of [outer, count, inner] into the middle axis of a tensor of [outer, length, inner].
struct AxisIndices {
    Array indices;
    i64 count;
    i64 length;
    i64 inner;
    Fault fault;

    // The index at `position`. If that is out of range, it raises a fault and returns `length`.
    DEVICE i64 at(i64 position) const {
        const i64 index = indices.as<int>()[position];
        if (0 <= index && index < length) return index;
        fault.raise(Fault::INDEX, index, position, length);
        return length;
    }
};

struct TakeAlongAxis {
    Array input;
    AxisIndices lookup;
    Array output;
    i64 elements;
    // Elements are copied as bits, so they may have any type.
    i64 element_bytes;
};

KERNEL(256, take_along_axis, TakeAlongAxis) {
    const AxisIndices& lookup = params.lookup;
    ROLLED for (i64 position = thread_in_grid(); position < params.elements; position += threads_in_grid()) {
        const i64 outer = position / (lookup.count * lookup.inner);
        const i64 index = lookup.at(position);
        const i64 source = (outer * lookup.length + index) * lookup.inner + position % lookup.inner;
        auto copy = [&](auto zero) {
            using Bits = decltype(zero);
            params.output.as<Bits>()[position] = index < lookup.length ? params.input.as<Bits>()[source] : zero;
        };
        if (params.element_bytes == 4) copy(u32{});
        else if (params.element_bytes == 2) copy(u16{});
        else copy(u8{});
    }
}

struct AddAlongAxis {
    Array terms;
    AxisIndices lookup;
    // A u64 for each term, for the sort.
    Array keys;
    // It must start as zeros.
    Array sums;
};

// A block takes one outer and inner position. It sorts the terms by their indices, and then the thread that has the
// first term of an index sums them all, in their order.
KERNEL(256, add_along_axis, AddAlongAxis) {
    const AxisIndices& lookup = params.lookup;
    const i64 outer = blockIdx.x / lookup.inner;
    const i64 column = blockIdx.x % lookup.inner;
    auto position_of = [&](u32 term) { return (outer * lookup.count + term) * lookup.inner + column; };

    u64* keys = params.keys.as<u64>() + blockIdx.x * lookup.count;
    ROLLED for (u32 term = threadIdx.x; term < lookup.count; term += blockDim.x)
        keys[term] = u64(lookup.at(position_of(term))) << 32 | term;
    block_sort(keys, lookup.count);

    ROLLED for (u32 first = threadIdx.x; first < lookup.count; first += blockDim.x) {
        const i64 index = keys[first] >> 32;
        if (index == lookup.length || (first > 0 && keys[first - 1] >> 32 == index)) continue;
        float sum = 0;
        ROLLED for (u32 next = first; next < lookup.count && keys[next] >> 32 == index; ++next)
            sum += params.terms.get(position_of(u32(keys[next])));
        params.sums.set((outer * lookup.length + index) * lookup.inner + column, sum);
    }
}
