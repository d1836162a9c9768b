// Activations, alone or gating another tensor.
#pragma once

#include "ops/chain.h"

namespace echodraft::kernels {

class Activate final : public RowOp {
public:
    Activate(size_t row_width, Activation activation) : RowOp(row_width), activation_(activation) {}

    void apply(const RowMath& math, const Piece& piece) const override {
        math.activate(activation_, piece.numbers, piece.count);
    }

private:
    const Activation activation_;
};

class Gate final : public RowOp {
public:
    Gate(size_t row_width, const Glu& glu, const Rows& ups) : RowOp(row_width), glu_(glu), ups_(ups) {}

    void apply(const RowMath& math, const Piece& piece) const override {
        math.gate(glu_, piece.numbers, ups_.at(piece.row) + piece.column, piece.count);
    }

private:
    const Glu glu_;
    const Rows ups_;
};

}  // namespace echodraft::kernels
