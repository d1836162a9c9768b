// Sums of byte products on x86, for `Steps` words of codes from `first` on.

#ifdef ECHODRAFT_VNNI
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
#else
// Widening is a third of the work, so as many steps as cannot overflow are first added in 16 bits.
template <size_t Steps, int LargestCode, size_t Rows, class Weights>
INLINE void dot_codes(const Weights& weights, const Quantised* inputs, size_t first, Ints (&products)[Rows][kHeld]) {
    constexpr size_t kNarrowSteps = smaller(Steps, 32767 / (128 * LargestCode));
    static_assert(Steps % kNarrowSteps == 0);
    Shorts narrow[Rows][kHeld];
    UNROLLED for (size_t step = 0; step < Steps; ++step) {
        UNROLLED for (size_t r = 0; r < Rows; ++r) {
            const Words input = splat_word(inputs[r].codes + 4 * (first + step));
            UNROLLED for (size_t v = 0; v < kHeld; ++v) {
                const Shorts pairs = pair_products(weights[v].codes[first + step], input);
                narrow[r][v] = step % kNarrowSteps == 0 ? pairs : narrow[r][v] + pairs;
                if ((step + 1) % kNarrowSteps != 0) {
                    pin(narrow[r][v]);
                    continue;
                }
                products[r][v] = step < kNarrowSteps ? widen(narrow[r][v]) : products[r][v] + widen(narrow[r][v]);
                pin(products[r][v]);
            }
        }
    }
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
