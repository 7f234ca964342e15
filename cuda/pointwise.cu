// A table of functions of up to three tensors, applied element by element, with broadcasting.
#include "broadcast.cuh"
#include "trigonometry.cuh"

// src/kernels/pointwise/cuda.rs passes these by number. Those up to SOFT_CAP have one input, and a backward pass.
enum Function {
    TANH,
    SIGMOID,
    EXP,
    LOG,
    SQRT,
    RSQRT,
    ABS,
    SIN,
    COS,
    POW,
    ADD_SCALAR,
    CLAMP,
    SOFT_CAP,
    DIVIDE,
    DIVISOR_GRADIENT,
    MAXIMUM,
    MINIMUM,
    GRADIENT_IF_LARGER,
    COMPARE,
    SELECT,
    COPY,
};

constexpr int MAX_OPERANDS = 3;

struct Pointwise {
    // Those that the function does not take are absent.
    BroadcastArray operands[MAX_OPERANDS];
    Array output;
    // The output as a matrix whose rows lie within one run of every operand.
    i64 rows;
    i64 columns;
    i64 function;
    // Whether the result is the gradient of the function's input. The second operand is then that of its output.
    bool is_backward;
    // The exponent, the addend, the two bounds, or the cap and its inverse.
    float constants[2];
    // What COMPARE gives if the first operand is less, equal, greater, or neither.
    u32 outcomes[4];
};

// A value is a float's, or else the bits of an integer or of a byte.
DEVICE bool holds_bytes(Array array) { return array.dtype > F16 && array.dtype != I32; }
DEVICE Array as_floats(Array array) { return {array.data, array.dtype == I32 ? F32 : array.dtype}; }

DEVICE Quad load_values(Array array, i64 index, int count) {
    if (!holds_bytes(array)) return as_floats(array).load(index, count);
    const u32 bytes = array.load_bytes(index, count);
    Quad quad;
    UNROLLED_FOR(i, 4) quad.at[i] = __uint_as_float(bytes >> 8 * i & 0xff);
    return quad;
}

DEVICE void store_values(Array array, i64 index, int count, Quad quad) {
    if (!holds_bytes(array)) return as_floats(array).store(index, count, quad);
    u32 bytes = 0;
    UNROLLED_FOR(i, 4) bytes |= __float_as_uint(quad.at[i]) << 8 * i;
    array.store_bytes(index, count, bytes);
}

// Both come from exp(-|x|), so neither loses digits to a subtraction.
DEVICE float sigmoid(float x) {
    const float decay = expf(-fabsf(x));
    return (x < 0 ? decay : 1) * reciprocal(1 + decay);
}

DEVICE float sigmoid_slope(float x) {
    const float decay = expf(-fabsf(x));
    const float large = reciprocal(1 + decay);
    return decay * large * large;
}

DEVICE float tanh_slope(float x) { return 4 * sigmoid_slope(2 * x); }
DEVICE float inverse_root(float x) { return 1 / sqrtf(x); }
DEVICE float cube(float x) { return x * x * x; }

// The exponents that PyTorch treats specially are treated alike.
DEVICE float power(float x, float exponent) {
    if (exponent == 0) return 1;
    if (exponent == 1) return x;
    if (exponent == 3) return cube(x);
    if (exponent == -1) return 1 / x;
    if (fabsf(exponent) != 2 && fabsf(exponent) != 0.5f) return powf(x, exponent);
    const float positive_power = fabsf(exponent) == 2 ? x * x : sqrtf(x);
    return exponent < 0 ? 1 / positive_power : positive_power;
}

template <class Number>
DEVICE float compare(Number a, Number b, const u32 (&outcomes)[4]) {
    return __uint_as_float(a < b ? outcomes[0] : a == b ? outcomes[1] : a > b ? outcomes[2] : outcomes[3]);
}

