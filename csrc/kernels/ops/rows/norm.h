// A norm, without its weights: those are a product that follows it.
#pragma once

#include "ops/chain.h"

namespace echodraft::kernels {

class Normalise final : public RowOp {
public:
    Normalise(size_t row_width, Norm norm, float epsilon)
        : RowOp(row_width, kWholeRows), norm_(norm), epsilon_(epsilon) {}

    void apply(const RowMath& math, const Piece& piece) const override {
        math.normalise(norm_, epsilon_, piece.numbers, piece.count);
    }

private:
    const Norm norm_;
    const float epsilon_;
};

}  // namespace echodraft::kernels
