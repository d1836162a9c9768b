// The arithmetic between a layer's products, as plain loops that the compiler vectorises for each instruction set.
//
// Only operations that IEEE 754 defines to the last bit are used, in one order, so every platform gives the same bits.

inline float size_of(float x) { return __builtin_fabsf(x); }
inline uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Compilers will not vectorise a branch between floats, in case the side that is not taken would trap.
inline float select(bool condition, float if_true, float if_false) {
    const uint32_t mask = -static_cast<uint32_t>(condition);
    return from_bits((bits_of(if_true) & mask) | (bits_of(if_false) & ~mask));
}

inline float exponential(float x) {
    const float shifted = __builtin_fmaf(x, kLog2E, kRounder), rest = __builtin_fmaf(shifted - kRounder, -kLn2, x);
    float series = kExpSeries[0];
    _Pragma("GCC unroll 8") for (size_t i = 1; i < sizeof kExpSeries / sizeof(float); ++i) {
        series = __builtin_fmaf(series, rest, kExpSeries[i]);
    }
    return select(x < kExpFloor, 0, series * from_bits((bits_of(shifted) + 127) << 23));
}

inline float sigmoid(float x) {
    const float e = exponential(-size_of(x));
    return select(x < 0, e, 1) / (1 + e);
}

inline float hyperbolic_tangent(float x) {
    const float e = exponential(-2 * size_of(x));
    return __builtin_copysignf((1 - e) / (1 + e), x);
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series ends soon for e up to 1.
inline float softplus(float x) {
    const float e = exponential(-size_of(x)), s = e / (2 + e);
    float series = 0;
    _Pragma("GCC unroll 8") for (int power = 15; power > 0; power -= 2) {
        series = series * (s * s) + 2 / static_cast<float>(power);
    }
    return select(x < 0, 0, x) + s * series;
}

// The usual approximation, x (1 + tanh u) / 2, which is x sigmoid(2u).
inline float gelu(float x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); }

template <class Function>
inline void transform(float* numbers, size_t count, Function function) {
    for (size_t i = 0; i < count; ++i) numbers[i] = function(numbers[i], i);
}

template <class Other>
inline void combine_with(Arithmetic arithmetic, float* numbers, size_t count, Other other) {
    switch (arithmetic) {
        case Arithmetic::kAdd:
            return transform(numbers, count, [=](float x, size_t i) { return x + other(i); });
        case Arithmetic::kSubtract:
            return transform(numbers, count, [=](float x, size_t i) { return x - other(i); });
        case Arithmetic::kMultiply:
            return transform(numbers, count, [=](float x, size_t i) { return x * other(i); });
        case Arithmetic::kDivide:
            return transform(numbers, count, [=](float x, size_t i) { return x / other(i); });
    }
}

void combine(Arithmetic arithmetic, float* numbers, const float* others, size_t count) {
    combine_with(arithmetic, numbers, count, [=](size_t i) { return others[i]; });
}

void combine_with_one(Arithmetic arithmetic, float* numbers, float other, size_t count) {
    combine_with(arithmetic, numbers, count, [=](size_t) { return other; });
}

void activate(Activation activation, float* numbers, size_t count) {
    switch (activation) {
        case Activation::kSilu:
            return transform(numbers, count, [](float x, size_t) { return x * sigmoid(x); });
        case Activation::kGelu:
            return transform(numbers, count, [](float x, size_t) { return gelu(x); });
        case Activation::kRelu:
            return transform(numbers, count, [](float x, size_t) { return select(x < 0, 0, x); });
        case Activation::kSigmoid:
            return transform(numbers, count, [](float x, size_t) { return sigmoid(x); });
        case Activation::kTanh:
            return transform(numbers, count, [](float x, size_t) { return hyperbolic_tangent(x); });
        case Activation::kSoftplus:
            return transform(numbers, count, [](float x, size_t) { return softplus(x); });
        case Activation::kExp:
            return transform(numbers, count,
                             [](float x, size_t) { return select(x > kExpCeiling, __builtin_inff(), exponential(x)); });
    }
}

void gate(const Glu& glu, float* numbers, const float* ups, size_t count) {
    if (!glu.clamped) {
        activate(glu.activation, numbers, count);
        return combine(Arithmetic::kMultiply, numbers, ups, count);
    }
    transform(numbers, count, [ups, slope = glu.slope, limit = glu.limit](float number, size_t i) {
        const float x = select(number > limit, limit, number);
        const float up = select(size_of(ups[i]) > limit, __builtin_copysignf(limit, ups[i]), ups[i]);
        return x * sigmoid(slope * x) * (up + 1);
    });
}

