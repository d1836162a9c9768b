// The small ops between a layer's products: norms, RoPE, activations, residuals, the routing of experts.
//
// A chain takes a piece of a tensor through several ops while it stays in the first-level cache. It runs as a job of
// its own, or before or after a product. The same code runs in all three places, so fusing never changes a bit.
#pragma once

#include <memory>
#include <vector>

#include "job.h"
#include "row_math.h"

namespace echodraft::kernels {

// Where a tensor's rows lie. Row r is at index r % counts[0] of the first axis, and so on. A stride of 0 repeats rows.
struct Rows {
    uint8_t* data;
    size_t counts[3], strides[3];  // the strides are in bytes

    static Rows matrix(const void* data, size_t count, size_t stride) {
        return {static_cast<uint8_t*>(const_cast<void*>(data)), {count, 1, 1}, {stride, 0, 0}};
    }

    size_t count() const { return counts[0] * counts[1] * counts[2]; }

    template <class Number = float>
    Number* at(size_t row) const {
        if (row < counts[0]) return reinterpret_cast<Number*>(data + row * strides[0]);
        const size_t rest = row / counts[0];
        const size_t offset =
            row % counts[0] * strides[0] + rest % counts[1] * strides[1] + rest / counts[1] * strides[2];
        return reinterpret_cast<Number*>(data + offset);
    }
};

// Some numbers of one row.
struct Piece {
    float* numbers;
    size_t row, column, count;
};

// One op, which changes a piece in place. The first of a chain may fill it, and the last may store it.
class RowOp {
public:
    enum Needs { kAnyPiece, kWholeRows };

    explicit RowOp(size_t row_width, Needs needs = kAnyPiece)
        : width(row_width), granule(needs == kWholeRows ? row_width : 1) {}
    virtual ~RowOp() = default;
    virtual void apply(const RowMath& math, const Piece& piece) const = 0;

    // Each op cuts the tensor into rows of its own width, as it was reshaped for that op: a token's, or a head's.
    const size_t width, granule;
};

class Chain {
public:
    void add(std::unique_ptr<RowOp> op);
    // Pieces must start and end at multiples of this.
    size_t granule() const { return granule_; }
    // `start` counts the numbers of the tensor before the piece.
    void apply(const RowMath& math, float* numbers, size_t start, size_t count) const;

private:
    std::vector<std::unique_ptr<RowOp>> ops_;
    size_t granule_ = 1;
};

// A chain that fills its pieces and stores them, over a tensor of `count` numbers.
class ChainJob final : public Job {
public:
    // At most `workers` may run it.
    ChainJob(const RowMath& math, Chain chain, size_t count, size_t workers);
    void reset() { stage_.reset(); }
    size_t scratch_bytes() const override { return workers_ * whole_lines(piece_ * sizeof(float)); }
    bool is_small() const override;
    void run(Worker worker, uint8_t* scratch) override;

private:
    const RowMath& math_;
    const Chain chain_;
    const size_t count_, workers_, piece_;
    Stage stage_;
};

}  // namespace echodraft::kernels
