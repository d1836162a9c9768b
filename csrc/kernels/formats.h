// The weight types that have kernels, and how they are packed.
//
// A GGUF row is a run of blocks, each with a few narrow fields (scales) and some 32-bit words (codes). A panel is 32
// rows with every field interleaved, so that each 32-bit lane of a vector works on one output:
//   narrow field 0:  row0 row1 ... row31
//   ...
//   word 0:          row0 row1 ... row31
//   word 1:          row0 row1 ... row31
// A panel has the very bits of its rows, so packing loses nothing and adds nothing to read. No sum crosses lanes, so
// an output's rounding cannot depend on how many rows of input share the pass.
#pragma once

#include <cstddef>
#include <cstdint>

namespace echodraft::kernels {

using std::size_t;

constexpr size_t kPanel = 32;  // weight rows a panel
constexpr size_t kBlock = 32;  // inputs that share a scale

// clang-format off
enum class Type {
    F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4, NVFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS,
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S  // see codebooks.h
};
// clang-format on
constexpr size_t kTypes = 24;

// A quantised weight is scale * (code - zero), or scale * code + minimum if `zero` is 0. Codes are unsigned.
struct Format {
    const char* name;    // ggml's
    size_t size, bytes;  // of a block
    size_t narrow_at, narrows, narrow_bytes;
    size_t words_at;
    size_t group = 0;  // weights that share a scale; 0 for floats
    int zero = 0;
    int largest_code = 0;

    constexpr bool quantised() const { return group != 0; }
    constexpr size_t words() const { return (bytes - narrows * narrow_bytes) / 4; }
    constexpr size_t row_bytes(size_t columns) const { return columns / size * bytes; }
};

// clang-format off
constexpr Format kFormats[kTypes] = {
    // name   size bytes  narrow fields  words  group zero largest
    {"f32",     32, 128,    0,  0, 0,     0},
    {"f16",     32,  64,    0, 32, 2,     0},
    {"bf16",    32,  64,    0, 32, 2,     0},
    {"q8_0",    32,  34,    0,  1, 2,     2,    32,  128, 255},
    {"q4_0",    32,  18,    0,  1, 2,     2,    32,    8,  15},
    {"q4_1",    32,  20,    0,  2, 2,     4,    32,    0,  15},
    {"q5_0",    32,  22,    0,  1, 2,     2,    32,   16,  31},
    {"q5_1",    32,  24,    0,  2, 2,     4,    32,    0,  31},
    {"iq4_nl",  32,  18,    0,  1, 2,     2,    32,  128, 241},
    {"mxfp4",   32,  17,    0,  1, 1,     1,    32,   12,  24},
    {"nvfp4",   64,  36,    0,  4, 1,     4,    16,   12,  24},
    {"q2_K",   256,  84,   80,  2, 2,     0,    16,    0,   3},
    {"q3_K",   256, 110,  108,  1, 2,     0,    16,    4,   7},
    {"q4_K",   256, 144,    0,  2, 2,     4,    32,    0,  15},
    {"q5_K",   256, 176,    0,  2, 2,     4,    32,    0,  31},
    {"q6_K",   256, 210,  208,  1, 2,     0,    16,   32,  63},
    {"iq4_xs", 256, 136,    0,  2, 2,     4,    32,  128, 241},
    {"iq1_s",  256,  50,    0,  1, 2,     2,    32,    9,  18},
    {"iq1_m",  256,  56,   52,  2, 2,     0,    16,    9,  18},
    {"iq2_xxs",256,  66,    0,  1, 2,     2,    32,   43,  86},
    {"iq2_xs", 256,  74,    0,  1, 2,     2,    16,   43,  86},
    {"iq2_s",  256,  82,    0,  1, 2,     2,    16,   43,  86},
    {"iq3_xxs",256,  98,    0,  1, 2,     2,    32,   62, 124},
    {"iq3_s",  256, 110,    0,  1, 2,     2,    32,   15,  30},
};
// clang-format on

constexpr const Format& format(Type type) { return kFormats[static_cast<size_t>(type)]; }

// The types with blocks of 256 scale each group by a whole number of its block's steps. The inputs of a block share
// one scale, as in llama.cpp, so that all 256 products are summed in integers, which is a third faster than in floats.
constexpr bool has_whole_scales(Type type) { return type >= Type::Q2_K; }
constexpr size_t kWholeBlock = 256, kWholeParts = kWholeBlock / kBlock;

// Their groups' scales and sums are multiplied as pairs of 16 bits. A pair's groups are two apart, as
// they fall out of a word of four bytes.
constexpr size_t pair_of(size_t group) { return group / 4 * 2 + group % 2; }
constexpr size_t half_of(size_t group) { return group / 2 % 2; }

// The codes of IQ4_XS take all eight bits, so without VNNI each pair of products would have to be widened. Its inputs
// are scaled so that a pair and the pair 16 later have at most 135 on either side of 0, and then two fit in 16 bits.
// The error that this adds is small beside that of the 4-bit weights.
constexpr bool bounds_quads(Type type) { return type == Type::IQ4_XS; }
constexpr float kQuadWeight = 127.f / 133 / 2;  // 133 leaves room for rounding

// Likewise for the codebooks whose codes take seven bits: every other pair in a group of 16 has at most 264 in all on
// either side of 0, and then those four fit. Ordinary inputs are within this already.
constexpr bool bounds_octets(Type type) { return type >= Type::IQ2_XXS && type <= Type::IQ3_XXS; }
constexpr float kOctetWeight = 127.f / 259 / 2;

// What each of the sixteen nibbles stands for, plus the format's zero.
constexpr uint8_t kIq4Codes[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kFp4Codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// A block of inputs in 8 bits. Its scale is chosen so that each even code and the next add up to at most 128 either
// way. Then a pair of products with any unsigned byte fits in 16 bits, which saves processors without VNNI a quarter of
// their work on 8-bit weights, and lets them add up 5-bit and 6-bit products in 16 bits too.
struct alignas(16) Quantised {
    int8_t codes[kBlock];
    float scale;
    union {
        float offsets[2];  // for each group: its sum times -zero, or its plain sum if the format has minimums
        // With whole scales, those of pair p's groups are in the pth block of the eight. There are sums for groups of
        // 16 and of 32, since files mix types with either, and their matrices can then share one input.
        int16_t pair_sums[2][2];
    };
    int32_t total;  // of the codes
};

constexpr float kSmallestScaled = 1e-30f;  // a block under this is all zeros, since its inverse could overflow

template <Type T>
struct TypeTag {
    static constexpr Type value = T;
};

// Calls `function` with the type as a constant.
template <size_t I = 0, class Function>
[[gnu::always_inline]] inline auto with_type(Type type, Function&& function) {
    if constexpr (I + 1 < kTypes) {
        if (static_cast<size_t>(type) != I) return with_type<I + 1>(type, function);
    }
    return function(TypeTag<static_cast<Type>(I)>{});
}

constexpr size_t ceil_div(size_t count, size_t step) { return (count + step - 1) / step; }
constexpr size_t round_up(size_t count, size_t step) { return ceil_div(count, step) * step; }

constexpr size_t kCacheLine = 64;
constexpr size_t whole_lines(size_t bytes) { return round_up(bytes, kCacheLine); }

}  // namespace echodraft::kernels