// The terms are gathered in a fixed number of parts, whatever the vectors' width.
template <class Term>
inline float sum_of(const float* numbers, size_t count, Term term) {
    constexpr size_t kParts = 32;
    float parts[kParts] = {};
    size_t at = 0;
    for (; at + kParts <= count; at += kParts) {
        for (size_t i = 0; i < kParts; ++i) parts[i] += term(numbers[at + i]);
    }
    for (size_t i = 0; at + i < count; ++i) parts[i] += term(numbers[at + i]);
    for (size_t width = kParts / 2; width > 0; width /= 2) {
        for (size_t i = 0; i < width; ++i) parts[i] += parts[i + width];
    }
    return parts[0];
}

void normalise(Norm norm, float epsilon, float* numbers, size_t count) {
    const auto length = static_cast<float>(count);
    if (norm == Norm::kLayer) {
        const float mean = sum_of(numbers, count, [](float x) { return x; }) / length;
        combine_with_one(Arithmetic::kSubtract, numbers, mean, count);
    }
    const float squares = sum_of(numbers, count, [](float x) { return x * x; });
    float size = __builtin_sqrtf(norm == Norm::kL2 ? squares : squares / length + epsilon);
    if (norm == Norm::kL2 && size < epsilon) size = epsilon;
    combine_with_one(Arithmetic::kMultiply, numbers, 1 / size, count);
}

void softmax(float* numbers, size_t count) {
    float highest = kLowestScore;
    for (size_t i = 0; i < count; ++i) highest = numbers[i] > highest ? numbers[i] : highest;
    transform(numbers, count, [=](float x, size_t) { return exponential(x - highest); });
    combine_with_one(Arithmetic::kDivide, numbers, sum_of(numbers, count, [](float x) { return x; }), count);
}

// The sums are fused outright, so that a compiler which sees a complex product here has nothing left to fuse.
template <size_t Step>
inline void rotate_pairs(float* numbers, size_t apart, const float* cosines, const float* sines, size_t pairs) {
    for (size_t i = 0; i < pairs; ++i) {
        const float x = numbers[i * Step], y = numbers[i * Step + apart], cosine = cosines[i], sine = sines[i];
        numbers[i * Step] = __builtin_fmaf(x, cosine, -(y * sine));
        numbers[i * Step + apart] = __builtin_fmaf(x, sine, y * cosine);
    }
}

void rotate(bool neighbours, float* numbers, const float* cosines, const float* sines, size_t pairs) {
    if (neighbours) return rotate_pairs<2>(numbers, 1, cosines, sines, pairs);
    rotate_pairs<1>(numbers, pairs, cosines, sines, pairs);
}

// Rounds to the nearest, and to the even one of two.
void to_halves(const float* numbers, uint16_t* halves, size_t count) {
    constexpr uint32_t kDropped = 13, kExponentShift = (127 - 15) << 23;
    constexpr uint32_t kLeastNormal = 113 << 23, kTooLarge = 143 << 23, kInfinite = 255 << 23;
    for (size_t i = 0; i < count; ++i) {
        const uint32_t size = bits_of(size_of(numbers[i])), sign = bits_of(numbers[i]) >> 16 & 0x8000;
        const uint32_t normal = (size - kExponentShift + 0xFFF + (size >> kDropped & 1)) >> kDropped;
        // Beside 0.5, a float's last bit is worth what a subnormal half's is.
        const uint32_t subnormal = bits_of(size_of(numbers[i]) + .5f) - bits_of(.5f);
        const uint32_t is_small = -static_cast<uint32_t>(size < kLeastNormal);
        const uint32_t finite = (subnormal & is_small) | (normal & ~is_small);
        const uint32_t is_large = -static_cast<uint32_t>(size >= kTooLarge),
                       beyond = size > kInfinite ? 0x7E00 : 0x7C00;
        halves[i] = static_cast<uint16_t>(sign | (beyond & is_large) | (finite & ~is_large));
    }
}

constexpr RowMath kRowMath = {combine, combine_with_one, activate, gate, normalise, softmax, rotate, to_halves};
