#include "short_list.h"

#include <stdexcept>

namespace echodraft::kernels {

void ShortList::put(size_t first, std::span<const uint32_t> tokens, size_t size) {
    if (first + tokens.size() > size || size > capacity_) throw std::invalid_argument("The short list is too short.");
    for (const uint32_t token : tokens) unpacked_.emplace_back(first++, token);
    size_ = size;
}

Matrix ShortList::matrix(const WeightSource& source) {
    const size_t row_bytes = format(source.type).row_bytes(source.columns), panel_bytes = row_bytes * kPanel;
    if (!panels_.data()) panels_ = Pages(ceil_div(capacity_, kPanel) * panel_bytes);
    for (const auto& [place, token] : unpacked_) {
        const uint8_t* row = source.data + std::min<size_t>(token, source.outputs - 1) * row_bytes;
        pack_row(source.type, row, source.columns, place % kPanel, panels_.data() + place / kPanel * panel_bytes);
    }
    if (source.mapped && !unpacked_.empty()) release_pages(source.data, source.outputs * row_bytes);
    unpacked_.clear();
    return {panels_.data(), true, source.type, size_, panel_bytes, 0};
}

}  // namespace echodraft::kernels
