// Unpacking 32 columns of the IQ1 to IQ3 types. codebooks.h draws the layout.

// Puts the eighth signs, which make the count of negative weights even, in place of the word's top nibble.
INLINE Words with_parity(Words word) {
    Words parity = word << 4;
    parity ^= parity << 16;
    parity ^= parity << 8;
    parity ^= parity << 4;
    return (word & 0x0FFFFFFF) | (parity & 0xF0000000);
}

// Where the `j`th 32 columns of a block have the numbers of their entries.
struct EntryNumbers {
    size_t word_at;  // of their low bytes
    Words high{};    // the rest of each, `step` bits apart
    unsigned step = 0;
};

template <Type T>
INLINE EntryNumbers entry_numbers(const Lanes<T>& lanes, size_t j) {
    using enum Type;
    if constexpr (T == IQ1_S || T == IQ1_M) return {j, lanes.byte(8, 2 * j), T == IQ1_S ? 3u : 4u};
    if constexpr (T == IQ2_XS) return {2 * j, lanes.word(2 * j + 1) >> 28, 1};
    if constexpr (T == IQ2_S) return {j, lanes.byte(16, j), 2};
    if constexpr (T == IQ3_S) return {2 * j, lanes.byte(16, j), 1};
    return {2 * j};
}

template <Type T>
INLINE Words signs_of(const Lanes<T>& lanes, size_t j) {
    using enum Type;
    if constexpr (T == IQ1_S) return (Words)((Ints)(lanes.byte(8, 2 * j) << 16) >> 31);
    if constexpr (T == IQ1_M) return ((lanes.byte(8, 2 * j) >> 3 & 0x1111) * 0x249 >> 9 & 15) * 0x11111111;
    if constexpr (T == IQ2_S || T == IQ3_S) return lanes.word((T == IQ2_S ? 8 : 18) + j);
    return with_parity(lanes.word(T == IQ3_XXS ? 16 + j : 2 * j + 1));
}

// Of each four entries, the first and third get the halves of one word, and the others those of the next.
template <Type T>
INLINE Words pair_of_numbers(const Lanes<T>& lanes, size_t j, unsigned pair) {
    constexpr auto kHighBits = static_cast<uint32_t>(codebook(T).entries - 256) * 0x00010001;
    const EntryNumbers numbers = entry_numbers(lanes, j);
    const Words high = (numbers.high & 0xFFFF) | numbers.high >> 2 * numbers.step << 16;
    const Words low = lanes.word(numbers.word_at + pair / 2) >> 8 * (pair % 2) & 0x00FF00FF;
    return low | (high << (8 - numbers.step * (pair / 2 * 4 + pair % 2)) & kHighBits);
}

// Turns the levels of each eight weights into codes.
template <Type T>
INLINE Decoded with_signs(const Lanes<T>& lanes, size_t j, const Words (&levels)[4]) {
    const Words signs = signs_of(lanes, j);
    Decoded out{};
    UNROLLED for (unsigned g = 0; g < 4; ++g) {
        const Words both = levels[g] | (signs << (3 - g) & each_byte(0x88));
        out.codes[2 * g] = look_up(codebook(T).codes, both & each_byte(15));
        out.codes[2 * g + 1] = look_up(codebook(T).codes, both >> 4 & each_byte(15));
    }
    return out;
}

#ifdef __AVX512BW__
// The time of a lookup by permutations grows with the codebook, and IQ1's is too large to gain.
constexpr bool permutes(Type type) { return has_codebook(type) && codebook(type).entries <= 1024; }

template <Type T>
    requires(permutes(T))
struct Columns<T> {
    const uint8_t* block;
    size_t j;

    INLINE Decoded decoded(size_t first) const {
        constexpr size_t kPairs = kBlock / codebook(T).width / 2;
        const Lanes<T> lanes{block, first};
        Words levels[4];
        // Takes the lower and the upper halves of two words of levels.
        const auto unfold = [](Words lower, Words upper, Words& one, Words& other) ALWAYS_INLINED {
            one = (lower & 0xFFFF) | upper << 16;
            other = lower >> 16 | (upper & 0xFFFF0000);
        };
        UNROLLED for (unsigned p = 0; p < kPairs; p += 2) {
            Words pairs[] = {pair_of_numbers(lanes, j, p), pair_of_numbers(lanes, j, p + 1)};
            look_up_shorts<codebook(T).entries>(folded_entries[codebook_index(T)], pairs);
            if constexpr (codebook(T).width == 4) {
                constexpr uint32_t kLow = each_byte(15);
                unfold((pairs[0] & kLow) | (pairs[1] << 4 & ~kLow), (pairs[0] >> 4 & kLow) | (pairs[1] & ~kLow),
                       levels[p], levels[p + 1]);
            } else {
                UNROLLED for (size_t i = 0; i < 2; ++i)
                    unfold(pairs[i] & each_byte(0x33), pairs[i] >> 2 & each_byte(0x33), levels[i], levels[i + 2]);
            }
        }
        return with_signs(lanes, j, levels);
    }
};
#else
constexpr bool permutes(Type) { return false; }
#endif

