// Rewriting the graphs of one llama.cpp context, so that its layers run as our jobs.
#pragma once

#include "ggml/plan.h"

namespace echodraft::kernels {

class Rewriter {
public:
    // Has ggml compute some nodes, and returns its status.
    using Compute = std::function<int(std::span<ggml::Tensor*>)>;

    explicit Rewriter(std::shared_ptr<KernelControl> control) : context_(std::move(control)) {}

    // The graph's inputs must be set. It fails if the graph is not the pass that the control describes.
    int run(const GraphView& graph, size_t workers, const Compute& compute);

private:
    // All that a plan depends on.
    struct Key {
        uint64_t graph;
        size_t workers, sequences;
        bool fills_cache_only;
        std::vector<size_t> output_slots, short_list_sizes;
        bool operator==(const Key&) const = default;
    };

    Key key_of(const GraphView& graph, size_t workers) const;
    int make_plan(const GraphView& graph, size_t workers, const Compute& compute);
    int run_plan(const Compute& compute);
    std::vector<uint8_t> find_padding() const;

    ContextState context_;
    std::optional<Key> key_;
    std::optional<Plan> plan_;
    Schedule schedule_;
};

}  // namespace echodraft::kernels
