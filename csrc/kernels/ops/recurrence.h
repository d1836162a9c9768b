// Recurrent layers as jobs: the gated delta rule, Mamba-2's scan, and the short convolution before either.
//
// A drafted row never changes a layer's state. Its few inputs go into a log, and the next pass first applies those that
// were accepted. Every number then meets the same operations in the same order as in plain decoding. In a tree, a row
// starts from its parent's state, and a convolution takes its ancestors' inputs.
//
// A head's state is cut into strips of 32 values, so that a strip stays in the first-level cache through all the rows:
//   strip 0:  key0[v0..v31] key1[v0..v31] ...
//   strip 1:  key0[v32..v63] key1[v32..v63] ...
// Each lane works on one value, so no sum crosses lanes.
#pragma once

#include <span>

#include "job.h"
#include "kernels.h"
#include "memory.h"
#include "pass.h"

namespace echodraft::kernels {

// One layer's state and log of pending rows, for each slot.
class LayerState {
public:
    // A convolution has no keys: `values` channels, and its last `heads` inputs.
    struct Shape {
        size_t heads, keys, values;
        size_t state_floats() const { return heads * std::max<size_t>(keys, 1) * values; }
        size_t logged_floats() const { return keys ? heads * (keys + values + 1) : values; }
    };

    LayerState(const Shape& shape, size_t slots);
    float* state(size_t slot) const;
    float* logged(size_t slot, size_t row) { return logs_[slot].data() + row * shape.logged_floats(); }
    void make_room(std::span<const SequenceRows> entries);
    // Applies a slot's pending rows outside any pass, so that its state can be saved.
    void commit(const Kernels& kernels, size_t slot, size_t pending);
    // Puts a drafted row of the entry's pass in the place of an earlier one.
    void move_logged(const SequenceRows& entry, size_t from, size_t to);

    const Shape shape;

private:
    Pages states_;
    std::vector<std::vector<float>> logs_;
};

// Floats indexed by head, row and sequence.
struct Strided {
    const uint8_t* data;
    size_t head_stride, row_stride, sequence_stride;  // bytes

    const float* at(size_t head, size_t row, size_t sequence) const {
        return reinterpret_cast<const float*>(data + head * head_stride + row * row_stride +
                                              sequence * sequence_stride);
    }
};

struct RecurrentLayer {
    Strided queries, keys, values;
    size_t key_heads;
    Strided gates;  // the logarithm of the decay or, in Mamba-2, the time step before its softplus
    Strided rates;  // beta or, in Mamba-2, A
    bool delta_rule;
    size_t rows;    // of each sequence, with padding
    float* output;  // [sequence][row][head][value]
};

class Recurrence final : public Job {
public:
    // `entries` must outlive the job. At most `workers` may run it.
    Recurrence(const Kernels& kernels, const RecurrentLayer& layer, LayerState& state,
               std::span<const SequenceRows> entries, size_t workers);
    size_t scratch_bytes() const override { return workers_ * spare_floats() * sizeof(float); }
    void run(Worker worker, uint8_t* scratch) override;

private:
    StateStep step_of(size_t head, size_t row, size_t sequence) const;
    size_t spare_floats() const { return spare_count_ * state_.shape.keys * kStrip; }
    void run_head(size_t sequence, size_t head, float* spares) const;

    const Kernels& kernels_;
    const RecurrentLayer layer_;
    LayerState& state_;
    const std::span<const SequenceRows> entries_;
    const size_t workers_;
    std::vector<std::vector<size_t>> spare_of_;  // by sequence and drafted row: which spare strip takes its state
    size_t spare_count_ = 1;
    Stage stage_;
};

// Lays a sequence's last inputs and its new ones out as [sequence][row][channel], and keeps the state and the log.
class ConvolutionWindow final : public Job {
public:
    ConvolutionWindow(const Strided& inputs, size_t rows, LayerState& state, std::span<const SequenceRows> entries,
                      float* window);
    void run(Worker worker, uint8_t*) override;

private:
    const Strided inputs_;
    const size_t rows_;
    LayerState& state_;
    const std::span<const SequenceRows> entries_;
    float* const window_;
    Stage stage_;
};

constexpr size_t kMostTaps = 16;

class Convolution final : public Job {
public:
    struct Layer {
        const float *window, *weights;  // the weights are [channel][tap]
        size_t channels, taps, rows, sequences;
        float* output;                            // [sequence][row][channel]
        std::span<const SequenceRows> entries{};  // needed only for trees
    };

    explicit Convolution(const Layer& layer) : layer_(layer) {}
    void run(Worker worker, uint8_t*) override;

private:
    const Layer layer_;
    Stage stage_;
};

}  // namespace echodraft::kernels
