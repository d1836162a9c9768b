// Vectors of kLanes 32-bit numbers, which the file for an instruction set defines before it includes this.
//
// All of simd/ is compiled once for each instruction set, inside an unnamed namespace. It uses no templates from the
// standard library, since the linker would keep one copy of each and might pick one that this processor cannot run.

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINE [[gnu::always_inline]] inline
#define ALWAYS_INLINED __attribute__((always_inline))  // for lambdas

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector>
INLINE Vector load(const void* from) {
    Vector vector;
    __builtin_memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
    __builtin_memcpy(to, &vector, sizeof vector);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats absolute(Floats values) { return (Floats)((Words)values & 0x7FFFFFFF); }
INLINE constexpr size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
