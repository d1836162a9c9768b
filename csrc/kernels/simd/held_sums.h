// Q4_K, Q5_K and Q6_K on plain AVX2, with two to six rows. One row waits on memory, and gains nothing here.
//
// Sixteen registers cannot hold a group's weights for two vectors of outputs. So here it is the rows' sums that stay in
// registers, and each word of weights is unpacked just as it is needed. A broadcast input then serves several vectors,
// and unpacking fills the ports that multiplying leaves idle. With more rows, unpacking once for all of them wins.

template <Type T>
constexpr size_t kMostHeldRows = T >= Type::Q4_K&& T <= Type::Q6_K ? 6 : 0;

// Adds the `j`th 32 columns of a packed block, for `Vectors` vectors of outputs from `first` on. It prefetches as many
// bytes from `later`, a line or two at each step: all at once, they would stall the arithmetic while memory is busy.
template <Type T, size_t Rows, size_t Vectors>
INLINE void add_to_held_sums(const uint8_t* block, size_t first, const Pairs<T>* scales, size_t j,
                             const Quantised* inputs, int32_t* sums, const uint8_t* later) {
    constexpr Format f = format(T);
    constexpr size_t kSteps = f.group / 4, kGroups = kBlock / f.group;
    constexpr size_t kLines = ceil_div(f.bytes * kPanel / kWholeParts, kCacheLine),
                     kTurns = 8 * kPanel / kLanes / Vectors;
    static_assert(kSteps * 128 * f.largest_code <= 32767);
    UNROLLED for (size_t g = 0; g < kGroups; ++g) {
        Shorts narrow[Rows][Vectors];
        UNROLLED for (size_t step = 0; step < kSteps; ++step) {
            const size_t k = g * kSteps + step;
            asm volatile("" : "+r"(block));  // or the compiler would unpack all the words at once, and spill them
            const size_t turn = first / (Vectors * kLanes) * 8 + k;
            UNROLLED for (size_t line = turn * kLines / kTurns; line < (turn + 1) * kLines / kTurns; ++line)
                prefetch<kCacheLine, CacheLevel::kSecond>(later, line * kCacheLine);
            Words codes[Vectors];
            UNROLLED for (size_t v = 0; v < Vectors; ++v) codes[v] =
                decode(Lanes<T>{block, first + v * kLanes}, j).codes[k];
            UNROLLED for (size_t r = 0; r < Rows; ++r) {
                const Words input = splat_word(inputs[r].codes + 4 * k);
                UNROLLED for (size_t v = 0; v < Vectors; ++v) {
                    const Shorts pairs = pair_products(codes[v], input);
                    narrow[r][v] = step == 0 ? pairs : add_shorts(narrow[r][v], pairs);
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

// Adds `Parts` times 32 columns of a packed block, from the `j`th on. Inlined, it would lose registers to its caller.
template <Type T, size_t Rows, size_t Parts>
[[gnu::noinline]] void add_parts_to_held_sums(const uint8_t* block, const Pairs<T>* scales, size_t j,
                                              const Quantised* inputs, int32_t* sums, size_t prefetch_distance) {
    constexpr size_t kVectors = Rows <= 2 ? 4 : 2, kPartBytes = format(T).bytes * kPanel / kWholeParts;
    if constexpr (Parts == kWholeParts) j = 0;
    _Pragma("GCC unroll 1") for (const size_t end = j + Parts; j < end; ++j, inputs += Rows) {
        const uint8_t* later = block + j * kPartBytes + prefetch_distance;
        UNROLLED for (size_t first = 0; first < kPanel; first += kVectors * kLanes) {
            add_to_held_sums<T, Rows, kVectors>(block, first, scales, j, inputs, sums, later);
        }
    }
}