// Elsewhere, entries are looked up one at a time, since gather instructions are no faster, and on many processors far
// slower. All the panel's rows take each step together, because a vector's load would wait on narrow stores just before
// it.
template <Type T>
    requires(has_codebook(T) && !permutes(T))
struct Columns<T> {
    INLINE Columns(const uint8_t* block, size_t j) : block_(block), j_(j) {
        alignas(64) uint32_t pairs[kEntries / 2 * kPanel];
        for (size_t first = 0; first < kPanel; first += kLanes) {
            UNROLLED for (unsigned p = 0; p < kEntries / 2; ++p)
                store(pairs + p * kPanel + first, pair_of_numbers(Lanes<T>{block, first}, j, p));
        }
        fetch(pairs, levels_);
    }

    INLINE Decoded decoded(size_t first) const {
        Words levels[4];
        UNROLLED for (size_t g = 0; g < 4; ++g)
            levels[g] = load<Words>(levels_ + g * kPanel + first);
        return with_signs(Lanes<T>{block_, first}, j_, levels);
    }

private:
    static constexpr size_t kEntries = kBlock / codebook(T).width;

    INLINE static uint32_t entry(size_t number, size_t nibble = 0) {
        asm("" : "+r"(number));  // keeps the compiler from making a gather
        return codebook_entries[codebook_index(T)][nibble * codebook(T).entries + number];
    }

    // The words are volatile, or the compiler would spend more on joining them into vectors.
    [[gnu::noinline]] static void fetch(const uint32_t* pairs, volatile uint32_t* levels) {
        for (size_t four = 0; four < kEntries / 4; ++four, pairs += 2 * kPanel, levels += 2 * kPanel) {
            _Pragma("GCC unroll 8") for (size_t row = 0; row < kPanel; ++row) {
                const uint32_t even = pairs[row], odd = pairs[kPanel + row];
                if constexpr (codebook(T).width == 4) {
                    levels[row] = entry(even & 0xFFFF) | entry(odd & 0xFFFF, 1);
                    levels[kPanel + row] = entry(even >> 16) | entry(odd >> 16, 1);
                } else {
                    levels[row] = entry(even & 0xFFFF);
                    levels[kPanel + row] = entry(odd & 0xFFFF);
                    levels[2 * kPanel + row] = entry(even >> 16);
                    levels[3 * kPanel + row] = entry(odd >> 16);
                }
            }
        }
    }

    const uint8_t* const block_;
    const size_t j_;
    alignas(64) uint32_t levels_[4 * kPanel];  // of each eight weights
};

// Those of groups 4i to 4i + 3, a byte for each, as the file has them.
template <Type T>
INLINE Words four_coded_scales(const Lanes<T>& lanes, unsigned i) {
    using enum Type;
    if constexpr (T == IQ2_XS || T == IQ2_S || T == IQ3_S) {
        return four_nibbles(lanes.word((T == IQ2_XS ? 16 : T == IQ2_S ? 18 : 26) + i / 2) >> 16 * (i % 2));
    }
    Words four{};
    UNROLLED for (unsigned g = 4 * i; g < 4 * i + 4; ++g) {
        if constexpr (T == IQ1_S) {
            four |= (lanes.word(8 + g / 2) >> (12 + 16 * (g % 2)) & 7) << 8 * (g % 4);
        } else if constexpr (T == IQ1_M) {
            four |= ((lanes.word(12) >> 2 * g & 3) | (load_shorts(lanes.narrow(1)) >> g & 1) << 2) << 8 * (g % 4);
        } else if constexpr (T == IQ2_XXS || T == IQ3_XXS) {
            four |= lanes.word(T == IQ2_XXS ? 2 * g + 1 : 16 + g) >> 28 << 8 * (g % 4);
        }
    }
    return four;
}
