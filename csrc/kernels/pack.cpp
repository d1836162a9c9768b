// Interleaving weight rows into panels. formats.h draws the layout.
#include <cstring>

#include "kernels.h"

namespace echodraft::kernels {
namespace {

// Moves the fifth bit of weight 4s + b to bit s of byte b, beside the byte that holds the weight's other four.
uint32_t spread_fifth_bits(uint32_t bits) {
    uint32_t spread = 0;
    for (unsigned step = 0; step < 8; ++step) spread |= (((bits >> 4 * step & 15) * 0x204081u) & 0x01010101u) << step;
    return spread;
}

template <Type T>
void pack_block(const uint8_t* block, size_t lane, uint8_t* packed) {
    constexpr Format f = format(T);
    for (size_t field = 0; field < f.narrows; ++field) {
        const uint8_t* source = block + f.narrow_at + field * f.narrow_bytes;
        std::memcpy(packed + (field * kPanel + lane) * f.narrow_bytes, source, f.narrow_bytes);
    }
    packed += f.narrows * f.narrow_bytes * kPanel;
    for (size_t index = 0; index < f.words(); ++index) {
        uint32_t word;
        std::memcpy(&word, block + f.words_at + 4 * index, 4);
        if (T == Type::Q8_0) word ^= 0x80808080u;  // to unsigned codes
        if ((T == Type::Q5_0 || T == Type::Q5_1) && index == 0) word = spread_fifth_bits(word);
        std::memcpy(packed + (index * kPanel + lane) * 4, &word, 4);
    }
}

}  // namespace

void pack_panel(Type type, const uint8_t* rows, size_t count, size_t columns, uint8_t* panel) {
    with_type(type, [&](auto tag) {
        constexpr Format f = format(tag.value);
        const size_t row_bytes = f.row_bytes(columns);
        if (count < kPanel) std::memset(panel, 0, row_bytes * kPanel);
        for (size_t lane = 0; lane < count; ++lane) {
            for (size_t at = 0; at < row_bytes; at += f.bytes) {
                pack_block<tag.value>(rows + lane * row_bytes + at, lane, panel + at * kPanel);
            }
        }
    });
}

}  // namespace echodraft::kernels
