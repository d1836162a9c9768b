// A panel of weights times any number of rows.
//
// Each 32 columns are unpacked into registers once, and every row of input passes over them while its sums stay in the
// first-level cache. So the weights stream from memory exactly once, under the arithmetic, and a row costs the same
// whether it is the second or the ninth.

template <size_t Bytes>
INLINE void prefetch_weights(const Panels& panels, const uint8_t* from) {
    switch (panels.prefetch_level) {
        case CacheLevel::kFirst:
            return prefetch<Bytes, CacheLevel::kFirst>(from, panels.prefetch_distance);
        case CacheLevel::kSecond:
            return prefetch<Bytes, CacheLevel::kSecond>(from, panels.prefetch_distance);
        case CacheLevel::kNonTemporal:
            return prefetch<Bytes, CacheLevel::kNonTemporal>(from, panels.prefetch_distance);
    }
}

// Fetches as much as the `j`th 32 columns of a block take.
template <Type T>
INLINE void prefetch_part(const Panels& panels, const uint8_t* block, size_t j) {
    constexpr size_t kBytes = format(T).bytes * kPanel, kPartBytes = kBytes / (format(T).size / kBlock);
    // Any part of these types' blocks may be needed at the start, so the distance is counted from the block's end.
    constexpr size_t kFurther = T == Type::Q2_K || T == Type::Q3_K || has_codebook(T) ? kBytes : 0;
    prefetch_weights<kPartBytes>(panels, block + kFurther + j * kPartBytes);
}

template <size_t Value>
struct Count {
    static constexpr size_t value = Value;
};

// Calls `add` on a few rows at a time. Leftover rows go first: after the main loop, the compiler would spill the
// weights to keep them for these.
template <size_t AtOnce, class Sum, class Add>
INLINE void for_rows(const Quantised* input, size_t rows, Sum* sums, Add&& add) {
    static_assert(AtOnce == 1 || AtOnce == 2 || AtOnce == 4);
    const Quantised* end = input + rows;
    if (rows % AtOnce & 1) {
        add(Count<1>{}, input, sums);
        ++input;
        sums += kPanel;
    }
    if (rows % AtOnce & 2) {
        add(Count<2>{}, input, sums);
        input += 2;
        sums += 2 * kPanel;
    }
    for (; input < end; input += AtOnce, sums += AtOnce * kPanel) add(Count<AtOnce>{}, input, sums);
}

#include "whole_scales.h"

template <Type T, size_t Rows>
INLINE void add_rows(const Decoded (&weights)[kHeld], const Quantised* inputs, float* sums) {
    constexpr Format f = format(T);
    UNROLLED for (size_t g = 0; g < kBlock / f.group; ++g) {
        Ints products[Rows][kHeld];
        dot_codes<f.group / 4, f.largest_code>(weights, inputs, g * f.group / 4, products);
        UNROLLED for (size_t r = 0; r < Rows; ++r) {
            const Floats scale = splat(inputs[r].scale), offset = splat(inputs[r].offsets[g]);
            UNROLLED for (size_t v = 0; v < kHeld; ++v) {
                float* at = sums + r * kPanel + v * kLanes;
                const Floats exact = to_floats(products[r][v]), sum = load<Floats>(at);
                if constexpr (f.zero) {
                    store(at, fma(fma(exact, scale, offset), weights[v].scales[g], sum));
                } else {
                    store(at, fma(weights[v].minimums[g], offset, fma(exact * scale, weights[v].scales[g], sum)));
                }
            }
        }
    }
}

// Adds the `j`th 32 columns of a packed block.
template <Type T>
INLINE void add_columns(const uint8_t* block, size_t j, const Quantised* inputs, size_t rows, float* sums) {
    _Pragma("GCC unroll 1") for (size_t first = 0; first < kPanel; first += kHeld * kLanes) {
        Decoded weights[kHeld];
        UNROLLED for (size_t v = 0; v < kHeld; ++v) weights[v] = decode(Lanes<T>{block, first + v * kLanes}, j);
        for_rows<kQuantisedRows>(inputs, rows, sums + first,
                                 [&](auto count, const Quantised* input, float* at)
                                     ALWAYS_INLINED { add_rows<T, count.value>(weights, input, at); });
    }
}

template <Type T>
[[gnu::noinline]] void multiply_panels(const Panels panels, const Quantised* inputs, size_t rows, float* sums) {
    constexpr size_t kParts = format(T).size / kBlock, kBytes = format(T).bytes * kPanel;
    for (size_t index = 0; index < panels.blocks; ++index, inputs += rows) {
        const size_t j = index % kParts;
        for (size_t panel = 0; panel < panels.count; ++panel) {
            const uint8_t* block = panels.first + panel * panels.stride + index / kParts * kBytes;
            prefetch_part<T>(panels, block, j);
            add_columns<T>(block, j, inputs, rows, sums + panel * rows * kPanel);
        }
    }
}

template <Type T>
struct WeightTile : DenseTile<T> {
    size_t distance;
    INLINE void look_ahead(size_t k) const { prefetch<format(T).bytes>(this->line(k), distance); }
};

template <Type T>
void multiply_panels(const Panels panels, const float* inputs, size_t rows, float* sums) {
    for (size_t index = 0; index < panels.blocks; ++index, inputs += rows * kBlock) {
        for (size_t panel = 0; panel < panels.count; ++panel) {
            const uint8_t* block = panels.first + panel * panels.stride + index * format(T).bytes * kPanel;
            const WeightTile<T> tile{{block}, panels.prefetch_distance};
            multiply_tile(inputs, tile, sums + panel * rows * kPanel, rows, false);
        }
    }
}

void multiply(Type type, const Panels& panels, const void* inputs, size_t rows, float* sums) {
    __builtin_memset(sums, 0, panels.count * rows * kPanel * sizeof(float));
    with_type(type, [&](auto tag) {
        if constexpr (has_whole_scales(tag.value)) {
            multiply_whole_panels<tag.value>(panels, static_cast<const Quantised*>(inputs), rows, sums);
        } else if constexpr (format(tag.value).quantised()) {
            multiply_panels<tag.value>(panels, static_cast<const Quantised*>(inputs), rows, sums);
        } else {
            multiply_panels<tag.value>(panels, static_cast<const float*>(inputs), rows, sums);
        }
    });
}
