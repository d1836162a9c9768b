// Sums of byte products on x86, for `Steps` words of codes from `first` on.

#ifdef ECHODRAFT_VNNI
constexpr size_t kQuadRows = kQuantisedRows;

template <size_t Steps, int, size_t Rows, class Weights>
INLINE void dot_codes(const Weights& weights, const Quantised* inputs, size_t first, Ints (&products)[Rows][kHeld]) {
    UNROLLED for (size_t k = first; k < first + Steps; ++k) {
        UNROLLED for (size_t r = 0; r < Rows; ++r) {
            const Words input = splat_word(inputs[r].codes + 4 * k);
            UNROLLED for (size_t v = 0; v < kHeld; ++v) {
                products[r][v] = add_quad_products(k == first ? Ints{} : products[r][v], weights[v].codes[k], input);
            }
        }
    }
}

// Intel multiplies 16 bits in half the time of 32, so that is used where a group's sum fits.
template <size_t Steps, int LargestCode>
constexpr bool kSumFitsShort = 2 * Steps * 128 * LargestCode <= 32767;

// Returns one half of a pair, in the form that dot_scaled_codes takes.
template <size_t Steps, int LargestCode>
INLINE Words factor_of(Words pair, size_t half) {
    const Words high = half ? pair : pair << 16;
    return kSumFitsShort<Steps, LargestCode> ? high >> 16 : (Words)((Ints)high >> 16);
}

template <size_t Steps, int LargestCode, size_t, size_t Rows, class Weights>
INLINE void dot_scaled_codes(const Weights& weights, const Quantised* inputs, size_t first,
                             const Words (&factors)[kHeld], Ints (&products)[Rows][kHeld]) {
    dot_codes<Steps, LargestCode>(weights, inputs, first, products);
    UNROLLED for (size_t r = 0; r < Rows; ++r) {
        UNROLLED for (size_t v = 0; v < kHeld; ++v) {
            Ints& sum = products[r][v];
            sum = kSumFitsShort<Steps, LargestCode> ? short_products((Words)sum, factors[v]) : sum * (Ints)factors[v];
        }
    }
}
#else
constexpr size_t kQuadRows = 2;  // at once, for codes that need both a 16-bit and a 32-bit sum in registers

// Returns one half of a pair in both halves, as dot_scaled_codes takes it.
template <size_t, int>
INLINE Words factor_of(Words pair, size_t half) {
    Words order{};
    UNROLLED for (uint32_t lane = 0; lane < kLanes; ++lane) order[lane] = 0x01000100 + 0x04040404 * (lane % 4);
    return shuffle_bytes(pair, order + 0x02020202 * static_cast<uint32_t>(half));
}

// Inputs that are no numbers have codes beyond the usual bounds. Their sums may wrap, as those of unsigned numbers do.
INLINE Shorts add_shorts(Shorts a, Shorts b) {
    using Unsigned = uint16_t __attribute__((vector_size(4 * kLanes)));
    return (Shorts)((Unsigned)a + (Unsigned)b);
}

// Widening is a third of the work, so as many steps as cannot overflow are first added in 16 bits. It multiplies by
// the factors at no cost. `Bounded` is the number of steps that the inputs' scale makes room for, if more than one.
template <size_t Steps, int LargestCode, size_t Bounded, size_t Rows, class Weights>
INLINE void dot_scaled_codes(const Weights& weights, const Quantised* inputs, size_t first,
                             const Words (&factors)[kHeld], Ints (&products)[Rows][kHeld]) {
    constexpr size_t kNarrowSteps = Bounded ? Bounded : smaller(Steps, 32767 / (128 * LargestCode));
    static_assert(Steps % kNarrowSteps == 0);
    Shorts narrow[Rows][kHeld];
    UNROLLED for (size_t step = 0; step < Steps; ++step) {
        const size_t k = first + (Bounded == 2 ? step / 2 + step % 2 * 4 : step);
        UNROLLED for (size_t r = 0; r < Rows; ++r) {
            const Words input = splat_word(inputs[r].codes + 4 * k);
            UNROLLED for (size_t v = 0; v < kHeld; ++v) {
                const Shorts pairs = pair_products(weights[v].codes[k], input);
                narrow[r][v] = step % kNarrowSteps == 0 ? pairs : add_shorts(narrow[r][v], pairs);
                if ((step + 1) % kNarrowSteps != 0) {
                    pin(narrow[r][v]);
                    continue;
                }
                const Ints wide = short_products((Words)narrow[r][v], factors[v]);
                products[r][v] = step < kNarrowSteps ? wide : products[r][v] + wide;
                pin(products[r][v]);
            }
        }
    }
}

template <size_t Steps, int LargestCode, size_t Rows, class Weights>
INLINE void dot_codes(const Weights& weights, const Quantised* inputs, size_t first, Ints (&products)[Rows][kHeld]) {
    Words ones[kHeld];
    UNROLLED for (Words& each : ones) each = Words{} + 0x00010001;
    dot_scaled_codes<Steps, LargestCode, 0>(weights, inputs, first, ones, products);
}
#endif

// Stores a block of codes, and sums each half.
INLINE void store_packed(__m256i bytes, int8_t* to, int (&halves)[2]) {
    store(to, bytes);
    const __m256i quarters = _mm256_sad_epu8(_mm256_xor_si256(bytes, _mm256_set1_epi8(-128)), _mm256_setzero_si256());
    const __m256i sums = _mm256_add_epi32(quarters, _mm256_srli_si256(quarters, 8));
    halves[0] = _mm256_extract_epi32(sums, 0) - 16 * 128;
    halves[1] = _mm256_extract_epi32(sums, 4) - 16 * 128;
}
