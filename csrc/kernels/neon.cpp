// NEON with the dot product extension, and with ECHODRAFT_I8MM its variant that multiplies two rows at once.
#include <arm_neon.h>

#include "kernels.h"

namespace echodraft::kernels {
namespace {

constexpr size_t kLanes = 4, kHeld = 2, kFloatRows = 3, kQuantisedRows = 2, kQuadRows = 2;
#include "simd/vectors.h"

template <class Vector>
INLINE void pin(Vector& vector) {
    asm("" : "+w"(vector));
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats swap_pairs(Floats a) { return vrev64q_f32(a); }
INLINE float largest_of(Floats a) { return vmaxvq_f32(a); }
INLINE Ints round_to_ints(Floats a) { return vcvtnq_s32_f32(a); }
INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE Floats splat_half(const void* from) { return vcvt_f32_f16((float16x4_t)vdup_n_u16(load<uint16_t>(from))); }
INLINE Words splat_word(const void* from) { return vdupq_n_u32(load<uint32_t>(from)); }
INLINE Words load_shorts(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
INLINE Words shift_right(Words a, size_t count) { return a >> static_cast<uint32_t>(count); }
INLINE Words rotate_right(Words a, size_t count) { return shift_right(a, count) | a << ((32 - count) & 31); }
INLINE Words look_up(const uint8_t* table, Words at) { return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)at); }
INLINE Words load_bytes(const void* from) {
    return vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(load<uint32_t>(from)))));
}

INLINE Ints load_signed_bytes(const void* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(load<uint32_t>(from)))));
}

template <class Vector>
INLINE Vector low_halves(Vector a, Vector b) {
    return (Vector)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
}

template <class Vector>
INLINE Vector high_halves(Vector a, Vector b) {
    return (Vector)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
}

INLINE Words load_every_eighth(const uint8_t* const* rows, size_t offset) { return load<Words>(rows[0] + offset); }

INLINE void zip_shorts(Words a, Words b, Words* zipped) {
    zipped[0] = (Words)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b);
    zipped[1] = (Words)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b);
}

INLINE void transpose(Floats (&rows)[kLanes]) {
    const Floats even[] = {vtrn1q_f32(rows[0], rows[1]), vtrn1q_f32(rows[2], rows[3])};
    const Floats odd[] = {vtrn2q_f32(rows[0], rows[1]), vtrn2q_f32(rows[2], rows[3])};
    rows[0] = low_halves(even[0], even[1]);
    rows[1] = low_halves(odd[0], odd[1]);
    rows[2] = high_halves(even[0], even[1]);
    rows[3] = high_halves(odd[0], odd[1]);
}

INLINE void store_codes(const Ints (&codes)[8], int8_t* to, int (&halves)[2]) {
    UNROLLED for (size_t half = 0; half < 2; ++half) {
        const Ints* four = codes + 4 * half;
        const int8x16_t bytes = vuzp1q_s8((int8x16_t)vuzp1q_s16((int16x8_t)four[0], (int16x8_t)four[1]),
                                          (int8x16_t)vuzp1q_s16((int16x8_t)four[2], (int16x8_t)four[3]));
        vst1q_s8(to + 16 * half, bytes);
        halves[half] = vaddlvq_s8(bytes);
    }
}

#ifdef ECHODRAFT_I8MM
// An instruction takes eight columns of two weight rows and of two input rows, and gives their four sums.
template <size_t Steps, int, class Weights>
INLINE void dot_codes(const Weights& weights, const Quantised* inputs, size_t first, Ints (&products)[2][kHeld]) {
    Ints squares[kHeld][2] = {};
    UNROLLED for (size_t k = first; k < first + Steps; k += 2) {
        const int8x16_t both = vcombine_s8(vld1_s8(inputs[0].codes + 4 * k), vld1_s8(inputs[1].codes + 4 * k));
        UNROLLED for (size_t v = 0; v < kHeld; ++v) {
            const Words* codes = weights[v].codes + k;
            squares[v][0] = vusmmlaq_s32(squares[v][0], (uint8x16_t)vzip1q_u32(codes[0], codes[1]), both);
            squares[v][1] = vusmmlaq_s32(squares[v][1], (uint8x16_t)vzip2q_u32(codes[0], codes[1]), both);
        }
    }
    UNROLLED for (size_t v = 0; v < kHeld; ++v) {
        products[0][v] = vuzp1q_s32(squares[v][0], squares[v][1]);
        products[1][v] = vuzp2q_s32(squares[v][0], squares[v][1]);
    }
}
#endif

// The dot product is of signed bytes, so codes that may pass 127 are lowered by 128, and the sum starts higher.
template <size_t Steps, int LargestCode, size_t Rows, class Weights>
INLINE void dot_codes(const Weights& weights, const Quantised* inputs, size_t first, Ints (&products)[Rows][kHeld]) {
    constexpr bool kLowered = LargestCode > 127;
    static_assert(!kLowered || Steps == kBlock / 4);
    UNROLLED for (size_t r = 0; r < Rows; ++r) {
        UNROLLED for (size_t v = 0; v < kHeld; ++v) {
            const auto codes = [&](size_t k) { return (int8x16_t)(weights[v].codes[k] ^ (kLowered ? 0x80808080 : 0)); };
            Ints sum = vdupq_n_s32(kLowered ? 128 * inputs[r].total : 0);
            UNROLLED for (size_t k = first; k < first + Steps; k += 4) {
                const int8x16_t input = vld1q_s8(inputs[r].codes + 4 * k);
                sum = vdotq_laneq_s32(sum, codes(k), input, 0);
                sum = vdotq_laneq_s32(sum, codes(k + 1), input, 1);
                sum = vdotq_laneq_s32(sum, codes(k + 2), input, 2);
                sum = vdotq_laneq_s32(sum, codes(k + 3), input, 3);
            }
            products[r][v] = sum;
        }
    }
}

INLINE Ints short_products(Words a, Words b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

// Returns one half of a pair, in the form that dot_scaled_codes takes.
template <size_t, int>
INLINE Words factor_of(Words pair, size_t half) {
    return (Words)((Ints)(half ? pair : pair << 16) >> 16);
}

template <size_t Steps, int LargestCode, size_t, size_t Rows, class Weights>
INLINE void dot_scaled_codes(const Weights& weights, const Quantised* inputs, size_t first,
                             const Words (&factors)[kHeld], Ints (&products)[Rows][kHeld]) {
    dot_codes<Steps, LargestCode>(weights, inputs, first, products);
    UNROLLED for (size_t r = 0; r < Rows; ++r) {
        UNROLLED for (size_t v = 0; v < kHeld; ++v) products[r][v] *= (Ints)factors[v];
    }
}

#include "simd/kernels.h"

}  // namespace

#ifdef ECHODRAFT_I8MM
extern const Kernels kNeonI8mm = {"neon-i8mm", quantise, multiply, attend, advance, kRowMath};
#else
extern const Kernels kNeon = {"neon", quantise, multiply, attend, advance, kRowMath};
#endif

}  // namespace echodraft::kernels
