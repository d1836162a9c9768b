// The IQ1 to IQ3 types, whose weights come four or eight at a time from a codebook.
//
// A codebook's entry has a level of up to three bits for each weight. It is held in a word:
//   byte b:  low nibble = weight b, high nibble = weight 4 + b
// The weight's sign goes into the nibble's fourth bit, and a table of sixteen then gives its code. Packing turns the 32
// signs of a group into one word of the same shape, in which bit g of a nibble belongs to the g-th eight weights.
#pragma once

#include "formats.h"

namespace echodraft::kernels {

struct Codebook {
    size_t entries, width;  // of an entry, in weights
    uint32_t levels;
    float unit;         // a group's scale is the block's, times this, times an odd number
    uint8_t codes[16];  // for each level and sign, plus the format's zero
};

constexpr size_t kCodebooks = 7, kMostEntries = 2048;

// clang-format off
constexpr Codebook kCodebookOf[kCodebooks] = {
    // In IQ1 the sign is that of a small shift.
    {2048, 8, 3, .125f, { 2, 10, 18,  0,  0,   0,   0,   0,     0,  8, 16}},
    {2048, 8, 3, .125f, { 2, 10, 18,  0,  0,   0,   0,   0,     0,  8, 16}},
    { 256, 8, 3, .125f, {51, 68, 86,  0,  0,   0,   0,   0,    35, 18,  0}},
    { 512, 8, 3, .125f, {51, 68, 86,  0,  0,   0,   0,   0,    35, 18,  0}},
    {1024, 8, 3, .125f, {51, 68, 86,  0,  0,   0,   0,   0,    35, 18,  0}},
    { 256, 4, 8, .25f,  {66, 74, 82, 90, 98, 106, 114, 124,    58, 50, 42, 34, 26, 18, 10, 0}},
    { 512, 4, 8, 1.f,   {16, 18, 20, 22, 24,  26,  28,  30,    14, 12, 10,  8,  6,  4,  2, 0}},
};
// clang-format on

constexpr bool has_codebook(Type type) { return type >= Type::IQ1_S; }
constexpr size_t codebook_index(Type type) { return static_cast<size_t>(type) - static_cast<size_t>(Type::IQ1_S); }
constexpr const Codebook& codebook(Type type) { return kCodebookOf[codebook_index(type)]; }
constexpr unsigned nibble_shift(size_t weight) { return static_cast<unsigned>(weight % 4 * 8 + weight / 4 * 4); }

// The entries belong to ggml, and are learned from it once, before any kernel runs. See ggml.cpp.
// Those of four weights are followed by copies in the high nibbles, so that two make a word with no shift.
alignas(64) extern uint32_t codebook_entries[kCodebooks][kMostEntries];
// The same in 16 bits: the word's upper half is folded into the gaps of its lower half.
alignas(64) extern uint16_t folded_entries[kCodebooks][kMostEntries];
void set_entry(Type type, size_t number, uint32_t levels);

// 32 weights of a block as the file has it.
struct CodedGroup {
    uint16_t entries[8];
    uint8_t signs[4];   // a bit for each weight
    uint8_t scales[2];  // of each half; the odd number is twice this, plus one
};

CodedGroup read_group(Type type, const uint8_t* block, size_t group);
uint16_t block_scale(Type type, const uint8_t* block);  // in half precision
// Copies a block, with its bits in the order that simd/codebook.h reads.
void rearrange(Type type, const uint8_t* block, uint8_t* rearranged);

}  // namespace echodraft::kernels
