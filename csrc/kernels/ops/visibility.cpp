#include "ops/visibility.h"

#include <algorithm>

namespace echodraft::kernels {
namespace {

constexpr uint16_t kNegativeZero = 0x8000;

struct Column {
    size_t index;
    int32_t cell;
};

std::vector<Column> oldest_first(const Mask& mask, size_t slice, const WriteOrder& write_order) {
    std::vector<Column> columns;
    columns.reserve(mask.columns);
    for (size_t index = 0; index < mask.columns; ++index) {
        const int32_t cell = mask.cells ? mask.cells[slice * mask.columns + index]
                                        : static_cast<int32_t>(slice * mask.slice_cells + index);
        if (cell >= 0) columns.push_back({index, cell});
    }
    const auto write_time = [&](const Column& column) {
        return write_order.written_at(mask.first_cell + static_cast<size_t>(column.cell));
    };
    if (!std::ranges::is_sorted(columns, {}, write_time)) std::ranges::stable_sort(columns, {}, write_time);
    return columns;
}

// Adds a row to the last sequence if its cells carry on that one's list, and else starts another.
void add_row(const std::vector<int32_t>& seen, Visibility& visibility) {
    if (!visibility.sequences.empty() && !seen.empty()) {
        Visibility::Sequence& last = visibility.sequences.back();
        const auto start = std::ranges::find(last.cells, seen[0]);
        const auto [listed, fresh] = std::mismatch(start, last.cells.end(), seen.begin(), seen.end());
        if (start != last.cells.end() && (listed == last.cells.end() || fresh == seen.end())) {
            const auto first = static_cast<size_t>(start - last.cells.begin());
            last.cells.insert(last.cells.end(), fresh, seen.end());
            ++last.rows;
            visibility.runs.push_back({first, first + seen.size()});
            return;
        }
    }
    visibility.sequences.push_back({visibility.runs.size(), 1, seen});
    visibility.runs.push_back({0, seen.size()});
}

}  // namespace

void WriteOrder::write(std::span<const int64_t> cells) {
    for (const int64_t cell : cells) {
        if (cell >= 0) restore(static_cast<size_t>(cell), clock_ + 1);
    }
}

void WriteOrder::restore(size_t cell, uint64_t time) {
    times_.resize(std::max(times_.size(), cell + 1));
    times_[cell] = time;
    clock_ = std::max(clock_, time);
}

std::optional<Visibility> find_visibility(const Mask& mask, const WriteOrder& write_order) {
    Visibility visibility;
    std::vector<int32_t> seen;
    for (size_t slice = 0; slice < mask.slices; ++slice) {
        const std::vector<Column> columns = oldest_first(mask, slice, write_order);
        for (size_t row = 0; row < mask.rows; ++row) {
            const auto* values =
                reinterpret_cast<const uint16_t*>(mask.data + slice * mask.slice_stride + row * mask.row_stride);
            seen.clear();
            const bool is_padding = mask.padding && mask.padding[slice * mask.rows + row];
            if (is_padding) {
                add_row(seen, visibility);
                continue;
            }
            for (const Column& column : columns) {
                const uint16_t value = values[column.index];
                if (value == Mask::kHidden) continue;
                if (value != 0 && value != kNegativeZero && !mask.has_distances) return std::nullopt;
                seen.push_back(column.cell);
            }
            add_row(seen, visibility);
        }
    }
    return visibility;
}

}  // namespace echodraft::kernels
