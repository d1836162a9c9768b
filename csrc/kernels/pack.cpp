// Interleaving weight rows into panels. formats.h draws the layout.
#include <algorithm>
#include <cstring>

#include "kernels.h"

namespace echodraft::kernels {
namespace {

// A `Word` below is one row's, or those of four neighbouring rows in a vector, which every processor has.
using FourWords = uint32_t __attribute__((vector_size(16)));

// Moves the fifth bit of weight 4s + b to bit s of byte b, beside the byte that holds the weight's other four.
template <class Word>
Word spread_fifth_bits(Word bits) {
    Word spread{};
    for (unsigned step = 0; step < 8; ++step) spread |= (((bits >> 4 * step & 15) * 0x204081u) & 0x01010101u) << step;
    return spread;
}

// The K-quants spread a group of 32 codes over up to sixteen words. Each group is gathered into words of its own, so
// that it takes a few constant shifts to unpack. Here `codes` has a byte for each weight, and so four in each word.
template <Type T, class Word>
void gather_group(const Word (&codes)[8], Word* words) {
    if (T == Type::Q6_K) {
        // Six words have a code in the low bits of each byte. The top two bits of three of them make another.
        for (unsigned k = 0; k < 6; ++k) words[k] = codes[k] | (codes[6 + k / 3] >> 2 * (k % 3) & 0x03030303u) << 6;
        return;
    }
    for (unsigned k = 0; k < 4; ++k) words[k] = (codes[k] & 0x0F0F0F0Fu) | (codes[k + 4] & 0x0F0F0F0Fu) << 4;
    if (T == Type::Q4_K) return;
    words[4] = Word{};  // the fifth bits, as Q5_0 has them once they are spread
    for (unsigned k = 0; k < 8; ++k) words[4] |= (codes[k] >> 4 & 0x01010101u) << k;
}

template <Type T, class Word>
void gather_groups(Word (&words)[format(T).words()]) {
    Word file[format(T).words()], codes[8];
    std::ranges::copy(words, file);
    // Q6_K's scales go first, so that a block is read in order.
    if constexpr (T == Type::Q6_K) std::copy_n(file + 48, 4, words);
    constexpr unsigned kScaleWords = T == Type::Q6_K ? 4 : 3;
    constexpr unsigned kGroupWords = (format(T).words() - kScaleWords) / 8;
#pragma GCC unroll 8
    for (unsigned j = 0; j < 8; ++j) {
        for (unsigned k = 0; k < 8; ++k) {
            if constexpr (T == Type::Q6_K) {
                const Word low = file[j / 4 * 16 + j % 2 * 8 + k] >> 4 * (j / 2 % 2) & 0x0F0F0F0Fu;
                codes[k] = low | (file[32 + j / 4 * 8 + k] >> 2 * (j % 4) & 0x03030303u) << 4;
            } else {
                codes[k] = file[(T == Type::Q4_K ? 3 : 11) + j / 2 * 8 + k] >> 4 * (j % 2) & 0x0F0F0F0Fu;
                if constexpr (T == Type::Q5_K) codes[k] |= (file[3 + k] >> j & 0x01010101u) << 4;
            }
        }
        gather_group<T>(codes, words + kScaleWords + kGroupWords * j);
    }
}

// Packs the block at one place in each of a Word's rows.
template <Type T, class Word>
void pack_blocks(const uint8_t* first, size_t row_bytes, size_t lane, uint8_t* packed) {
    constexpr Format f = format(T);
    constexpr size_t kRows = sizeof(Word) / 4;
    [[maybe_unused]] uint8_t rearranged[kRows][f.bytes];
    const uint8_t* blocks[kRows];
    for (size_t row = 0; row < kRows; ++row) {
        blocks[row] = first + row * row_bytes;
        if constexpr (has_codebook(T)) {
            rearrange(T, blocks[row], rearranged[row]);
            blocks[row] = rearranged[row];
        }
        for (size_t field = 0; field < f.narrows; ++field) {
            const uint8_t* source = blocks[row] + f.narrow_at + field * f.narrow_bytes;
            std::memcpy(packed + (field * kPanel + lane + row) * f.narrow_bytes, source, f.narrow_bytes);
        }
    }
    packed += f.narrows * f.narrow_bytes * kPanel;
    if constexpr (f.words() > 0) {
        Word words[f.words()];
        for (size_t index = 0; index < f.words(); ++index) {
            uint32_t each[kRows];
            for (size_t row = 0; row < kRows; ++row) std::memcpy(each + row, blocks[row] + f.words_at + index * 4, 4);
            std::memcpy(words + index, each, sizeof each);
        }
        if constexpr (T == Type::Q5_0 || T == Type::Q5_1) words[0] = spread_fifth_bits(words[0]);
        if constexpr (T == Type::Q4_K || T == Type::Q5_K || T == Type::Q6_K) gather_groups<T>(words);
        for (size_t index = 0; index < f.words(); ++index) {
            const Word word = T == Type::Q8_0 ? words[index] ^ 0x80808080u : words[index];  // to unsigned codes
            std::memcpy(packed + (index * kPanel + lane) * 4, &word, sizeof word);
        }
    }
}

template <class Word>
void pack_rows(Type type, const uint8_t* rows, size_t columns, size_t lane, uint8_t* panel) {
    with_type(type, [&](auto tag) {
        constexpr Format f = format(tag.value);
        for (size_t at = 0; at < f.row_bytes(columns); at += f.bytes) {
            pack_blocks<tag.value, Word>(rows + at, f.row_bytes(columns), lane, panel + at * kPanel);
        }
    });
}

}  // namespace

void pack_row(Type type, const uint8_t* row, size_t columns, size_t lane, uint8_t* panel) {
    pack_rows<uint32_t>(type, row, columns, lane, panel);
}

void pack_panel(Type type, const uint8_t* rows, size_t count, size_t columns, uint8_t* panel) {
    const size_t row_bytes = format(type).row_bytes(columns);
    if (count < kPanel) std::memset(panel, 0, row_bytes * kPanel);
    size_t lane = 0;
    for (; lane + 4 <= count; lane += 4) pack_rows<FourWords>(type, rows + lane * row_bytes, columns, lane, panel);
    for (; lane < count; ++lane) pack_row(type, rows + lane * row_bytes, columns, lane, panel);
}

}  // namespace echodraft::kernels
