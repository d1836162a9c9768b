#include "ops/visibility.h"

#include <algorithm>
#include <utility>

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
void add_row(const std::vector<int32_t>& seen, Visibility& visibility, uint64_t holes = 0) {
    if (!visibility.sequences.empty() && !seen.empty()) {
        Visibility::Sequence& last = visibility.sequences.back();
        const auto start = std::ranges::find(last.cells, seen[0]);
        const auto [listed, fresh] = std::mismatch(start, last.cells.end(), seen.begin(), seen.end());
        if (start != last.cells.end() && (listed == last.cells.end() || fresh == seen.end())) {
            const auto first = static_cast<size_t>(start - last.cells.begin());
            last.cells.insert(last.cells.end(), fresh, seen.end());
            ++last.rows;
            visibility.runs.push_back({first, first + seen.size(), holes});
            return;
        }
    }
    visibility.sequences.push_back({visibility.runs.size(), 1, seen});
    visibility.runs.push_back({0, seen.size(), holes});
}

// `chain` has what each of the tree's rows would see in a chain. The last of those cells is the row's own.
void add_tree(const Tree& tree, const std::vector<std::vector<int32_t>>& chain, Visibility& visibility) {
    std::vector<int32_t> seen;
    for (size_t row = 0; row < tree.rows(); ++row) {
        const std::vector<int32_t>& at_depth = chain[tree.depth(row)];
        const size_t of_tree = std::min(tree.depth(row) + 1, at_depth.size());  // a window may hide the oldest
        uint64_t holes = 0;
        size_t oldest = row;
        for (size_t count = 1; count < of_tree; ++count) {
            const size_t parent = tree.parent(oldest);
            for (size_t other = parent + 1; other < oldest; ++other) holes |= uint64_t{1} << (row - other);
            oldest = parent;
        }
        seen.assign(at_depth.begin(), at_depth.end() - static_cast<ptrdiff_t>(of_tree));
        for (size_t each = oldest; each <= row; ++each) seen.push_back(chain[each].back());
        add_row(seen, visibility, holes);
    }
}

const Tree* tree_with(const Mask& mask, size_t row) {
    for (const Tree& tree : mask.trees) {
        if (row >= tree.first_row && row < tree.first_row + tree.rows()) return &tree;
    }
    return nullptr;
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
    std::vector<std::vector<int32_t>> chain;  // of the tree that is being read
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
            const Tree* tree = tree_with(mask, slice * mask.rows + row);
            if (!tree) {
                add_row(seen, visibility);
                continue;
            }
            if (seen.empty()) return std::nullopt;
            chain.push_back(seen);
            if (chain.size() == tree->rows()) add_tree(*tree, std::exchange(chain, {}), visibility);
        }
    }
    return visibility;
}

}  // namespace echodraft::kernels
