// Matrix products as jobs: one set of input rows times one or more matrices, dense or chosen by expert.
#pragma once

#include <optional>
#include <vector>

#include "job.h"
#include "kernels.h"

namespace echodraft::kernels {

struct Matrix {
    const uint8_t* data;  // panels, or rows as the file has them
    bool packed;
    Type type;       // does not matter if the matmul has RowKernels
    size_t outputs;  // weight rows
    size_t stride;   // bytes from a panel, or an unpacked row, to the next
    size_t expert_stride;
    float* result;                   // [row][outputs]
    size_t result_stride = outputs;  // floats from a row to the next
};

// Where the rows of input lie. Row r is at index r % counts[0] of the first axis, and so on.
struct Rows {
    const uint8_t* data;
    size_t columns;
    size_t counts[3], strides[3];

    size_t count() const { return counts[0] * counts[1] * counts[2]; }
    const float* at(size_t row) const;
};

// Which expert each row uses. A row that chooses none of them (ggml writes -1) gets zeros.
struct Routing {
    size_t experts = 1;
    const uint8_t* choices = nullptr;  // int32 [token][counts[0]]; without them, experts share out the second axis
    size_t stride = 0;                 // bytes from a token's choices to the next's
    const uint8_t* padding = nullptr;  // for each token, whether it is only padding, which gets zeros too
};

// Matrices can share a matmul if they want their input in the same form.
bool same_input(Type a, Type b);

class Matmul final : public Job {
public:
    // At most `workers` may run it.
    Matmul(const Kernels& kernels, const Rows& rows, const Routing& routing, size_t workers,
           std::optional<RowKernels> unpacked = {});
    void add(const Matrix& matrix);
    size_t scratch_bytes() const override { return input_bytes() + workers_ * spare_bytes_; }
    void run(Worker worker, uint8_t* scratch) override;

private:
    // Rows that use one expert, and so one reading of its weights.
    struct Batch {
        size_t expert, first, count;  // its rows are order_[first] and on
    };

    size_t input_bytes() const { return ceil_div(rows_.count() * row_bytes_, 64) * 64; }
    size_t expert_of(size_t row) const;
    void route();
    void convert(const Batch& batch, size_t piece, uint8_t* scratch) const;
    void multiply(size_t begin, size_t end, const uint8_t* scratch, uint8_t* spare) const;
    void multiply_panels(const Batch& batch, const Matrix& matrix, size_t first, size_t count, const uint8_t* inputs,
                         uint8_t* spare) const;
    void fill_zeros(const Batch& batch, const Matrix& matrix, size_t first, size_t count) const;
    void multiply_rows(const Batch& batch, const Matrix& matrix, size_t first, size_t count,
                       const uint8_t* inputs) const;
    float* result(const Batch& batch, const Matrix& matrix, size_t row) const;

    const Kernels& kernels_;
    const Rows rows_;
    const Routing routing_;
    const size_t workers_;
    const std::optional<RowKernels> unpacked_;
    std::vector<Matrix> matrices_;
    size_t panels_ = 0, row_bytes_ = 0, batch_rows_ = 0;
    size_t spare_bytes_ = 0;  // for each worker, to pack a panel into
    std::vector<uint32_t> order_, ends_;
    std::vector<Batch> batches_;
    Stage routing_stage_, converting_, multiplying_;
};

}  // namespace echodraft::kernels
