// The ops that start a chain by filling its pieces, and those that end it by storing them.
#pragma once

#include <cstring>

#include "ops/chain.h"

namespace echodraft::kernels {

class Load final : public RowOp {
public:
    Load(size_t row_width, const Rows& source) : RowOp(row_width), source_(source) {}

    void apply(const RowMath&, const Piece& piece) const override {
        std::memcpy(piece.numbers, source_.at(piece.row) + piece.column, piece.count * sizeof(float));
    }

private:
    const Rows source_;
};

// Loads the rows that `indices` name: one int32 for each row, in lists that each choose from one matrix of the source.
class Gather final : public RowOp {
public:
    Gather(size_t row_width, const Rows& source, const Rows& indices)
        : RowOp(row_width), source_(source), indices_(indices) {}

    void apply(const RowMath&, const Piece& piece) const override {
        const size_t index = *indices_.at<uint32_t>(piece.row), matrix = piece.row / indices_.counts[0];
        if (index >= source_.counts[0]) {
            std::fill_n(piece.numbers, piece.count, 0.f);
            return;
        }
        const float* row = source_.at(matrix * source_.counts[0] + index);
        std::memcpy(piece.numbers, row + piece.column, piece.count * sizeof(float));
    }

private:
    const Rows source_, indices_;
};

class Store final : public RowOp {
public:
    Store(size_t row_width, const Rows& target) : RowOp(row_width), target_(target) {}

    void apply(const RowMath&, const Piece& piece) const override {
        std::memcpy(target_.at(piece.row) + piece.column, piece.numbers, piece.count * sizeof(float));
    }

private:
    const Rows target_;
};

// Stores each token's keys or values in its cell of a cache of 16-bit floats.
class CacheWrite final : public RowOp {
public:
    CacheWrite(size_t row_width, const Rows& cache, const int64_t* cells)
        : RowOp(row_width), cache_(cache), cells_(cells) {}

    void apply(const RowMath& math, const Piece& piece) const override {
        const auto cell = static_cast<size_t>(cells_[piece.row]);
        if (cell < cache_.count()) math.to_halves(piece.numbers, cache_.at<uint16_t>(cell) + piece.column, piece.count);
    }

private:
    const Rows cache_;
    const int64_t* const cells_;
};

}  // namespace echodraft::kernels
