// A panel of weights times any number of rows.
//
// Each 32 columns are unpacked into registers once, and every row of input passes over them while its sums stay in the
// first-level cache. So the weights stream from memory exactly once, under the arithmetic, and a row costs the same
// whether it is the second or the ninth.

constexpr size_t kPrefetchAhead = 4096;  // bytes; the processor's own prefetcher stops at each 4 KiB

template <size_t Bytes>
INLINE void prefetch(const uint8_t* from, size_t ahead) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(from) + ahead;  // may be past the end, so not a pointer
    _Pragma("GCC unroll 64") for (size_t at = 0; at < Bytes; at += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
    }
}

void quantise(Type type, const float* row, size_t blocks, Quantised* output, size_t stride) {
    constexpr size_t kCount = kBlock / kLanes;
    const bool halved = format(type).group == kBlock / 2;
    const int factor = format(type).zero ? -format(type).zero : 1;
    for (size_t block = 0; block < blocks; ++block, row += kBlock, output += stride) {
        Floats values[kCount], sizes{};
        UNROLLED for (size_t v = 0; v < kCount; ++v) {
            values[v] = load<Floats>(row + v * kLanes);
            sizes = larger(sizes, larger(absolute(values[v]), absolute(values[v] + swap_pairs(values[v]))));
        }
        const float largest = largest_of(sizes), scale = largest * (1.f / 127);
        const float inverse = largest > kSmallestScaled ? 127 / largest : 0;
        Ints codes[kCount];
        UNROLLED for (size_t v = 0; v < kCount; ++v) codes[v] = round_to_ints(values[v] * inverse);
        int halves[2];
        store_codes(codes, output->codes, halves);
        output->scale = scale;
        output->total = halves[0] + halves[1];
        output->offsets[0] = static_cast<float>((halved ? halves[0] : output->total) * factor) * scale;
        output->offsets[1] = static_cast<float>((halved ? halves[1] : 0) * factor) * scale;
    }
}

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

template <Type T>
[[gnu::noinline]] void multiply_panel(const uint8_t* block, size_t blocks, const Quantised* inputs, size_t rows,
                                      float* sums) {
    constexpr Format f = format(T);
    constexpr size_t kParts = f.size / kBlock, kBytes = f.bytes * kPanel;
    for (size_t index = 0; index < blocks; ++index, inputs += rows) {
        const size_t j = index % kParts;
        prefetch<kBytes / kParts>(block, kBytes + j * (kBytes / kParts) + kPrefetchAhead);
        _Pragma("GCC unroll 1") for (size_t first = 0; first < kPanel; first += kHeld * kLanes) {
            Decoded weights[kHeld];
            UNROLLED for (size_t v = 0; v < kHeld; ++v) weights[v] = decode(Lanes<T>{block, first + v * kLanes}, j);
            const Quantised *input = inputs, *end = inputs + rows;
            float* at = sums + first;
            if constexpr (kQuantisedRows > 1) {
                for (; input + kQuantisedRows <= end; input += kQuantisedRows, at += kQuantisedRows * kPanel) {
                    add_rows<T, kQuantisedRows>(weights, input, at);
                }
            }
            for (; input < end; ++input, at += kPanel) add_rows<T, 1>(weights, input, at);
        }
        if (j == kParts - 1) block += kBytes;
    }
}

template <Type T>
void multiply_panel(const uint8_t* block, size_t blocks, const float* inputs, size_t rows, float* sums) {
    constexpr size_t kBytes = format(T).bytes * kPanel, kStep = 8 * kLanes;
    alignas(64) float tile[kTile * kTile];
    for (size_t index = 0; index < blocks; ++index, block += kBytes, inputs += rows * kBlock) {
        for (size_t at = 0; at < kTile * kTile; at += kStep) {
            prefetch<format(T).row_bytes(kStep)>(block, format(T).row_bytes(at) + kPrefetchAhead);
            UNROLLED for (size_t i = 0; i < kStep; i += kLanes) store(tile + at + i, load_numbers<T>(block, at + i));
        }
        multiply_tile(inputs, tile, sums, rows);
    }
}

void multiply(Type type, const uint8_t* panel, size_t blocks, const void* inputs, size_t rows, float* sums) {
    __builtin_memset(sums, 0, rows * kPanel * sizeof(float));
    with_type(type, [&](auto tag) {
        if constexpr (format(tag.value).quantised()) {
            multiply_panel<tag.value>(panel, blocks, static_cast<const Quantised*>(inputs), rows, sums);
        } else {
            multiply_panel<tag.value>(panel, blocks, static_cast<const float*>(inputs), rows, sums);
        }
    });
}
