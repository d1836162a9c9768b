// AVX-512, and with ECHODRAFT_VNNI its VNNI variant. Thirty-two registers hold 32 columns of a whole panel.
#if defined(__GNUC__) && !defined(__clang__)  // GCC 12 warns of the deliberately undefined vectors in its own header
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "kernels.h"

namespace echodraft::kernels {
namespace {

constexpr size_t kLanes = 16, kHeld = 2, kFloatRows = 12;
#include "simd/vectors.h"

// Stops the compiler from regrouping a chain of sums, which would spill registers.
template <class Vector>
INLINE void pin(Vector& vector) {
    asm("" : "+v"(vector));
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats swap_pairs(Floats a) { return _mm512_permute_ps(a, 0xB1); }
INLINE float largest_of(Floats a) { return _mm512_reduce_max_ps(a); }
INLINE Ints round_to_ints(Floats a) { return (Ints)_mm512_cvtps_epi32(a); }
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Floats splat_half(const void* from) { return _mm512_cvtph_ps(_mm256_set1_epi16(load<int16_t>(from))); }
INLINE Words load_shorts(const void* from) { return (Words)_mm512_cvtepu16_epi32(load<__m256i>(from)); }
INLINE Words load_bytes(const void* from) { return (Words)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
INLINE Ints load_signed_bytes(const void* from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
INLINE Words splat_word(const void* from) { return (Words)_mm512_set1_epi32(load<int32_t>(from)); }

INLINE Words shift_right(Words a, size_t count) {
    return (Words)_mm512_srlv_epi32((__m512i)a, _mm512_set1_epi32(static_cast<int>(count)));
}

INLINE Words rotate_right(Words a, size_t count) {
    return (Words)_mm512_rorv_epi32((__m512i)a, _mm512_set1_epi32(static_cast<int>(count)));
}

INLINE Ints short_products(Words a, Words b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
[[maybe_unused]] INLINE Words shuffle_bytes(Words a, Words order) {
    return (Words)_mm512_shuffle_epi8((__m512i)a, (__m512i)order);
}

INLINE Words look_up(const uint8_t* table, Words indices) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)indices);
}

// Looks up each 16 bits of two vectors, which share the loads of the table.
template <size_t Entries>
INLINE void look_up_shorts(const uint16_t* table, Words (&shorts)[2]) {
    const __m512i half = _mm512_set1_epi16(Entries / 2);
    // A permutation reaches 64 entries, and keeps the indices of the lanes that it skips, so two need no blend.
    if constexpr (Entries == 128) {
        asm volatile("" : "+r"(table));  // or the compiler would copy the table to the stack, for the next call
        const __m512i parts[] = {load<__m512i>(table), load<__m512i>(table + 32), load<__m512i>(table + 64),
                                 load<__m512i>(table + 96)};
        UNROLLED for (Words& each : shorts) {
            const __mmask32 late = _mm512_test_epi16_mask((__m512i)each, half),
                            early = _mm512_testn_epi16_mask((__m512i)each, half);
            const __m512i some = _mm512_mask2_permutex2var_epi16(parts[0], (__m512i)each, early, parts[1]);
            each = (Words)_mm512_mask2_permutex2var_epi16(parts[2], some, late, parts[3]);
        }
    } else {
        Words early[] = {shorts[0], shorts[1]}, late[] = {shorts[0], shorts[1]};
        look_up_shorts<Entries / 2>(table, early), look_up_shorts<Entries / 2>(table + Entries / 2, late);
        UNROLLED for (size_t i = 0; i < 2; ++i) {
            const __mmask32 is_late = _mm512_test_epi16_mask((__m512i)shorts[i], half);
            shorts[i] = (Words)_mm512_mask_blend_epi16(is_late, (__m512i)early[i], (__m512i)late[i]);
        }
    }
}

// Sixteen bytes each from rows 0, 8, 16 and 24.
INLINE Words load_every_eighth(const uint8_t* const* rows, size_t offset) {
    __m512i all = _mm512_castsi128_si512(load<__m128i>(rows[0] + offset));
    all = _mm512_inserti32x4(all, load<__m128i>(rows[8] + offset), 1);
    all = _mm512_inserti32x4(all, load<__m128i>(rows[16] + offset), 2);
    return (Words)_mm512_inserti32x4(all, load<__m128i>(rows[24] + offset), 3);
}

INLINE void zip_shorts(Words a, Words b, Words* zipped) {
    zipped[0] = (Words)_mm512_unpacklo_epi16((__m512i)a, (__m512i)b);
    zipped[1] = (Words)_mm512_unpackhi_epi16((__m512i)a, (__m512i)b);
}

INLINE void transpose(Floats (&rows)[kLanes]) {
    Floats other[kLanes];
    UNROLLED for (size_t i = 0; i < kLanes; i += 2) {
        other[i] = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
        other[i + 1] = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLLED for (size_t i = 0; i < kLanes; i += 2) {
        const size_t from = i / 4 * 4 + i / 2 % 2;
        rows[i] = _mm512_shuffle_ps(other[from], other[from + 2], 0x44);
        rows[i + 1] = _mm512_shuffle_ps(other[from], other[from + 2], 0xEE);
    }
    UNROLLED for (size_t i = 0; i < 8; ++i) {
        const size_t at = i / 4 * 8 + i % 4;
        other[at] = _mm512_shuffle_f32x4(rows[at], rows[at + 4], 0x88);
        other[at + 4] = _mm512_shuffle_f32x4(rows[at], rows[at + 4], 0xDD);
    }
    UNROLLED for (size_t i = 0; i < 8; ++i) {
        rows[i] = _mm512_shuffle_f32x4(other[i], other[i + 8], 0x88);
        rows[i + 8] = _mm512_shuffle_f32x4(other[i], other[i + 8], 0xDD);
    }
}

#ifdef ECHODRAFT_VNNI
constexpr size_t kQuantisedRows = 4;  // at once, to cover the instruction's latency
INLINE Ints add_quad_products(Ints sums, Words codes, Words inputs) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
}
#else
constexpr size_t kQuantisedRows = 2;
INLINE Shorts pair_products(Words codes, Words inputs) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
}
#endif
#include "simd/x86_dot.h"

INLINE void store_codes(const Ints (&codes)[2], int8_t* to, int (&halves)[2]) {
    const __m128i low = _mm512_cvtepi32_epi8((__m512i)codes[0]), high = _mm512_cvtepi32_epi8((__m512i)codes[1]);
    store_packed(_mm256_set_m128i(high, low), to, halves);
}

#include "simd/kernels.h"

}  // namespace

#ifdef ECHODRAFT_VNNI
extern const Kernels kAvx512Vnni = {"avx512-vnni", quantise, multiply, attend, advance, kRowMath};
#else
extern const Kernels kAvx512 = {"avx512", quantise, multiply, attend, advance, kRowMath};
#endif

}  // namespace echodraft::kernels
