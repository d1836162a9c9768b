// Unpacking 32 columns of a panel into a byte for each weight, once for all the rows of a pass.

// kLanes neighbouring rows of one packed block.
template <Type T>
struct Lanes {
    static constexpr Format f = format(T);
    const uint8_t* block;
    size_t first;

    INLINE const uint8_t* narrow(size_t field) const { return block + (field * kPanel + first) * f.narrow_bytes; }
    INLINE Floats half(size_t field) const { return load_halves(narrow(field)); }
    INLINE Words word(size_t index) const {
        return load<Words>(block + f.narrows * f.narrow_bytes * kPanel + (index * kPanel + first) * 4);
    }
    // Byte `index` of the array that starts at `word_at`, and above it whatever follows.
    INLINE Words byte(size_t word_at, size_t index) const {
        return shift_right(word(word_at + index / 4), 8 * (index % 4));
    }
};

struct Decoded {
    Words codes[kBlock / 4];  // four columns in each lane
    Floats scales[2], minimums[2];
};

INLINE constexpr uint32_t each_byte(uint32_t value) { return value * 0x01010101u; }

// Gives each of the four lowest nibbles a byte.
INLINE Words four_nibbles(Words word) {
    word &= 0xFFFF;
    word = (word | word << 8) & 0x00FF00FF;
    return (word | word << 4) & each_byte(15);
}

template <Type T>
INLINE void split_nibbles(const Lanes<T>& lanes, size_t word_at, Decoded& out) {
    UNROLLED for (size_t k = 0; k < 4; ++k) {
        const Words both = lanes.word(word_at + k);
        out.codes[k] = both & each_byte(15);
        out.codes[k + 4] = both >> 4 & each_byte(15);
    }
}

INLINE void add_fifth_bits(Words fifth, Decoded& out) {
    UNROLLED for (unsigned k = 0; k < 8; ++k)
        out.codes[k] |= (k < 4 ? fifth << (4 - k) : fifth >> (k - 4)) & each_byte(16);
}

template <Type T>
INLINE void split_six_bits(const Lanes<T>& lanes, size_t word_at, Decoded& out) {
    UNROLLED for (unsigned k = 0; k < 6; ++k) {
        const Words word = lanes.word(word_at + k);
        out.codes[k] = word & each_byte(63);
        out.codes[6 + k / 3] |= (word ^ out.codes[k]) >> (6 - 2 * (k % 3));
    }
}

// ORs in `Bits` bits from `shift` in each byte of eight words, as the bits from `At` up.
template <unsigned Bits, unsigned At, Type T>
INLINE void add_bits(const Lanes<T>& lanes, size_t word_at, size_t shift, Decoded& out) {
    UNROLLED for (size_t k = 0; k < 8; ++k) {
        const Words word = lanes.word(word_at + k);
        const Words moved = At ? rotate_right(word, (shift - At) % 32) : shift_right(word, shift);
        out.codes[k] |= moved & each_byte(((1u << Bits) - 1) << At);
    }
}

INLINE Floats halved_e4m3(Ints bits) {
    const Ints exponent = bits >> 3 & 15, fraction = bits == 0x7F ? Ints{} : exponent == 0 ? bits & 7 : (bits & 7) | 8;
    return to_floats(fraction) * (Floats)((exponent + (exponent == 0 ? 117 : 116)) << 23);
}

// Decodes the `j`th 32 columns of a block, without any whole scales. scalar.cpp says the same for one weight at a time.
template <Type T>
INLINE Decoded decode(const Lanes<T>& lanes, size_t j) {
    using enum Type;
    Decoded out{};
    if constexpr (T == Q8_0) {
        UNROLLED for (size_t k = 0; k < 8; ++k)
            out.codes[k] = lanes.word(k);
    } else if constexpr (T == Q4_0 || T == Q4_1 || T == IQ4_NL) {
        split_nibbles(lanes, 0, out);
    } else if constexpr (T == Q5_0 || T == Q5_1) {
        split_nibbles(lanes, 1, out);
        add_fifth_bits(lanes.word(0), out);
    } else if constexpr (T == MXFP4) {
        split_nibbles(lanes, 0, out);
        const Words exponent = load_bytes(lanes.narrow(0));
        out.scales[0] = (Floats)((Ints)exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    } else if constexpr (T == NVFP4) {
        UNROLLED for (size_t k = 0; k < 4; ++k) {
            const Words both = lanes.word(4 * j + k);
            out.codes[k / 2 * 4 + k % 2] = both & each_byte(15);
            out.codes[k / 2 * 4 + k % 2 + 2] = both >> 4 & each_byte(15);
        }
        UNROLLED for (size_t g = 0; g < 2; ++g)
            out.scales[g] = halved_e4m3((Ints)load_bytes(lanes.narrow(2 * j + g)));
    } else if constexpr (T == Q2_K) {
        add_bits<2, 0>(lanes, 4 + j / 4 * 8, 2 * (j % 4), out);
    } else if constexpr (T == Q3_K) {
        add_bits<2, 0>(lanes, 8 + j / 4 * 8, 2 * (j % 4), out);
        add_bits<1, 2>(lanes, 0, j, out);
    } else if constexpr (T == Q4_K || T == Q5_K) {
        split_nibbles(lanes, 3 + (T == Q4_K ? 4 : 5) * j, out);
        if constexpr (T == Q5_K) add_fifth_bits(lanes.word(7 + 5 * j), out);
    } else if constexpr (T == Q6_K) {
        split_six_bits(lanes, 4 + 6 * j, out);
    } else if constexpr (T == IQ4_XS) {
        split_nibbles(lanes, 1 + 4 * j, out);
    }
    if constexpr (T == IQ4_NL || T == IQ4_XS || T == MXFP4 || T == NVFP4) {
        UNROLLED for (Words& codes : out.codes)
            codes = look_up(T == MXFP4 || T == NVFP4 ? kFp4Codes : kIq4Codes, codes);
    }
    if constexpr (format(T).size == kBlock && T != MXFP4) out.scales[0] = lanes.half(0);
    if constexpr (T == Q4_1 || T == Q5_1) out.minimums[0] = lanes.half(1);
    return out;
}

// The `j`th 32 columns of a packed block.
template <Type T>
struct Columns {
    const uint8_t* block;
    size_t j;
    INLINE Decoded decoded(size_t first) const { return decode(Lanes<T>{block, first}, j); }
};

// Loads kLanes numbers, from the `index`th on, of floats or of a Q8_0 row as the file has it.
template <Type T>
INLINE Floats load_numbers(const uint8_t* row, size_t index) {
    if constexpr (T == Type::F32) {
        return load<Floats>(row + 4 * index);
    } else if constexpr (T == Type::F16) {
        return load_halves(row + 2 * index);
    } else if constexpr (T == Type::BF16) {
        return (Floats)(load_shorts(row + 2 * index) << 16);
    } else {
        const uint8_t* block = row + format(T).row_bytes(index);
        return splat_half(block) * to_floats(load_signed_bytes(block + 2 + index % kBlock));
    }
}
