// A draft head's logits, for the tokens of its short lists alone.
#include "ggml/patterns/patterns.h"

namespace echodraft::kernels {
namespace {

using ggml::Tensor;

// Scores a list's tokens for the rows from `first` to `end`, and stores them from `column` on.
void score(Binding& binding, const Tensor& node, size_t workers, ShortList& list, size_t first, size_t end,
           size_t column) {
    if (!list.size()) return;
    const KernelControl& control = *binding.context.control;
    const Tensor& input = *node.src[1];
    const Rows inputs = Rows::matrix(rows_of(input).at(first), end - first, input.nb[1]);
    const Rows logits = Rows::matrix(rows_of(node).at(first) + column, end - first, node.nb[1]);
    const Matrix matrix = list.matrix(source_of(*node.src[0]));
    std::unique_ptr<Matmul> job = plain_matmul(control.kernels, matrix, input.size(0), inputs, logits, workers);
    job->bind(control.tuning);
    binding.schedule.add(std::move(job));
}

void bind(Binding& binding, const Tensor& node, size_t workers) {
    KernelControl& control = *binding.context.control;
    const std::vector<size_t>& slots = control.pass.output_slots;
    std::vector<ShortList>& lists = control.short_lists;
    const size_t skipped = std::min(control.pass.unwanted_outputs, slots.size() - 1);
    score(binding, node, workers, lists[0], skipped, slots.size(), 0);
    for (size_t first = skipped, end = skipped; first < slots.size(); first = end) {
        while (end < slots.size() && slots[end] == slots[first]) ++end;
        score(binding, node, workers, lists[slots[first] + 1], first, end, lists[0].size());
    }
    control.used_short_lists = true;
}

}  // namespace

// Takes a graph's last matmul, if its results are the logits, one row for each token.
bool plan_short_list(Planner& planner) {
    const Tensor& node = planner.next();
    const KernelControl& control = *planner.context.control;
    if (&node != planner.graph.nodes.back() || std::string_view(node.name) != "result_output") return false;
    if (ggml::api.kind(node) != ggml::Op::kMulMat || !is_known_matmul(planner, node)) return false;
    if (!can_pack(*node.src[0]) || !control.kernels.multiply || node.ne[2] * node.ne[3] != 1) return false;
    const std::vector<size_t>& slots = control.pass.output_slots;
    const std::vector<ShortList>& lists = control.short_lists;
    const auto fits = [&](size_t slot) {
        return slot + 1 < lists.size() && lists[0].size() + lists[slot + 1].size() <= node.size(0);
    };
    if (slots.size() != node.size(1) || !std::ranges::all_of(slots, fits)) return false;
    planner.take();
    planner.add_step([&node, workers = planner.workers](Binding& binding) { bind(binding, node, workers); });
    return true;
}

}  // namespace echodraft::kernels
