// Which cells of the cache each row attends to, oldest first.
//
// llama.cpp puts a token in any free cell, so in a shared cache, or one with a sliding window, the order of cells
// depends on other requests and on earlier passes. Sums in that order would too. So the time at which each cell was
// written is kept, which within a sequence is the order of its tokens.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tree.h"

namespace echodraft::kernels {

class WriteOrder {
public:
    void write(std::span<const int64_t> cells);
    void restore(size_t cell, uint64_t time);
    uint64_t written_at(size_t cell) const { return cell < times_.size() ? times_[cell] : 0; }

private:
    std::vector<uint64_t> times_;
    uint64_t clock_ = 0;
};

// ggml's mask: 16-bit floats [slice][row][column], 0 where a row sees a column and -infinity where it does not.
struct Mask {
    static constexpr uint16_t kHidden = 0xFC00;

    const uint8_t* data;
    size_t columns, rows, slices;
    size_t row_stride, slice_stride;  // bytes
    const int32_t* cells;             // [slice][column]; if null, cell = slice * slice_cells + column
    size_t slice_cells;
    size_t first_cell;                 // where the cells start among those that WriteOrder knows
    const uint8_t* padding = nullptr;  // for each row of each slice, whether it is only padding, and sees nothing
    bool has_distances = false;        // for ALiBi: minus the distance to a token, in place of 0
    std::span<const Tree> trees{};     // whose rows the mask shows as chains
};

struct Visibility {
    // Neighbouring rows that each see an unbroken run of one list of cells: in practice, one sequence's.
    struct Sequence {
        size_t first_row, rows;
        std::vector<int32_t> cells;
    };
    struct Run {
        size_t first, last;
        uint64_t holes = 0;  // as in Query
    };
    std::vector<Sequence> sequences;
    std::vector<Run> runs;  // for each row of each slice
};

// Returns nothing if the mask holds other biases.
std::optional<Visibility> find_visibility(const Mask& mask, const WriteOrder& write_order);

}  // namespace echodraft::kernels
