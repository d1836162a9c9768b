// The ops with which a router chooses experts and weighs them.
#pragma once

#include <bit>
#include <numeric>

#include "ops/chain.h"

namespace echodraft::kernels {

class Softmax final : public RowOp {
public:
    explicit Softmax(size_t row_width) : RowOp(row_width, kWholeRows) {}

    void apply(const RowMath& math, const Piece& piece) const override { math.softmax(piece.numbers, piece.count); }
};

// Replaces a row by the int32 indices of its numbers, from the largest down. Of two that are equal, the earlier comes
// first. Only the first `wanted` are in order.
class Rank final : public RowOp {
public:
    static constexpr size_t kWidest = 1024;

    Rank(size_t row_width, size_t wanted) : RowOp(row_width, kWholeRows), wanted_(wanted) {}

    void apply(const RowMath&, const Piece& piece) const override {
        uint64_t keys[kWidest];  // as integers, even NaNs have an order
        for (uint32_t i = 0; i < width; ++i) {
            const auto bits = std::bit_cast<uint32_t>(piece.numbers[i]);
            const uint32_t descending = bits >> 31 ? bits : bits ^ 0x7FFFFFFF;
            keys[i] = uint64_t{descending} << 32 | i;
        }
        std::partial_sort(keys, keys + wanted_, keys + width);
        for (size_t i = 0; i < width; ++i) piece.numbers[i] = std::bit_cast<float>(static_cast<uint32_t>(keys[i]));
    }

private:
    const size_t wanted_;
};

// Starts a chain with the sum of each row of the source.
class RowSum final : public RowOp {
public:
    RowSum(const Rows& source, size_t columns) : RowOp(1), source_(source), columns_(columns) {}

    void apply(const RowMath&, const Piece& piece) const override {
        const float* row = source_.at(piece.row);
        *piece.numbers = static_cast<float>(std::accumulate(row, row + columns_, 0.));
    }

private:
    const Rows source_;
    const size_t columns_;
};

// Adds the bias of each row's expert. `choices` has an int32 for each row.
class ExpertBias final : public RowOp {
public:
    ExpertBias(size_t row_width, const Rows& biases, const Rows& choices)
        : RowOp(row_width), biases_(biases), choices_(choices) {}

    void apply(const RowMath& math, const Piece& piece) const override {
        const size_t expert = *choices_.at<uint32_t>(piece.row);
        if (expert >= biases_.count()) return;
        math.combine(Arithmetic::kAdd, piece.numbers, biases_.at(expert) + piece.column, piece.count);
    }

private:
    const Rows biases_, choices_;
};

}  // namespace echodraft::kernels
