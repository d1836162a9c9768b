#include "product.h"

#include <cstring>

namespace echodraft::kernels {
namespace {

// A batch's sums stay in the first-level cache and its inputs in the second. Past a few dozen rows, reading the weights
// again for the next batch hides under the arithmetic.
constexpr size_t kMostBatchRows = 64, kFewestBatchRows = 24, kBatchBytes = 384 << 10;
constexpr size_t kPieceBlocks = 16;  // converted in one task

size_t block_bytes(Type type) { return format(type).quantised() ? sizeof(Quantised) : kBlock * sizeof(float); }

}  // namespace

const float* Rows::at(size_t row) const {
    const size_t rest = row / counts[0];
    const size_t offset = row % counts[0] * strides[0] + rest % counts[1] * strides[1] + rest / counts[1] * strides[2];
    return reinterpret_cast<const float*>(data + offset);
}

bool same_input(Type a, Type b) { return format(a).group == format(b).group && format(a).zero == format(b).zero; }

Product::Product(const Kernels& kernels, const Rows& rows, const Routing& routing, std::optional<RowKernels> unpacked)
    : kernels_(kernels), rows_(rows), routing_(routing), unpacked_(unpacked), order_(rows.count()) {}

void Product::add(const Matrix& matrix) {
    matrices_.push_back(matrix);
    panels_ += ceil_div(matrix.outputs, kPanel);
    if (matrices_.size() > 1) return;
    row_bytes_ =
        unpacked_ ? ceil_div(unpacked_->converted_bytes, 64) * 64 : rows_.columns / kBlock * block_bytes(matrix.type);
    batch_rows_ = std::clamp(kBatchBytes / row_bytes_, kFewestBatchRows, kMostBatchRows);
    ends_.resize(routing_.experts + 2);
    batches_.reserve(std::min(routing_.experts + 1, order_.size()) + order_.size() / batch_rows_);
    if (!routing_.choices) route();
}

size_t Product::expert_of(size_t row) const {
    if (!routing_.choices) return routing_.experts == 1 ? 0 : row * routing_.experts / order_.size();
    uint32_t choice;
    std::memcpy(&choice, routing_.choices + row / rows_.counts[0] * routing_.stride + row % rows_.counts[0] * 4, 4);
    return std::min<size_t>(choice, routing_.experts);
}

// A counting sort of the rows by expert.
void Product::route() {
    for (size_t row = 0; row < order_.size(); ++row) ++ends_[expert_of(row) + 1];
    for (size_t expert = 0; expert <= routing_.experts; ++expert) {
        const size_t first = ends_[expert], count = ends_[expert + 1], parts = ceil_div(count, batch_rows_);
        for (size_t part = 0; part < parts; ++part) {
            const size_t begin = count * part / parts, end = count * (part + 1) / parts;
            batches_.push_back({expert, first + begin, end - begin});
        }
        ends_[expert + 1] += ends_[expert];
    }
    for (uint32_t row = 0; row < order_.size(); ++row) order_[ends_[expert_of(row)]++] = row;
}

void Product::run(Worker worker, uint8_t* scratch) {
    if (routing_.choices) routing_stage_.complete(worker, 1, [&](size_t) { route(); });
    const size_t pieces = unpacked_ ? 1 : ceil_div(rows_.columns / kBlock, kPieceBlocks);
    converting_.complete(worker, batches_.size() * pieces,
                         [&](size_t task) { convert(batches_[task / pieces], task % pieces, scratch); });
    multiplying_.share(worker, batches_.size() * panels_,
                       [&](size_t task) { multiply(batches_[task / panels_], task % panels_, scratch); });
}

void Product::convert(const Batch& batch, size_t piece, uint8_t* scratch) const {
    const Type type = matrices_[0].type;
    const size_t first = piece * kPieceBlocks, blocks = std::min(kPieceBlocks, rows_.columns / kBlock - first);
    uint8_t* converted = scratch + batch.first * row_bytes_;
    for (size_t r = 0; r < batch.count; ++r) {
        const float* row = rows_.at(order_[batch.first + r]) + first * kBlock;
        const size_t at = first * batch.count + r;
        if (unpacked_) {
            unpacked_->convert(row, converted + r * row_bytes_, static_cast<int64_t>(rows_.columns));
        } else if (format(type).quantised()) {
            kernels_.quantise(type, row, blocks, reinterpret_cast<Quantised*>(converted) + at, batch.count);
        } else {
            for (size_t block = 0; block < blocks; ++block) {
                float* copy = reinterpret_cast<float*>(converted) + (at + block * batch.count) * kBlock;
                std::memcpy(copy, row + block * kBlock, kBlock * sizeof(float));
            }
        }
    }
}

void Product::multiply(const Batch& batch, size_t panel, const uint8_t* scratch) const {
    const Matrix* matrix = matrices_.data();
    for (; panel * kPanel >= matrix->outputs; ++matrix) panel -= ceil_div(matrix->outputs, kPanel);
    const uint8_t* weights = matrix->data + batch.expert * matrix->expert_stride;
    const uint8_t* inputs = scratch + batch.first * row_bytes_;
    const size_t first = panel * kPanel, width = std::min(kPanel, matrix->outputs - first);
    const auto result = [&](size_t r) { return matrix->result + order_[batch.first + r] * matrix->outputs + first; };
    if (batch.expert == routing_.experts) {
        for (size_t r = 0; r < batch.count; ++r) std::fill_n(result(r), width, 0.f);
        return;
    }
    if (unpacked_) {
        for (size_t output = 0; output < width; ++output) {
            for (size_t r = 0; r < batch.count; ++r) {
                unpacked_->dot(static_cast<int>(rows_.columns), result(r) + output, 0,
                               weights + (first + output) * matrix->stride, 0, inputs + r * row_bytes_, 0, 1);
            }
        }
        return;
    }
    alignas(64) float sums[kMostBatchRows][kPanel];
    for (size_t r = 0; r < batch.count; ++r) {
        __builtin_prefetch(result(r), 1, 2);
        __builtin_prefetch(result(r) + width - 1, 1, 2);
    }
    kernels_.multiply(matrix->type, weights + panel * matrix->stride, rows_.columns / kBlock, inputs, batch.count,
                      sums[0]);
    for (size_t r = 0; r < batch.count; ++r) {
        // A constant size compiles to a few moves.
        width == kPanel ? std::memcpy(result(r), sums[r], sizeof sums[r])
                        : std::memcpy(result(r), sums[r], width * sizeof(float));
    }
}

}  // namespace echodraft::kernels
