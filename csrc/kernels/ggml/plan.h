// How a graph of ggml's is run. A plan is built once for a graph, and bound for each pass through it.
#pragma once

#include <functional>
#include <map>
#include <random>
#include <string_view>

#include "ggml/schedule.h"
#include "ops/rows/rope.h"

namespace echodraft::kernels {

// The part of a graph that the CPU is to compute.
struct GraphView {
    std::span<ggml::Tensor*> nodes;
    uint64_t id;  // the same while llama.cpp reuses the graph; 0 if it has none
    // Counts the nodes that read a tensor, views included, in the whole graph.
    std::function<size_t(const ggml::Tensor&)> uses;
    // Returns a tensor of the whole graph that has this name and flag, or null.
    std::function<const ggml::Tensor*(std::string_view name, int32_t flag)> find;
};

// What lasts as long as a llama.cpp context.
struct ContextState {
    explicit ContextState(std::shared_ptr<KernelControl> kernel_control);
    void note_fallback(const ggml::Tensor& node);

    const std::shared_ptr<KernelControl> control;
    const std::shared_ptr<PackedWeights> weights;
    const std::shared_ptr<ContextMemory> memory;
    std::unordered_set<const ggml::Tensor*> released_tables;
    std::minstd_rand trial_order;
};

// What is known only once the graph's inputs are set.
struct Binding {
    ContextState& context;
    Schedule& schedule;
    std::vector<uint8_t> padding{};  // for each row, whether it is padding; empty if none is
    std::unordered_map<const ggml::Tensor*, std::optional<Visibility>> visibilities{};  // by mask

    // Returns null unless the pass has exactly `rows` rows, and some are padding.
    const uint8_t* padding_of(size_t rows) const { return rows && rows == padding.size() ? padding.data() : nullptr; }
};

struct Plan {
    struct Step {
        Covered covered;
        std::function<void(Binding&)> bind;  // adds to the schedule
    };

    void bind(Binding& binding);

    std::vector<ggml::Tensor*> nodes;  // those that need computing
    std::vector<Step> steps;
    std::deque<RopeTable> rope_tables;
    std::vector<const ggml::Tensor*> cache_writes;
    std::vector<const ggml::Tensor*> position_inputs;  // those that llama.cpp works out from each row's position
    // An encoder's keys (0) or values (1) in 16 bits, by how many numbers they are. Its layers use them in turn.
    std::map<std::pair<size_t, size_t>, std::vector<uint16_t>> encoder_rows;
    const ggml::Tensor* output_states = nullptr;
    size_t tokens = 0;  // rows read from the first embedding table
    Packing packing;    // to be run once, before the first pass
};

// Goes through a graph's nodes, of which each pattern takes as many as it can.
class Planner {
public:
    // A chain that is left to the products that read it.
    struct Prologue {
        std::shared_ptr<const Chain> chain;
        std::vector<const ggml::Tensor*> reads;
        std::span<ggml::Tensor* const> nodes;
    };

    Planner(ContextState& context_state, const GraphView& graph_view, size_t threads, Plan& result);
    void run();

    // The nodes that have not been taken.
    std::span<ggml::Tensor* const> rest() const { return std::span(plan.nodes).subspan(next_); }
    ggml::Tensor& next() const { return *plan.nodes[next_]; }
    ggml::Tensor& take();
    // Returns those that have been taken since the last call.
    std::span<ggml::Tensor* const> taken();
    // Adds a step for them.
    void add_step(std::function<void(Binding&)> bind) { plan.steps.push_back({{{}, taken()}, std::move(bind)}); }

    ContextState& context;
    const GraphView& graph;
    const size_t workers;
    Plan& plan;

    std::unordered_map<const ggml::Tensor*, Prologue> prologues;              // by the tensor that they stand for
    std::unordered_map<const ggml::Tensor*, std::shared_ptr<Routes>> routes;  // by the chosen experts
    bool has_all_rows = true;  // false once llama.cpp has picked out the rows that need logits

private:
    size_t next_ = 0, covered_ = 0;
};

}  // namespace echodraft::kernels
