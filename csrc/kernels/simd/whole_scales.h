// Matmuls for the types whose groups have whole numbers for scales. formats.h names them.
//
// A block's 256 products are summed in integers, in the first-level cache. Only then come the minimums or the zero,
// from the sums of the inputs' groups, and the two float scales.

using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));

// Those of groups 4i to 4i + 3, as signed bytes.
template <Type T>
INLINE Words four_scales(const Lanes<T>& lanes, unsigned i, bool minimums) {
    using enum Type;
    if constexpr (T == Q2_K) {
        return lanes.word(i) >> 4 * minimums & each_byte(15);
    } else if constexpr (T == Q3_K) {
        const Words low = lanes.word(24 + i % 2) >> 4 * (i / 2) & each_byte(15);
        return (Words)((Bytes)(low | (lanes.word(26) >> 2 * i & each_byte(3)) << 4) - 32);
    } else if constexpr (T == Q4_K || T == Q5_K) {
        const Words first = lanes.word(minimums), low = lanes.word(2) >> 4 * minimums & each_byte(15);
        return i == 0 ? first & each_byte(63) : low | (first >> 2 & each_byte(48));
    } else if constexpr (T == Q6_K) {
        return lanes.word(i);
    } else if constexpr (T == IQ4_XS) {
        Words high = load_shorts(lanes.narrow(1)) >> 8 * i & 0xFF;
        high = (high | high << 12) & 0x000F000F;
        return (Words)((Bytes)(four_nibbles(lanes.word(0) >> 16 * i) | ((high << 4 | high << 10) & each_byte(48))) -
                       32);
    } else {
        return four_coded_scales(lanes, i) << 1 | each_byte(1);
    }
}

template <Type T>
struct Pairs {
    static constexpr unsigned kCount = kWholeBlock / format(T).group / 2;
    Words pairs[kCount];

    INLINE void decode(const Lanes<T>& lanes, bool minimums) {
        UNROLLED for (unsigned i = 0; i < kCount / 2; ++i) {
            const Shorts bytes = (Shorts)four_scales(lanes, i, minimums);
            pairs[2 * i] = (Words)((Shorts)((Words)bytes << 8) >> 8);
            pairs[2 * i + 1] = (Words)(bytes >> 8);
        }
    }
};

template <Type T, size_t Rows>
INLINE void add_whole_rows(const Decoded (&weights)[kHeld], const Words (&factors)[2][kHeld], const Quantised* inputs,
                           int32_t* sums) {
    constexpr Format f = format(T);
    constexpr size_t kBounded = bounds_quads(T) ? 2 : bounds_octets(T) ? 4 : 0;
    asm volatile("" ::: "memory");  // or the compiler would mix these rows with the last, and run out of registers
    Ints products[2][Rows][kHeld];
    UNROLLED for (size_t g = 0; g < kBlock / f.group; ++g) {
        dot_scaled_codes<f.group / 4, f.largest_code, kBounded>(weights, inputs, g * f.group / 4, factors[g],
                                                                products[g]);
    }
    UNROLLED for (size_t r = 0; r < Rows; ++r) {
        UNROLLED for (size_t v = 0; v < kHeld; ++v) {
            int32_t* at = sums + r * kPanel + v * kLanes;
            store(at, load<Ints>(at) + (f.group == kBlock ? products[0][r][v] : products[0][r][v] + products[1][r][v]));
        }
    }
}

// Adds the `j`th 32 columns of a packed block.
template <Type T>
INLINE void add_whole_columns(const uint8_t* block, const Pairs<T>* scales, size_t j, const Quantised* inputs,
                              size_t rows, int32_t* sums) {
    constexpr Format f = format(T);
    // Eight sums at a time cover the instruction's latency. More would push the weights out of the registers.
    constexpr size_t kFittingRows = 8 / (kHeld * kBlock / f.group);
    constexpr size_t kAtOnce = smaller(bounds_quads(T) ? kQuadRows : kQuantisedRows, kFittingRows);
    const Columns<T> columns{block, j};
    _Pragma("GCC unroll 1") for (size_t first = 0; first < kPanel; first += kHeld * kLanes, scales += kHeld) {
        Decoded weights[kHeld];
        Words factors[2][kHeld];
        UNROLLED for (size_t v = 0; v < kHeld; ++v) {
            weights[v] = columns.decoded(first + v * kLanes);
            UNROLLED for (size_t g = 0; g < kBlock / f.group; ++g) {
                const size_t group = j * (kBlock / f.group) + g;
                factors[g][v] = factor_of<f.group / 4, f.largest_code>(scales[v].pairs[pair_of(group)], half_of(group));
            }
        }
        for_rows<kAtOnce>(inputs, rows, sums + first,
                          [&](auto count, const Quantised* input, int32_t* at)
                              ALWAYS_INLINED { add_whole_rows<T, count.value>(weights, factors, input, at); });
    }
}

