// Q4_K, Q5_K and Q6_K on plain AVX2, with a few rows.
//
// Sixteen registers cannot hold a group's weights for two vectors of outputs. So here it is the rows' sums that stay in
// registers, and each word of weights is unpacked just as it is needed. A broadcast input then serves several vectors,
// and unpacking fills the ports that multiplying leaves idle. With more rows, unpacking once for all of them wins.

constexpr size_t kMostHeldRows = 6;

// Adds the `j`th 32 columns of a packed block, for `Vectors` vectors of outputs from `first` on.
template <Type T, size_t Rows, size_t Vectors>
INLINE void add_to_held_sums(const uint8_t* block, size_t first, const Pairs<T>* scales, size_t j,
                             const Quantised* inputs, int32_t* sums) {
    constexpr Format f = format(T);
    constexpr size_t kSteps = f.group / 4, kGroups = kBlock / f.group;
    static_assert(kSteps * 128 * f.largest_code <= 32767);
    UNROLLED for (size_t g = 0; g < kGroups; ++g) {
        Shorts narrow[Rows][Vectors];
        UNROLLED for (size_t step = 0; step < kSteps; ++step) {
            const size_t k = g * kSteps + step;
            asm volatile("" : "+r"(block));  // or the compiler would unpack all the words at once, and spill them
            Words codes[Vectors];
            UNROLLED for (size_t v = 0; v < Vectors; ++v) codes[v] =
                decode(Lanes<T>{block, first + v * kLanes}, j).codes[k];
            UNROLLED for (size_t r = 0; r < Rows; ++r) {
                const Words input = splat_word(inputs[r].codes + 4 * k);
                UNROLLED for (size_t v = 0; v < Vectors; ++v) {
                    const Shorts pairs = pair_products(codes[v], input);
                    narrow[r][v] = step == 0 ? pairs : narrow[r][v] + pairs;
                    asm volatile("" : "+x"(narrow[r][v]));
                }
            }
        }
        const size_t group = j * kGroups + g;
        UNROLLED for (size_t v = 0; v < Vectors; ++v) {
            const Words pair = scales[first / kLanes + v].pairs[pair_of(group)];
            const Words factor = factor_of<kSteps, f.largest_code>(pair, half_of(group));
            UNROLLED for (size_t r = 0; r < Rows; ++r) {
                int32_t* at = sums + r * kPanel + first + v * kLanes;
                store(at, load<Ints>(at) + short_products((Words)narrow[r][v], factor));
            }
        }
    }
}

// Inlined, it would lose registers to its caller's loops.
template <Type T, size_t Rows>
[[gnu::noinline]] void add_block_to_held_sums(const Panels& panels, const uint8_t* block, const Pairs<T>* scales,
                                              const Quantised* inputs, int32_t* sums) {
    constexpr size_t kVectors = Rows <= 2 ? 4 : 2;
    _Pragma("GCC unroll 1") for (size_t j = 0; j < kWholeParts; ++j, inputs += Rows) {
        prefetch_part<T>(panels, block, j);
        UNROLLED for (size_t first = 0; first < kPanel; first += kVectors * kLanes) {
            add_to_held_sums<T, Rows, kVectors>(block, first, scales, j, inputs, sums);
        }
    }
}

template <Type T, size_t Rows>
[[gnu::noinline]] void multiply_held_rows(const Panels panels, const Quantised* inputs, float* sums) {
    constexpr size_t kBytes = format(T).bytes * kPanel, kVectors = kPanel / kLanes;
    alignas(64) int32_t whole_sums[Rows * kPanel] = {};
    for (size_t index = 0; index < panels.blocks / kWholeParts; ++index, inputs += kWholeParts * Rows) {
        for (size_t panel = 0; panel < panels.count; ++panel) {
            const uint8_t* block = panels.first + panel * panels.stride + index * kBytes;
            Pairs<T> scales[kVectors];
            UNROLLED for (size_t v = 0; v < kVectors; ++v) scales[v].decode({block, v * kLanes}, false);
            add_block_to_held_sums<T, Rows>(panels, block, scales, inputs, whole_sums);
            finish_block<T>(block, scales, inputs, Rows, whole_sums, sums + panel * Rows * kPanel);
        }
    }
}

template <Type T, size_t Rows = kMostHeldRows>
INLINE void multiply_k_panels(const Panels panels, const Quantised* inputs, size_t rows, float* sums) {
    if (rows == Rows) return multiply_held_rows<T, Rows>(panels, inputs, sums);
    if constexpr (Rows > 1) {
        multiply_k_panels<T, Rows - 1>(panels, inputs, rows, sums);
    } else {
        multiply_whole_blocks<T, 0>(panels, inputs, rows, sums);
    }
}

// Being more constrained, it takes the place of the one in whole_scales.h.
template <Type T>
requires(T >= Type::Q4_K && T <= Type::Q6_K)
    INLINE void multiply_whole_panels(const Panels panels, const Quantised* inputs, size_t rows, float* sums) {
    multiply_k_panels<T>(panels, inputs, rows, sums);
}
