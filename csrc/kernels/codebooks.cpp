#include "codebooks.h"

#include <bit>
#include <cstring>

namespace echodraft::kernels {
namespace {

template <class Number>
uint32_t read(const uint8_t* at) {
    Number number;
    std::memcpy(&number, at, sizeof number);
    return number;
}

template <class Number>
void write(uint8_t* at, uint32_t value) {
    const auto number = static_cast<Number>(value);
    std::memcpy(at, &number, sizeof number);
}

// Some types store seven signs of eight, and the last makes the count of negative weights even.
uint32_t with_parity(uint32_t seven) {
    return (seven & 127) | static_cast<uint32_t>(std::popcount(seven & 127) & 1) << 7;
}

uint32_t iq1_m_scale(const uint8_t* block, size_t half) {
    return read<uint16_t>(block + 48 + half / 4 * 2) >> 3 * (half % 4) & 7;
}

// Takes `Bits` signs for each eight weights, `Stride` bits apart.
template <unsigned Bits, unsigned Stride>
uint32_t spread_signs(uint64_t signs) {
    const auto to_bytes = [](uint32_t four) { return (four & 15) * 0x204081u & 0x01010101u; };
    uint32_t spread = 0;
    for (unsigned g = 0; g < 4; ++g) {
        const uint32_t eight = signs >> Stride * g & ((1u << Bits) - 1);
        spread |= (to_bytes(eight) | to_bytes(eight >> 4) << 4) << g;
    }
    return spread;
}

}  // namespace

alignas(64) uint32_t codebook_entries[kCodebooks][kMostEntries];
alignas(64) uint16_t folded_entries[kCodebooks][kMostEntries];

void set_entry(Type type, size_t number, uint32_t levels) {
    uint32_t* entries = codebook_entries[codebook_index(type)];
    entries[number] = levels;
    if (codebook(type).width == 4) entries[codebook(type).entries + number] = levels << 4;
    const unsigned gap = codebook(type).width == 4 ? 4 : 2;
    folded_entries[codebook_index(type)][number] = static_cast<uint16_t>(levels | levels >> 16 << gap);
}

CodedGroup read_group(Type type, const uint8_t* b, size_t j) {
    CodedGroup group{};
    const auto fill = [&](auto entry, auto signs, uint32_t low_scale, uint32_t high_scale) {
        for (size_t e = 0; e < kBlock / codebook(type).width; ++e) group.entries[e] = static_cast<uint16_t>(entry(e));
        for (size_t g = 0; g < 4; ++g) group.signs[g] = static_cast<uint8_t>(signs(g));
        group.scales[0] = low_scale & 15;
        group.scales[1] = high_scale & 15;
    };
    // The low byte of an entry's number, and `bits` more from a word that has some for each entry, `step` apart.
    const auto entries = [](const uint8_t* low, uint32_t high = 0, unsigned bits = 0, unsigned step = 0) {
        return [=](size_t e) { return low[e] | (high >> step * e & ((1u << bits) - 1)) << 8; };
    };
    const auto bytes = [](const uint8_t* signs) { return [=](size_t g) { return signs[g]; }; };
    const auto sevens = [](uint32_t word) { return [=](size_t g) { return with_parity(word >> 7 * g); }; };
    if (type == Type::IQ1_S) {
        const uint32_t high = read<uint16_t>(b + 34 + 2 * j), scale = high >> 12 & 7;
        fill(entries(b + 2 + 4 * j, high, 3, 3), [&](size_t) { return (high >> 15) * 255; }, scale, scale);
    } else if (type == Type::IQ1_M) {
        const uint32_t high = read<uint16_t>(b + 32 + 2 * j);
        const auto signs = [&](size_t g) { return (high >> (4 * g + 3) & 1) * 255; };
        fill(entries(b + 4 * j, high, 3, 4), signs, iq1_m_scale(b, 2 * j), iq1_m_scale(b, 2 * j + 1));
    } else if (type == Type::IQ2_XXS || type == Type::IQ3_XXS) {
        const uint32_t word = read<uint32_t>(type == Type::IQ2_XXS ? b + 6 + 8 * j : b + 66 + 4 * j);
        fill(entries(b + 2 + 8 * j), sevens(word), word >> 28, word >> 28);
    } else if (type == Type::IQ2_XS) {
        const auto both = [&](size_t g) { return read<uint16_t>(b + 2 + 8 * j + 2 * g); };
        fill([&](size_t e) { return both(e) & 511; }, [&](size_t g) { return with_parity(both(g) >> 9); }, b[66 + j],
             b[66 + j] >> 4);
    } else if (type == Type::IQ2_S) {
        fill(entries(b + 2 + 4 * j, b[66 + j], 2, 2), bytes(b + 34 + 4 * j), b[74 + j], b[74 + j] >> 4);
    } else {
        const uint32_t scale = b[106 + j / 2] >> 4 * (j % 2);
        fill(entries(b + 2 + 8 * j, b[66 + j], 1, 1), bytes(b + 74 + 4 * j), scale, scale);
    }
    return group;
}

uint16_t block_scale(Type type, const uint8_t* block) {
    if (type != Type::IQ1_M) return static_cast<uint16_t>(read<uint16_t>(block));
    uint32_t bits = 0;
    for (size_t i = 0; i < 4; ++i) bits |= uint32_t{block[49 + 2 * i]} >> 4 << 4 * i;
    return static_cast<uint16_t>(bits);
}

void rearrange(Type type, const uint8_t* block, uint8_t* to) {
    std::memcpy(to, block, format(type).bytes);
    if (type == Type::IQ1_M) {  // two bits of each scale, then the block's scale, then each scale's third bit
        uint32_t low = 0, high = 0;
        for (size_t half = 0; half < 16; ++half) {
            low |= (iq1_m_scale(block, half) & 3) << 2 * half;
            high |= iq1_m_scale(block, half) >> 2 << half;
        }
        write<uint32_t>(to + 48, low);
        write<uint32_t>(to + 52, block_scale(type, block) | high << 16);
    }
    for (size_t j = 0; j < 8; ++j) {
        if (type == Type::IQ2_XXS || type == Type::IQ3_XXS) {  // the scale lies where the eighth signs would
            uint8_t* at = type == Type::IQ2_XXS ? to + 6 + 8 * j : to + 66 + 4 * j;
            write<uint32_t>(at, spread_signs<7, 7>(read<uint32_t>(at)) | (read<uint32_t>(at) & 0xF0000000));
        } else if (type == Type::IQ2_XS) {  // there, the entries' ninth bits do
            const uint8_t* from = block + 2 + 8 * j;
            uint32_t word = spread_signs<7, 16>((read<uint32_t>(from) | uint64_t{read<uint32_t>(from + 4)} << 32) >> 9);
            for (size_t g = 0; g < 4; ++g) {
                to[2 + 8 * j + g] = from[2 * g];
                word |= (from[2 * g + 1] & 1u) << (28 + g);
            }
            write<uint32_t>(to + 6 + 8 * j, word);
        } else if (type == Type::IQ2_S || type == Type::IQ3_S) {
            uint8_t* at = to + (type == Type::IQ2_S ? 34 : 74) + 4 * j;
            write<uint32_t>(at, spread_signs<8, 8>(read<uint32_t>(at)));
        }
    }
}

}  // namespace echodraft::kernels
