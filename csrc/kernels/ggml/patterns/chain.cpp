// Small ops that no product has taken as its epilogue. They become the prologue of those that read them, or a job.
#include "ggml/open_chain.h"
#include "ggml/patterns/patterns.h"

namespace echodraft::kernels {
namespace {

using ggml::Tensor;

constexpr size_t kLookAhead = 48;  // nodes from a layer's norm to its last shared expert

// Whether only products read the chain's result, and what the chain reads is still there for the last of them.
bool can_be_prologue(const Planner& planner, const OpenChain& chain) {
    const Tensor& tail = chain.tail();
    if (chain.stores() || !is_intermediate(tail)) return false;
    const std::vector<const Tensor*> reads = chain.reads();
    std::vector<const Tensor*> views;
    size_t unseen_uses = planner.graph.uses(tail);
    for (const Tensor* node : planner.rest().first(std::min(kLookAhead, planner.rest().size()))) {
        if (std::ranges::any_of(reads, [&](const Tensor* read) { return overlap(*read, *node); })) return false;
        for (const Tensor* const& source : node->src) {
            if (!source || source->root() != &tail) continue;
            // The graph's last product may be given a short list, which takes no prologue.
            if (&source != &node->src[1] || node == planner.plan.nodes.back()) return false;
            if (!is_known_matmul(planner, *node) || source->size(0) % chain.granule() != 0) return false;
            for (const Tensor* view = source; view != &tail; view = view->src[0]) {
                if (!is_reshaping(*view, tail)) return false;
                if (std::ranges::count(views, view)) break;
                views.push_back(view);
                unseen_uses += planner.graph.uses(*view) - 1;
            }
            --unseen_uses;
            if (unseen_uses == 0) return true;
        }
    }
    return false;
}

}  // namespace

bool plan_chain(Planner& planner) {
    std::optional<Link> link = next_link(planner);
    if (!link) return false;
    const size_t count = link->stores ? link->input->count() : planner.next().count();
    OpenChain chain(planner.take(), std::move(*link));
    while (std::optional<Link> next = chain.continuation(planner, {&chain, 1})) {
        chain.add(planner.take(), std::move(*next));
    }

    if (can_be_prologue(planner, chain)) {
        planner.prologues[&chain.tail()] = {std::make_shared<Chain>(chain.release()), chain.reads(), planner.taken()};
        return true;
    }
    const RowMath& math = planner.context.control->kernels.rows;
    const auto job = std::make_shared<ChainJob>(math, chain.release_with_store(), count, planner.workers);
    planner.add_step([job](Binding& binding) {
        job->reset();
        binding.schedule.add(*job);
    });
    return true;
}

}  // namespace echodraft::kernels
