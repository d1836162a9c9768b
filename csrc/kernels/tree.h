// One sequence's rows as a tree of continuations, with the bits that each path would have as a chain.
//
// llama.cpp is given the rows as one chain, and prepares their positions, masks and cells so. A row at depth d then
// takes the position and the mask of the chain's row d, with its own ancestors in place of the chain's first rows.
//
//   row       0  1  2  3            0 -- 1
//   parent    -  0  0  2            |
//   depth     0  1  1  2            2 -- 3        row 3 is at the position of row 2, and sees rows 0, 2 and 3
#pragma once

#include <stdexcept>
#include <vector>

#include "formats.h"

namespace echodraft::kernels {

class Tree {
public:
    static constexpr size_t kMostRows = 64;  // so that a set of rows fits in a word

    // `parents` has an earlier row for each row but the first.
    Tree(size_t own_slot, size_t first, const std::vector<size_t>& parents)
        : slot(own_slot), first_row(first), parents_{0}, depths_{0} {
        if (parents.size() >= kMostRows) throw std::invalid_argument("The tree has too many rows.");
        for (const size_t parent : parents) {
            if (parent >= rows()) throw std::invalid_argument("A row must come after its parent.");
            parents_.push_back(parent);
            depths_.push_back(depths_[parent] + 1);
        }
    }

    size_t rows() const { return parents_.size(); }
    size_t parent(size_t row) const { return parents_[row]; }
    size_t depth(size_t row) const { return depths_[row]; }

    size_t slot;
    size_t first_row;  // in the pass

private:
    std::vector<size_t> parents_, depths_;
};

}  // namespace echodraft::kernels
