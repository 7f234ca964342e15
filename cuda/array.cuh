// Tensors as kernels receive them, read and written four elements at a time.
//
// A kernel takes one struct, which its cuda.rs declares with the same name and fields (see src/kernels/cuda/layout.rs).
#pragma once

#define DEVICE __device__ __forceinline__

// ptx/layouts.py defines both of these itself.
#ifndef KERNEL
// Opens a kernel with blocks of up to `threads`, whose argument is called `params`.
#define KERNEL(threads, name, Arguments) \
    extern "C" __global__ void __launch_bounds__(threads, 2) name(const __grid_constant__ Arguments params)
// For kernels that would spill if two blocks had to fit an SM.
#define HIGH_REGISTER_KERNEL(threads, name, Arguments) \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Arguments params)
#endif

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned;
using u16 = unsigned short;
using u8 = unsigned char;

// In the order of Rust's DType.
enum Type { F32, BF16, F16, E4M3, E5M2, E8M0, I32, BOOL, U8, E2M1X2 };

// A float that takes up 8 bytes.
struct alignas(8) Real {
    float value;
    DEVICE operator float() const { return value; }
};

// Four consecutive elements of a row, widened to f32.
struct Quad {
    float at[4];
};

// A loop that is fully unrolled, and a prefix for one that must not be.
#define UNROLLED_FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define ROLLED _Pragma("unroll 1")

DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }
DEVICE int count_within(i64 value, int limit) { return value < 0 ? 0 : value > limit ? limit : int(value); }
DEVICE i64 thread_in_grid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE i64 threads_in_grid() { return i64(gridDim.x) * blockDim.x; }

constexpr float LOG2_E = 1.44269504f;

// These two are one instruction each, and accurate to two units of the last place. Subnormals count as zero.
DEVICE float exp2_approx(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The bf16 or f16 in the low 16 bits, as a float.
DEVICE float widen(u32 bits, int dtype) {
    float half;
    asm("cvt.f32.f16 %0, %1;" : "=f"(half) : "h"(u16(bits)));
    return dtype == BF16 ? __uint_as_float(bits << 16) : half;
}

// Two floats as a pair of bf16 or f16.
DEVICE u32 narrow(float low, float high, int dtype) {
    u32 pair;
    if (dtype == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// The nearest value that `dtype` can hold.
DEVICE float rounded(float value, int dtype) { return dtype == F32 ? value : widen(narrow(value, 0, dtype), dtype); }

// A tensor's memory and element type. An absent tensor has a null pointer, and converts to false.
// Loads and stores take the `count` of elements, up to four, that lie inside the tensor. The others load as zero.
struct Array {
    char* data;
    i64 dtype;

    DEVICE explicit operator bool() const { return data; }

    template <class T>
    DEVICE T* as() const {
        __builtin_assume(__isGlobal(data));
        return reinterpret_cast<T*>(data);
    }

    DEVICE float get(i64 index) const { return dtype == F32 ? as<float>()[index] : widen(as<u16>()[index], dtype); }

    DEVICE void set(i64 index, float value) const {
        if (dtype == F32) as<float>()[index] = value;
        else as<u16>()[index] = narrow(value, 0, dtype);
    }

    // Whether one vector access can move the quad.
    template <class T>
    DEVICE bool is_aligned_quad(i64 index, int count) const {
        return count == 4 && u64(as<T>() + index) % (4 * sizeof(T)) == 0;
    }

    DEVICE Quad load(i64 index, int count) const {
        if (dtype == F32 && is_aligned_quad<float>(index, count)) {
            float4 vector = *reinterpret_cast<float4*>(as<float>() + index);
            return {{vector.x, vector.y, vector.z, vector.w}};
        }
        if (dtype != F32 && is_aligned_quad<u16>(index, count)) {
            uint2 pairs = *reinterpret_cast<uint2*>(as<u16>() + index);
            return {{widen(pairs.x, dtype), widen(pairs.x >> 16, dtype), widen(pairs.y, dtype),
                     widen(pairs.y >> 16, dtype)}};
        }
        // Shifting the elements in avoids a dynamic index, which would put the quad in local memory.
        Quad quad{};
        ROLLED for (int i = count - 1; i >= 0; --i)
            quad = {{get(index + i), quad.at[0], quad.at[1], quad.at[2]}};
        return quad;
    }

    // The compiler would break a plain vector store into single elements.
    DEVICE void store(i64 index, int count, Quad q) const {
        if (dtype == F32 && is_aligned_quad<float>(index, count)) {
            __stwb(reinterpret_cast<float4*>(as<float>() + index), {q.at[0], q.at[1], q.at[2], q.at[3]});
        } else if (dtype != F32 && is_aligned_quad<u16>(index, count)) {
            __stwb(reinterpret_cast<uint2*>(as<u16>() + index),
                   {narrow(q.at[0], q.at[1], dtype), narrow(q.at[2], q.at[3], dtype)});
        } else {
            ROLLED for (int i = 0; i < count; ++i, q = {{q.at[1], q.at[2], q.at[3], 0}})
                set(index + i, q.at[0]);
        }
    }

    DEVICE u32 load_bytes(i64 index, int count) const {
        if (is_aligned_quad<u8>(index, count)) return *reinterpret_cast<u32*>(as<u8>() + index);
        u32 bytes = 0;
        ROLLED for (int i = 0; i < count; ++i)
            bytes |= u32(as<u8>()[index + i]) << 8 * i;
        return bytes;
    }

    DEVICE void store_bytes(i64 index, int count, u32 bytes) const {
        if (is_aligned_quad<u8>(index, count)) {
            *reinterpret_cast<u32*>(as<u8>() + index) = bytes;
        } else {
            ROLLED for (int i = 0; i < count; ++i)
                as<u8>()[index + i] = bytes >> 8 * i;
        }
    }
};

// The device's sticky record of the first bad value in a tensor, which the host's next read reports.
struct Fault {
    // Cuda::download has a message for each.
    enum Kind { INDEX = 1, TARGET, OFFSETS, GROUPS };
    // The kind, or zero, followed by the value, its position and the limit that it broke.
    i64* record;

    DEVICE void raise(Kind kind, i64 value, i64 position, i64 limit) const {
        if (atomicCAS(reinterpret_cast<u64*>(record), 0, kind) == 0) {
            record[1] = value;
            record[2] = position;
            record[3] = limit;
        }
    }
};
