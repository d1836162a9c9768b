// Matrix products as jobs: one set of input rows times one or more matrices, dense or chosen by expert.
//
//   prologue (load, norm)  ->  quantise  ->  multiply a tile  ->  epilogue (bias, RoPE, GLU, residual, store)
//
// Nothing between the prologue's load and the epilogue's store leaves a worker's own memory.
#pragma once

#include <optional>

#include "kernels.h"
#include "ops/routes.h"

namespace echodraft::kernels {

struct Matrix {
    const uint8_t* data;  // panels, or rows as the file has them
    bool packed;
    Type type;       // does not matter if the matmul has RowKernels
    size_t outputs;  // weight rows
    size_t stride;   // bytes from a panel, or an unpacked row, to the next
    size_t expert_stride;
};

// Matrices can share a matmul if they want their input in the same form.
bool same_input(Type a, Type b);

class Matmul final : public Job {
public:
    static constexpr size_t kWidestGranule = 512;  // of an epilogue

    struct Input {
        std::shared_ptr<const Chain> prologue;  // it fills rows, and stores nothing
        size_t columns;
        size_t repeats = 1;        // how many neighbouring rows of the product use each: all of a token's experts may
        bool overwritten = false;  // whether an epilogue stores over what the prologue reads
    };

    // The two halves of a GLU stay together: whoever multiplies some outputs of the gate takes the same ones of `up`.
    struct Gating {
        Chain after_gate;
        Matrix up;
        Chain after_up;
        Glu glu;
    };

    struct Output {
        Matrix matrix;
        std::optional<Gating> gating{};
        Chain epilogue{};  // it ends by storing
    };

    // At most `workers` may run it. Chosen routes must have been sorted by then.
    Matmul(const Kernels& kernels, Input input, std::shared_ptr<Routes> routes, std::vector<Output> outputs,
           size_t workers, std::optional<RowKernels> unpacked = {});
    // Needed before each run. `padding` is for routes that are not chosen, as Routes::bind takes it.
    void bind(const Tuning& tuning, const uint8_t* padding = nullptr);
    size_t scratch_bytes() const override { return shared_bytes() + workers_ * workspace_bytes(); }
    size_t barriers() const override { return converts_privately_ ? 0 : 1; }
    void run(Worker worker, uint8_t* scratch) override;

private:
    using Batch = Routes::Batch;

    // A worker's memory.
    struct Workspace {
        uint8_t* inputs;  // converted, as [batch][block][row]; shared unless each converts for itself
        float *row, *tile, *up_tile;
        uint8_t* panel;  // to pack into
    };

    size_t input_bytes() const { return whole_lines(routes_->rows() * row_bytes_); }
    size_t shared_bytes() const { return converts_privately_ ? 0 : input_bytes(); }
    size_t tile_stride() const;
    size_t tile_bytes() const;
    size_t workspace_bytes() const;
    Workspace workspace(Worker worker, uint8_t* scratch) const;

    void convert(size_t row, size_t first_column, const Workspace& space) const;
    void multiply(size_t begin, size_t end, const Workspace& space) const;
    void compute_tile(const Batch& batch, const Output& output, size_t first, size_t count,
                      const Workspace& space) const;
    void multiply_tile(const Batch& batch, const Matrix& matrix, size_t first, size_t count, const Workspace& space,
                       float* tile) const;
    void multiply_panels(const Batch& batch, const Matrix& matrix, size_t first, size_t count, const Workspace& space,
                         float* tile) const;

    const Kernels& kernels_;
    const Input input_;
    const std::shared_ptr<Routes> routes_;
    const std::vector<Output> outputs_;
    const size_t workers_;
    const std::optional<RowKernels> unpacked_;
    size_t row_bytes_ = 0;      // of a converted row
    size_t piece_columns_ = 0;  // that are converted together
    size_t unit_ = kPanel;      // the outputs of a task
    size_t units_ = 0;          // in all the matrices
    size_t tile_outputs_ = 0, panel_bytes_ = 0;

    Tuning tuning_;
    bool converts_privately_ = false;
    Stage converting_, multiplying_;
    Barrier converted_;
};

// A product with nothing fused to it. Without `routes`, it has one expert.
std::unique_ptr<Matmul> plain_matmul(const Kernels& kernels, const Matrix& matrix, size_t columns, const Rows& inputs,
                                     const Rows& results, size_t workers, std::shared_ptr<Routes> routes = {});

}  // namespace echodraft::kernels
