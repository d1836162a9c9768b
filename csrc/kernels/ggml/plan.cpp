#include "ggml/plan.h"

#include <ranges>

#include "ggml/patterns/patterns.h"

namespace echodraft::kernels {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;

bool leave_to_ggml(Planner& planner) {
    Tensor& node = planner.take();
    if (api.kind(node) < Op::kRowWise && !is_rotation(node)) planner.context.note_fallback(node);
    planner.add_step([&node](Binding& binding) { binding.schedule.leave_to_ggml(&node); });
    return true;
}

constexpr bool (*kPatterns[])(Planner&) = {
    plan_recurrent_layer, plan_short_list, plan_matmul,   plan_encoder_attention,
    plan_attention,       plan_chain,      leave_to_ggml,
};

// Returns the nodes that the writes to a cache depend on.
std::vector<Tensor*> cache_writers(std::span<Tensor* const> nodes) {
    std::unordered_set<const Tensor*> needed;
    std::vector<Tensor*> kept;
    for (Tensor* node : nodes | std::views::reverse) {
        const bool writes = api.computes(*node) && is_cache(*node);
        if (!writes && !needed.contains(node)) continue;
        needed.insert(std::begin(node->src), std::end(node->src));
        kept.push_back(node);
    }
    std::ranges::reverse(kept);
    return kept;
}

std::string describe_fallback(const Tensor& node) {
    if (is_matmul(node)) return is_weight(*node.src[0]) ? type_name(*node.src[0]) + " weights" : "other matmuls";
    if (api.kind(node) != Op::kAttention) return api.op_desc(&node);
    return "attention with heads of " + std::to_string(node.src[1]->ne[0]) + " over " + type_name(*node.src[1]) +
           " and " + type_name(*node.src[2]);
}

// llama.cpp maps every page of the file at first, though a pass reads only a few rows of a table of embeddings.
void release_table(ContextState& context, const Tensor& table) {
    if (!context.control->keeps_packed || !is_mapped(table)) return;
    const bool first_use = context.released_tables.insert(&table).second;
    if (first_use) release_pages(table.data, table.size(1) * table.nb[1]);
}

}  // namespace

ContextState::ContextState(std::shared_ptr<KernelControl> kernel_control)
    : control(std::move(kernel_control)),
      weights(control->weights ? control->weights : std::make_shared<PackedWeights>()),
      memory(std::make_shared<ContextMemory>()) {
    control->memory = memory;
}

void ContextState::note_fallback(const Tensor& node) {
    const std::lock_guard lock(control->mutex);
    control->fallback_ops.insert(describe_fallback(node));
}

void Plan::bind(Binding& binding) {
    for (RopeTable& table : rope_tables) table.fill();
    for (const Tensor* write : cache_writes) {
        const Tensor& cells = *write->src[1];
        WriteOrder& order = binding.context.memory->write_order[write->root()];
        order.write({reinterpret_cast<const int64_t*>(cells.data), cells.size(0)});
    }
    for (const Step& step : steps) {
        binding.schedule.cover(step.covered);
        step.bind(binding);
    }
}

Planner::Planner(ContextState& context_state, const GraphView& graph_view, size_t threads, Plan& result)
    : context(context_state), graph(graph_view), workers(threads), plan(result) {
    plan.nodes.assign(graph.nodes.begin(), graph.nodes.end());
    if (context.control->pass.fills_cache_only) plan.nodes = cache_writers(graph.nodes);
    const RecurrentGraph& recurrent = context.memory->recurrent;
    std::erase_if(plan.nodes, [&](const Tensor* node) { return !api.computes(*node) || recurrent.drops(*node); });
    for (const char* name : {"inp_pos", "inp_attn_scale"}) {
        const Tensor* input = graph.find(name, ggml::kInputFlag);
        if (input && input->data) plan.position_inputs.push_back(input);
    }
    plan.output_states = graph.find("result_norm", ggml::kOutputFlag);
}

void Planner::run() {
    while (!rest().empty()) {
        for (const auto pattern : kPatterns) {
            if (pattern(*this)) break;
        }
    }
}

// Also records what the node reveals about the pass, whichever pattern takes it.
Tensor& Planner::take() {
    Tensor& node = *plan.nodes[next_++];
    // Without flash attention, values are written a number at a time, and nothing of ours reads them.
    if (api.kind(node) == Op::kSetRows && is_input(node.src[1], ggml::kI64) && node.ne[0] > 1) {
        plan.cache_writes.push_back(&node);
    }
    if (api.kind(node) != Op::kGetRows) return node;
    if (is_weight(*node.src[0])) {
        if (!plan.tokens) plan.tokens = node.size(1);
        release_table(context, *node.src[0]);
    }
    if (is_input(node.src[1], ggml::kI32) && !is_weight(*node.src[0]->root())) has_all_rows = false;
    return node;
}

std::span<Tensor* const> Planner::taken() {
    const std::span<Tensor* const> nodes = std::span(plan.nodes).subspan(covered_, next_ - covered_);
    covered_ = next_;
    return nodes;
}

}  // namespace echodraft::kernels
