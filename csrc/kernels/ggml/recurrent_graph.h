// Taking over a recurrent model's state from llama.cpp.
//
// llama.cpp gathers each state out of its cache, runs the layer, and copies the result back, and it moves states
// between cells as sequences come and go. We drop those nodes and hold one state for each slot, which never moves.
// llama.cpp's cache still counts positions, and saving or restoring it is redirected to our states.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ggml/api.h"
#include "ops/recurrence.h"

namespace echodraft::kernels {

class RecurrentGraph {
public:
    // Finds a graph's recurrent layers. We hold all of a model's states or none, so any unknown use of one fails.
    bool match(std::span<ggml::Tensor* const> nodes, std::span<const SequenceRows> entries);
    bool holds_state() const { return !states_.empty(); }
    size_t rows() const { return rows_; }  // of each sequence in the matched pass, with padding

    // Whether the matched graph can be a pass of these sequences.
    bool fits(std::span<const SequenceRows> entries) const;

    bool drops(const ggml::Tensor& node) const { return dropped_.contains(&node); }
    bool runs(const ggml::Tensor& node) const { return layers_.contains(layer_node(node)); }
    // `entries` must outlive the job.
    std::unique_ptr<Job> job_for(const ggml::Tensor& node, const Kernels& kernels,
                                 std::span<const SequenceRows> entries, size_t workers);

    void commit(const Kernels& kernels, size_t slot, size_t pending);
    void move_logged(const SequenceRows& entry, size_t from, size_t to);
    // Returns a slot's state in place of one of llama.cpp's caches, or null if we do not hold it.
    uint8_t* state_in(const ggml::Tensor& cache, size_t slot) const;

private:
    static const ggml::Tensor* layer_node(const ggml::Tensor& node);
    const ggml::Tensor* cache_behind(const ggml::Tensor* tensor) const;
    bool take(const ggml::Tensor& node);
    bool take_layer(const ggml::Tensor& node, const ggml::Tensor* cache, LayerState::Shape shape, size_t rows,
                    size_t sequences);

    std::unordered_map<const ggml::Tensor*, LayerState> states_;  // by cache

    // Of the present graph.
    struct Layer {
        const ggml::Tensor* cache;
        LayerState::Shape shape;
    };
    size_t rows_ = 0, sequences_ = 0, slots_ = 0;
    std::unordered_set<const ggml::Tensor*> dropped_, used_caches_;
    std::unordered_map<const ggml::Tensor*, Layer> layers_;  // by node
};

}  // namespace echodraft::kernels