// Returns the quad that has `formula` in each element. There x, y and z are the elements of the operands.
#define RETURN_EACH(formula)                                    \
    {                                                           \
        Quad result;                                            \
        UNROLLED_FOR(i, 4) {                                    \
            [[maybe_unused]] const float x = operands[0].at[i]; \
            [[maybe_unused]] const float y = operands[1].at[i]; \
            [[maybe_unused]] const float z = operands[2].at[i]; \
            result.at[i] = formula;                             \
        }                                                       \
        return result;                                          \
    }

// A row of the table for a function of one input. In `gradient`, y is the gradient of the output.
#define UNARY(name, value, gradient)                  \
    if (params.function == name) {                    \
        if (params.is_backward) RETURN_EACH(gradient) \
        RETURN_EACH(value)                            \
    }

DEVICE Quad evaluate(const Pointwise& params, const Quad (&operands)[MAX_OPERANDS]) {
    const float constant = params.constants[0];
    const float lower = params.constants[0];
    const float upper = params.constants[1];
    const float inverse_cap = params.constants[1];
    UNARY(TANH, tanhf(x), y * tanh_slope(x))
    UNARY(SIGMOID, sigmoid(x), y * sigmoid_slope(x))
    UNARY(EXP, expf(x), y * expf(x))
    UNARY(LOG, logf(x), y / x)
    UNARY(SQRT, sqrtf(x), y / (2 * sqrtf(x)))
    UNARY(RSQRT, inverse_root(x), -0.5f * y * cube(inverse_root(x)))
    UNARY(ABS, fabsf(x), y * (x > 0 ? 1 : x < 0 ? -1 : 0))
    UNARY(SIN, sine(x), y * cosine(x))
    UNARY(COS, cosine(x), -y * sine(x))
    UNARY(POW, power(x, constant), constant == 0 ? 0 : y * (constant * power(x, constant - 1)))
    UNARY(ADD_SCALAR, x + constant, y)
    UNARY(CLAMP, x < lower ? lower : x > upper ? upper : x, lower <= x && x <= upper ? y : 0)
    UNARY(SOFT_CAP, constant * tanhf(x * inverse_cap), y * tanh_slope(x * inverse_cap))

    const int function = params.function;
    if (function == DIVIDE) RETURN_EACH(x / y)
    if (function == DIVISOR_GRADIENT) RETURN_EACH(-z * (x / y / y))
    // Unlike fmaxf and fminf, these keep a NaN.
    if (function == MAXIMUM) RETURN_EACH(y > x || y != y ? y : x)
    if (function == MINIMUM) RETURN_EACH(y < x || y != y ? y : x)
    if (function == GRADIENT_IF_LARGER) RETURN_EACH(x < y ? 0 : x == y ? 0.5f * z : z)
    if (function == COMPARE && params.operands[0].values.dtype == I32)
        RETURN_EACH(compare(__float_as_int(x), __float_as_int(y), params.outcomes))
    if (function == COMPARE) RETURN_EACH(compare(x, y, params.outcomes))
    if (function == SELECT) RETURN_EACH(__float_as_uint(x) ? y : z)
    return operands[0];
}

KERNEL(256, pointwise, Pointwise) {
    const i64 quads_per_row = (params.columns + 3) / 4;
    ROLLED for (i64 quad = thread_in_grid(); quad < params.rows * quads_per_row; quad += threads_in_grid()) {
        const i64 row = params.rows == 1 ? 0 : quad / quads_per_row;
        const i64 column = (quad - row * quads_per_row) * 4;
        const i64 index = row * params.columns + column;
        const int count = count_within(params.columns - column, 4);
        Quad operands[MAX_OPERANDS]{};
        UNROLLED_FOR(i, MAX_OPERANDS) {
            const BroadcastArray& operand = params.operands[i];
            auto load = [&](i64 offset, int length) { return load_values(operand.values, offset, length); };
            if (operand.values) operands[i] = operand.broadcast.read(index, count, load);
        }
        store_values(params.output, index, count, evaluate(params, operands));
    }
}
