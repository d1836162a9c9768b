#include "ggml/rewriter.h"

#include "ggml/trees.h"

namespace echodraft::kernels {

int Rewriter::run(const GraphView& graph, size_t workers, const Compute& compute) {
    try {
        Key key = key_of(graph, workers);
        if (!graph.id || key != key_) {
            key_.reset();
            const int status = make_plan(graph, workers, compute);
            if (status != ggml::kSuccess) return status;
            key_ = std::move(key);
        }
        return run_plan(compute);
    } catch (const std::bad_alloc&) {
        context_.weights->forget_unfinished();
        return ggml::kAllocationFailed;
    }
}

Rewriter::Key Rewriter::key_of(const GraphView& graph, size_t workers) const {
    const Pass& pass = context_.control->pass;
    Key key{graph.id, workers, pass.entries.size(), pass.fills_cache_only, pass.output_slots, {}};
    for (const ShortList& list : context_.control->short_lists) key.short_list_sizes.push_back(list.size());
    return key;
}

int Rewriter::make_plan(const GraphView& graph, size_t workers, const Compute& compute) {
    RecurrentGraph& recurrent = context_.memory->recurrent;
    const bool matched = recurrent.match(graph.nodes, context_.control->pass.entries);
    if (!matched && recurrent.holds_state()) return ggml::kFailed;
    schedule_.clear();
    Planner(context_, graph, workers, plan_.emplace()).run();
    if (!plan_->packing.empty()) schedule_.add(plan_->packing);
    const int status = compute(schedule_.finish(false));
    if (status == ggml::kSuccess) {
        context_.weights->finish();
    } else {
        context_.weights->forget_unfinished();
    }
    return status;
}

int Rewriter::run_plan(const Compute& compute) {
    KernelControl& control = *context_.control;
    const RecurrentGraph& recurrent = context_.memory->recurrent;
    if (recurrent.holds_state() && !recurrent.fits(control.pass.entries)) return ggml::kFailed;
    control.split_trees = !bind_trees(*plan_, control.pass, *context_.memory);
    if (control.split_trees) return ggml::kFailed;
    control.output_states = plan_->output_states;
    schedule_.clear();
    Binding binding{context_, schedule_, find_padding()};
    plan_->bind(binding);
    const int status = compute(schedule_.finish(control.profiling));
    if (control.profiling) schedule_.report(control.step_times);
    return status;
}

std::vector<uint8_t> Rewriter::find_padding() const {
    const RecurrentGraph& recurrent = context_.memory->recurrent;
    if (!recurrent.holds_state()) return {};
    std::vector<uint8_t> padding;
    for (const SequenceRows& entry : context_.control->pass.entries) {
        for (size_t row = 0; row < recurrent.rows(); ++row) padding.push_back(row >= entry.rows);
    }
    if (!std::ranges::count(padding, true)) padding.clear();
    return padding;
}

}  // namespace echodraft::kernels
