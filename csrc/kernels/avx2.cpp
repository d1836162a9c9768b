// AVX2, and with ECHODRAFT_VNNI its AVX-VNNI variant. Sixteen registers hold one vector of weight rows at a time.
#include <immintrin.h>

#include "kernels.h"

namespace echodraft::kernels {
namespace {

constexpr size_t kLanes = 8, kHeld = 1, kFloatRows = 3, kQuantisedRows = 4;
#include "simd/vectors.h"

// Stops the compiler from regrouping a chain of sums, which would spill registers.
template <class Vector>
INLINE void pin(Vector& vector) {
    asm("" : "+x"(vector));
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats swap_pairs(Floats a) { return _mm256_permute_ps(a, 0xB1); }
INLINE Ints round_to_ints(Floats a) { return (Ints)_mm256_cvtps_epi32(a); }
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Floats splat_half(const void* from) { return _mm256_cvtph_ps(_mm_set1_epi16(load<int16_t>(from))); }
INLINE Words load_shorts(const void* from) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from)); }
INLINE Words load_bytes(const void* from) { return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
INLINE Ints load_signed_bytes(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
INLINE Words splat_word(const void* from) { return (Words)_mm256_set1_epi32(load<int32_t>(from)); }

INLINE Words shift_right(Words a, size_t count) {
    return (Words)_mm256_srlv_epi32((__m256i)a, _mm256_set1_epi32(static_cast<int>(count)));
}

INLINE Words rotate_right(Words a, size_t count) {
    const __m256i left = _mm256_sllv_epi32((__m256i)a, _mm256_set1_epi32(static_cast<int>(32 - count)));
    return shift_right(a, count) | (Words)left;
}

INLINE Ints short_products(Words a, Words b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
[[maybe_unused]] INLINE Words shuffle_bytes(Words a, Words order) {
    return (Words)_mm256_shuffle_epi8((__m256i)a, (__m256i)order);
}

INLINE Words look_up(const uint8_t* table, Words indices) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
}

INLINE float largest_of(Floats a) {
    a = larger(a, _mm256_permute2f128_ps(a, a, 1));
    a = larger(a, _mm256_permute_ps(a, 0x4E));
    return larger(a, swap_pairs(a))[0];
}

// Sixteen bytes each from rows 0 and 8.
INLINE Words load_every_eighth(const uint8_t* const* rows, size_t offset) {
    return (Words)_mm256_set_m128i(load<__m128i>(rows[8] + offset), load<__m128i>(rows[0] + offset));
}

INLINE void zip_shorts(Words a, Words b, Words* zipped) {
    zipped[0] = (Words)_mm256_unpacklo_epi16((__m256i)a, (__m256i)b);
    zipped[1] = (Words)_mm256_unpackhi_epi16((__m256i)a, (__m256i)b);
}

INLINE void transpose(Floats (&rows)[kLanes]) {
    Floats pairs[kLanes], quads[kLanes];
    UNROLLED for (size_t i = 0; i < kLanes; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLLED for (size_t i = 0; i < kLanes; i += 2) {
        const size_t from = i / 4 * 4 + i / 2 % 2;
        quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
    }
    UNROLLED for (size_t i = 0; i < 4; ++i) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

#ifdef ECHODRAFT_VNNI
INLINE Ints add_quad_products(Ints sums, Words codes, Words inputs) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)inputs);
}
#else
#define ECHODRAFT_HOLDS_SUMS  // see simd/held_sums.h
INLINE Shorts pair_products(Words codes, Words inputs) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
}
#endif
#include "simd/x86_dot.h"

INLINE void store_codes(const Ints (&codes)[4], int8_t* to, int (&halves)[2]) {
    const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)codes[0], (__m256i)codes[1]),
                                             _mm256_packs_epi32((__m256i)codes[2], (__m256i)codes[3]));
    store_packed(_mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)), to, halves);
}

#include "simd/kernels.h"

}  // namespace

#ifdef ECHODRAFT_VNNI
extern const Kernels kAvxVnni = {"avx-vnni", quantise, multiply, attend, advance, kRowMath};
#else
extern const Kernels kAvx2 = {"avx2", quantise, multiply, attend, advance, kRowMath};
#endif

}  // namespace echodraft::kernels
