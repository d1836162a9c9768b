// The rows of the output matrix that a draft head scores, in place of the whole vocabulary.
//
// A row of logits then starts with those of the common tokens, followed by those of its slot's own tokens.
#pragma once

#include <span>

#include "weights.h"

namespace echodraft::kernels {

class ShortList {
public:
    // The list holds up to `capacity` tokens.
    explicit ShortList(size_t capacity) : capacity_(capacity) {}
    // Puts tokens at the places from `first` on, and makes the list `size` long.
    void put(size_t first, std::span<const uint32_t> tokens, size_t size);
    size_t size() const { return size_; }
    // Packs the rows of the tokens that are new, and returns the matrix.
    Matrix matrix(const WeightSource& source);

private:
    size_t capacity_, size_ = 0;
    std::vector<std::pair<size_t, uint32_t>> unpacked_;  // places and their tokens
    Pages panels_;
};

}  // namespace echodraft::kernels
