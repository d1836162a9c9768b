// Residuals, biases, scales and clamps.
#pragma once

#include "ops/chain.h"

namespace echodraft::kernels {

// With another tensor, whose rows are as wide or have one number each.
class Combine final : public RowOp {
public:
    Combine(size_t row_width, Arithmetic arithmetic, const Rows& other, bool one_for_each_row)
        : RowOp(row_width), arithmetic_(arithmetic), other_(other), one_for_each_row_(one_for_each_row) {}

    void apply(const RowMath& math, const Piece& piece) const override {
        const float* other = other_.at(piece.row);
        if (one_for_each_row_) {
            math.combine_with_one(arithmetic_, piece.numbers, *other, piece.count);
        } else {
            math.combine(arithmetic_, piece.numbers, other + piece.column, piece.count);
        }
    }

private:
    const Arithmetic arithmetic_;
    const Rows other_;
    const bool one_for_each_row_;
};

class Scale final : public RowOp {
public:
    Scale(size_t row_width, float factor, float offset) : RowOp(row_width), factor_(factor), offset_(offset) {}

    void apply(const RowMath& math, const Piece& piece) const override {
        math.combine_with_one(Arithmetic::kMultiply, piece.numbers, factor_, piece.count);
        if (offset_ != 0) math.combine_with_one(Arithmetic::kAdd, piece.numbers, offset_, piece.count);
    }

private:
    const float factor_, offset_;
};

class Clamp final : public RowOp {
public:
    Clamp(size_t row_width, float least, float most) : RowOp(row_width), least_(least), most_(most) {}

    void apply(const RowMath&, const Piece& piece) const override {
        for (size_t i = 0; i < piece.count; ++i) piece.numbers[i] = std::max(std::min(piece.numbers[i], most_), least_);
    }

private:
    const float least_, most_;
};

}  // namespace echodraft::kernels
