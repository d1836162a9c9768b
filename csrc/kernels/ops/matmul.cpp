#include "ops/matmul.h"

#include <cstring>
#include <utility>

namespace echodraft::kernels {
namespace {

// A batch's sums stay in the first-level cache and its inputs in the second. Past a few dozen rows, reading the weights
// again for the next batch hides under the arithmetic.
constexpr size_t kFewestBatchRows = 24, kBatchBytes = 384 << 10;

size_t block_bytes(Type type) { return format(type).quantised() ? sizeof(Quantised) : kBlock * sizeof(float); }

}  // namespace

const float* Rows::at(size_t row) const {
    const size_t rest = row / counts[0];
    const size_t offset = row % counts[0] * strides[0] + rest % counts[1] * strides[1] + rest / counts[1] * strides[2];
    return reinterpret_cast<const float*>(data + offset);
}

bool same_input(Type a, Type b) {
    if (format(a).group != format(b).group || has_whole_scales(a) != has_whole_scales(b)) return false;
    if (!has_whole_scales(a)) return format(a).zero == format(b).zero;
    return bounds_quads(a) == bounds_quads(b) && bounds_octets(a) == bounds_octets(b);
}

Matmul::Matmul(const Kernels& kernels, const Rows& rows, const Routing& routing, size_t workers,
               std::optional<RowKernels> unpacked)
    : kernels_(kernels), rows_(rows), routing_(routing), workers_(workers), unpacked_(unpacked), order_(rows.count()) {}

void Matmul::add(const Matrix& matrix) {
    matrices_.push_back(matrix);
    panels_ += ceil_div(matrix.outputs, kPanel);
    if (!matrix.packed && !unpacked_) spare_bytes_ = std::max(spare_bytes_, ceil_div(kPanel * matrix.stride, 64) * 64);
    if (matrices_.size() > 1) return;
    row_bytes_ =
        unpacked_ ? ceil_div(unpacked_->converted_bytes, 64) * 64 : rows_.columns / kBlock * block_bytes(matrix.type);
    batch_rows_ = std::clamp(kBatchBytes / row_bytes_, kFewestBatchRows, kMostBatchRows);
    ends_.resize(routing_.experts + 2);
    batches_.reserve(std::min(routing_.experts + 1, order_.size()) + order_.size() / batch_rows_);
    if (!routing_.choices) route();
}

size_t Matmul::expert_of(size_t row) const {
    if (routing_.padding && routing_.padding[routing_.choices ? row / rows_.counts[0] : row]) return routing_.experts;
    if (!routing_.choices) return row / rows_.counts[0] % rows_.counts[1] * routing_.experts / rows_.counts[1];
    uint32_t choice;
    std::memcpy(&choice, routing_.choices + row / rows_.counts[0] * routing_.stride + row % rows_.counts[0] * 4, 4);
    return std::min<size_t>(choice, routing_.experts);
}

// A counting sort of the rows by expert.
void Matmul::route() {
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

void Matmul::run(Worker worker, uint8_t* scratch) {
    if (routing_.choices) routing_stage_.complete(worker, 1, [&](size_t) { route(); });
    const size_t pieces = unpacked_ ? 1 : ceil_div(rows_.columns / kBlock, kPieceBlocks);
    converting_.complete(worker, batches_.size() * pieces,
                         [&](size_t task) { convert(batches_[task / pieces], task % pieces, scratch); });
    uint8_t* spare = scratch + input_bytes() + worker.index * spare_bytes_;
    multiplying_.share_runs(worker, batches_.size() * panels_,
                            [&](size_t begin, size_t end) { multiply(begin, end, scratch, spare); });
}

void Matmul::convert(const Batch& batch, size_t piece, uint8_t* scratch) const {
    if (batch.expert == routing_.experts) return;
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

// The tasks are each batch's panels, through all the matrices.
void Matmul::multiply(size_t begin, size_t end, const uint8_t* scratch, uint8_t* spare) const {
    while (begin < end) {
        const Batch& batch = batches_[begin / panels_];
        const Matrix* matrix = matrices_.data();
        size_t first = begin % panels_;
        for (; first * kPanel >= matrix->outputs; ++matrix) first -= ceil_div(matrix->outputs, kPanel);
        const size_t count = std::min(end - begin, ceil_div(matrix->outputs, kPanel) - first);
        const uint8_t* inputs = scratch + batch.first * row_bytes_;
        if (batch.expert == routing_.experts) {
            fill_zeros(batch, *matrix, first, count);
        } else if (unpacked_) {
            multiply_rows(batch, *matrix, first, count, inputs);
        } else {
            multiply_panels(batch, *matrix, first, count, inputs, spare);
        }
        begin += count;
    }
}

// The run is cut into a few parts, which advance side by side. Each is then one unbroken stream from memory.
void Matmul::multiply_panels(const Batch& batch, const Matrix& matrix, size_t first, size_t count,
                             const uint8_t* inputs, uint8_t* spare) const {
    const size_t stride = matrix.packed ? matrix.stride : kPanel * matrix.stride;
    const uint8_t* weights = matrix.data + batch.expert * matrix.expert_stride + first * stride;
    const size_t length = ceil_div(count, matrix.packed ? std::min(kMostStreams, kMostBatchRows / batch.count) : 1);
    alignas(64) float sums[kMostBatchRows][kPanel];
    for (size_t step = 0; step < length; ++step) {
        const size_t streams = ceil_div(count - step, length);
        Panels panels{weights + step * stride, streams, length * stride, rows_.columns / kBlock};
        if (!matrix.packed) {
            const size_t rows = std::min(kPanel, matrix.outputs - (first + step) * kPanel);
            pack_panel(matrix.type, std::exchange(panels.first, spare), rows, rows_.columns, spare);
        }
        kernels_.multiply(matrix.type, panels, inputs, batch.count, sums[0]);
        for (size_t stream = 0; stream < streams; ++stream) {
            const size_t output = (first + stream * length + step) * kPanel, left = matrix.outputs - output;
            for (size_t r = 0; r < batch.count; ++r) {
                float *to = result(batch, matrix, r) + output, *from = sums[stream * batch.count + r];
                // A constant size compiles to a few moves.
                left >= kPanel ? std::memcpy(to, from, sizeof *sums) : std::memcpy(to, from, left * sizeof(float));
            }
        }
    }
}

void Matmul::fill_zeros(const Batch& batch, const Matrix& matrix, size_t first, size_t count) const {
    const size_t begin = first * kPanel, end = std::min(matrix.outputs, begin + count * kPanel);
    for (size_t r = 0; r < batch.count; ++r) std::fill_n(result(batch, matrix, r) + begin, end - begin, 0.f);
}

void Matmul::multiply_rows(const Batch& batch, const Matrix& matrix, size_t first, size_t count,
                           const uint8_t* inputs) const {
    for (size_t output = first * kPanel; output < std::min(matrix.outputs, (first + count) * kPanel); ++output) {
        for (size_t r = 0; r < batch.count; ++r) {
            float* to = result(batch, matrix, r) + output;
            const uint8_t* weights = matrix.data + batch.expert * matrix.expert_stride + output * matrix.stride;
            unpacked_->dot(static_cast<int>(rows_.columns), to, 0, weights, 0, inputs + r * row_bytes_, 0, 1);
        }
    }
}

float* Matmul::result(const Batch& batch, const Matrix& matrix, size_t row) const {
    return matrix.result + order_[batch.first + row] * matrix.result_stride;
}

}  // namespace echodraft::kernels
