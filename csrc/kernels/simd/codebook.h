// Unpacking 32 columns of the IQ1 to IQ3 types. codebooks.h draws the layout.

// Puts the eighth signs, which make the count of negative weights even, in place of the word's top nibble.
INLINE Words with_parity(Words word) {
    Words parity = word << 4;
    parity ^= parity << 16, parity ^= parity << 8, parity ^= parity << 4;
    return (word & 0x0FFFFFFF) | (parity & 0xF0000000);
}

#ifdef __AVX512F__
// Looks pairs of entries up in registers, 64 entries at a time.
template <uint32_t Entries>
INLINE Words pick_pairs(const uint16_t* table, Words numbers, Words pairs) {
    if constexpr (Entries == 64) {
        return (Words)_mm512_permutex2var_epi32(load<__m512i>(table), (__m512i)pairs, load<__m512i>(table + 32));
    } else {
        const Words low = pick_pairs<Entries / 2>(table, numbers, pairs);
        return (numbers & Entries / 2) != 0 ? pick_pairs<Entries / 2>(table + Entries / 2, numbers, pairs) : low;
    }
}
#endif

// Puts each entry in place of its number. Gather instructions are several times slower than this on the many Intel
// processors whose microcode guards against Downfall.
template <uint32_t Entries, size_t Count>
INLINE void fetch_entries(const uint16_t* table, Words (&numbers)[Count]) {
#ifdef __AVX512F__
    if constexpr (Entries <= 1024) {
        UNROLLED for (Words& each : numbers) {
            const Words both = pick_pairs<Entries>(table, each, each >> 1);
            each = (each & 1) != 0 ? both >> 16 : both & 0xFFFF;
        }
        return;
    }
#endif
    auto* bytes = reinterpret_cast<uint8_t*>(numbers);
    asm("" : "+r"(bytes) : : "memory");  // keeps the numbers in memory, from where they are cheaper to take
    UNROLLED for (size_t at = 0; at < sizeof numbers; at += 4) {
        size_t number = load<uint32_t>(bytes + at);
        asm("" : "+r"(number));  // keeps the compiler from making a gather of this loop
        store(bytes + at, uint32_t{table[number]});
    }
}

// The low bytes of the entries' numbers start at `word_at`. `high` has the rest of each, `Step` bits apart.
template <unsigned Step, Type T>
INLINE void look_up_entries(const Lanes<T>& lanes, size_t word_at, Words high, Words signs, Decoded& out) {
    constexpr const Codebook& book = codebook(T);
    constexpr size_t kEntries = kBlock / book.width;
    Words entries[kEntries];
    UNROLLED for (unsigned e = 0; e < kEntries; ++e) {
        entries[e] = lanes.word(word_at + e / 4) >> 8 * (e % 4) & 255;
        if constexpr (book.entries > 256) entries[e] |= (high << 8) >> Step * e & uint32_t{book.entries - 256};
    }
    fetch_entries<book.entries>(codebook_entries[codebook_index(T)], entries);
    UNROLLED for (unsigned e = 0; e < kEntries; ++e) {
        const Words levels = (entries[e] | entries[e] << fold_shift(book)) & level_bits(book);
        if constexpr (book.width == 4) {
            out.codes[e] = levels | ((e % 2 ? signs >> (1 + e / 2) : signs << (3 - e / 2)) & each_byte(8));
        } else {
            const Words both = levels | (signs << (3 - e) & each_byte(0x88));
            out.codes[2 * e] = both & each_byte(15), out.codes[2 * e + 1] = both >> 4 & each_byte(15);
        }
    }
    UNROLLED for (Words& codes : out.codes)
        codes = look_up(book.codes, codes);
}

template <Type T>
    requires(has_codebook(T))
INLINE Decoded decode(const Lanes<T>& lanes, size_t j) {
    using enum Type;
    Decoded out{};
    Words scales;  // a nibble for each group of the format
    if constexpr (T == IQ1_S) {
        const Words high = lanes.byte(8, 2 * j);
        look_up_entries<3>(lanes, j, high, (Words)((Ints)(high << 16) >> 31), out);
        scales = high >> 12 & 7;
    } else if constexpr (T == IQ1_M) {
        const Words high = lanes.byte(8, 2 * j), four_signs = (high >> 3 & 0x1111) * 0x249 >> 9 & 15;
        look_up_entries<4>(lanes, j, high, four_signs * 0x11111111, out);
        const Words low = shift_right(lanes.word(12), 4 * j), third = shift_right(load_shorts(lanes.narrow(1)), 2 * j);
        scales = (low & 3) | (third << 2 & 4) | (low << 2 & 0x30) | (third << 5 & 0x40);
    } else if constexpr (T == IQ2_XXS || T == IQ3_XXS) {
        const Words word = lanes.word(T == IQ2_XXS ? 2 * j + 1 : 16 + j);
        look_up_entries<0>(lanes, 2 * j, Words{}, with_parity(word), out);
        scales = word >> 28;
    } else if constexpr (T == IQ2_XS) {
        const Words word = lanes.word(2 * j + 1);
        look_up_entries<1>(lanes, 2 * j, word >> 28, with_parity(word), out);
        scales = lanes.byte(16, j);
    } else if constexpr (T == IQ2_S) {
        look_up_entries<2>(lanes, j, lanes.byte(16, j), lanes.word(8 + j), out);
        scales = lanes.byte(18, j);
    } else {
        look_up_entries<1>(lanes, 2 * j, lanes.byte(16, j), lanes.word(18 + j), out);
        scales = shift_right(lanes.word(26), 4 * j);
    }
    constexpr size_t kGroups = kBlock / format(T).group;
    UNROLLED for (size_t g = 0; g < kGroups; ++g) {
        out.scales[g] = times(lanes.half(0) * codebook(T).unit, (scales >> 4 * g << 1 & 30) | 1);
    }
    return out;
}