#ifdef ECHODRAFT_HOLDS_SUMS
#include "held_sums.h"
#else
template <Type T>
constexpr size_t kMostHeldRows = 0;

template <Type T, size_t Rows, size_t Parts>
void add_parts_to_held_sums(const uint8_t*, const Pairs<T>*, size_t, const Quantised*, int32_t*, size_t);
#endif

// Moves a block's integer sums into the float ones, and clears them for the next block.
template <Type T>
INLINE void finish_block(const uint8_t* block, const Pairs<T>* scales, const Quantised* inputs, size_t rows,
                         int32_t* whole_sums, float* sums) {
    constexpr int kZero = format(T).zero;
    _Pragma("GCC unroll 1") for (size_t first = 0; first < kPanel; first += kLanes, ++scales) {
        const Lanes<T> lanes{block, first};
        Pairs<T> factors = *scales;
        if constexpr (!kZero) factors.decode(lanes, true);
        Floats step = lanes.half(0);
        if constexpr (has_codebook(T)) step *= codebook(T).unit;
        const Floats minimum_step = kZero ? Floats{} : -lanes.half(1);
        for (size_t r = 0, at = first; r < rows; ++r, at += kPanel) {
            Ints of_sums{};
            UNROLLED for (size_t p = 0; p < factors.kCount; ++p) {
                const int16_t* pair = inputs[p * rows + r].pair_sums[format(T).group / kBlock];
                of_sums += short_products(factors.pairs[p], splat_word(pair));
            }
            const Floats scale = splat(inputs[r].scale);
            Floats sum =
                fma(to_floats(load<Ints>(whole_sums + at) - of_sums * kZero) * scale, step, load<Floats>(sums + at));
            if constexpr (!kZero) sum = fma(to_floats(of_sums) * scale, minimum_step, sum);
            store(sums + at, sum);
            store(whole_sums + at, Ints{});
        }
    }
}

// `FixedRows` is 0 for any number.
template <Type T, size_t FixedRows>
[[gnu::noinline]] void multiply_whole_blocks(const Panels panels, const Quantised* inputs, size_t given, float* sums) {
    const size_t rows = FixedRows ? FixedRows : given;
    constexpr size_t kBytes = format(T).bytes * kPanel, kVectors = kPanel / kLanes;
    constexpr bool kHoldsSums = FixedRows > 1 && FixedRows <= kMostHeldRows<T>;
    // Streams draw most from memory if they take short turns. From three rows on, it is the arithmetic that binds.
    constexpr size_t kParts = kHoldsSums && FixedRows >= 3 ? kWholeParts : 1;
    alignas(64) int32_t whole_sums[kMostBatchRows * kPanel];
    Pairs<T> scales[kMostStreams][kVectors];
    __builtin_memset(whole_sums, 0, panels.count * rows * kPanel * sizeof(int32_t));
    for (size_t index = 0; index < panels.blocks; index += kParts) {
        const size_t j = index % kWholeParts;
        for (size_t panel = 0; panel < panels.count; ++panel) {
            const uint8_t* block = panels.first + panel * panels.stride + index / kWholeParts * kBytes;
            const size_t at = panel * rows * kPanel;
            if constexpr (!kHoldsSums) prefetch_part<T>(panels, block, j);
            for (size_t v = 0; j == 0 && v < kVectors; ++v) scales[panel][v].decode({block, v * kLanes}, false);
            if constexpr (kHoldsSums) {
                add_parts_to_held_sums<T, FixedRows, kParts>(block, scales[panel], j, inputs + index * rows,
                                                             whole_sums + at, panels.prefetch_distance);
            } else {
                add_whole_columns<T>(block, scales[panel], j, inputs + index * rows, rows, whole_sums + at);
            }
            if (j + kParts < kWholeParts) continue;
            finish_block<T>(block, scales[panel], inputs + (index - j) * rows, rows, whole_sums + at, sums + at);
        }
    }
}

// A few rows have code of their own, with no loop over the rows. That gains up to a quarter. With AVX-512's registers it
// pays up to eight rows, which is worth the larger code for the commonest types.
template <Type T>
constexpr size_t most_fixed_rows() {
    if (kMostHeldRows<T>) return kMostHeldRows<T>;
    return kLanes == 16 && T >= Type::Q4_K && T <= Type::Q6_K ? 8 : 3;
}

template <Type T, size_t FixedRows = most_fixed_rows<T>()>
INLINE void multiply_whole_panels(const Panels panels, const Quantised* inputs, size_t rows, float* sums) {
    if constexpr (FixedRows > 0) {
        if (rows != FixedRows) return multiply_whole_panels<T, FixedRows - 1>(panels, inputs, rows, sums);
    }
    multiply_whole_blocks<T, FixedRows>(panels, inputs, rows, sums);
}
