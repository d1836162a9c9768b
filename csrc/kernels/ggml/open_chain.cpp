#include "ggml/open_chain.h"

#include "ggml/tensors.h"
#include "ops/rows/copying.h"

namespace echodraft::kernels {

using ggml::api;
using ggml::Tensor;

bool is_reshaping(const Tensor& view, const Tensor& base) {
    return api.kind(view) == ggml::Op::kView && view.view_src == &base && view.data == base.data &&
           view.count() == base.count() && api.is_contiguous(&view) && !(view.flags & ggml::kOutputFlag);
}

// A node that works in place on a view leaves its result for those who read the whole tensor.
bool is_intermediate(const Tensor& tensor) { return !tensor.view_src && !(tensor.flags & ggml::kOutputFlag); }

// A matrix that the graph has computed is still being read while the first results are stored.
OpenChain::OpenChain(const Tensor& product) : tail_(&product) {
    if (!is_weight(*product.src[0])) reads_.push_back({product.src[0], false});
}

OpenChain::OpenChain(const Tensor& node, Link first) : tail_(&node) {
    if (const Tensor* input = first.input) {
        const bool copies = !first.op;  // then it may change the shape too
        Rows rows = rows_of(*input);
        rows.data += first.input_column * sizeof(float);
        chain_.add(std::make_unique<Load>(copies ? input->size(0) : node.size(0), rows));
        reads_.push_back({input, input->count() == node.count()});
    }
    add(node, std::move(first));
}

std::vector<const Tensor*> OpenChain::reads() const {
    std::vector<const Tensor*> tensors;
    for (const Read& read : reads_) tensors.push_back(read.tensor);
    return tensors;
}

bool OpenChain::flows_only_into(const GraphView& graph, const Tensor* input) const {
    if (!input || input->root() != tail_ || stores_) return false;
    for (; input != tail_; input = input->src[0]) {
        if (!is_reshaping(*input, *tail_) || graph.uses(*input) != 1) return false;
    }
    return is_intermediate(*tail_) && graph.uses(*tail_) == 1;
}

bool OpenChain::may_store(const Tensor& node, std::span<const OpenChain> job) const {
    for (const OpenChain& chain : job) {
        for (const auto& [tensor, in_step] : chain.reads_) {
            if (!overlap(*tensor, node)) continue;
            const bool replaces_itself = &chain == this && in_step && tensor->data == node.data &&
                                         api.is_contiguous(tensor) && api.is_contiguous(&node);
            if (!replaces_itself) return false;
        }
    }
    return true;
}

std::optional<Link> OpenChain::continuation(Planner& planner, std::span<const OpenChain> job) const {
    if (planner.rest().empty()) return {};
    const Tensor& node = planner.next();
    if (!flows_only_into(planner.graph, node.src[0]) && !flows_only_into(planner.graph, node.src[1])) return {};
    std::optional<Link> link = next_link(planner, tail_);
    if (!link || !flows_only_into(planner.graph, link->input) || !may_store(node, job)) return {};
    if (!link->stores && node.count() != tail_->count()) return {};
    const size_t next_granule = link->op ? link->op->granule : 1;
    if (next_granule % granule() != 0 && granule() % next_granule != 0) return {};
    for (const Tensor* operand : link->operands) {
        const auto is_stored_by = [&](const OpenChain& chain) { return overlap(*operand, *chain.tail_); };
        if (operand && std::ranges::any_of(job, is_stored_by)) return {};
    }
    return link;
}

void OpenChain::add(const Tensor& node, Link link) {
    if (link.op) chain_.add(std::move(link.op));
    for (const Tensor* operand : link.operands) {
        if (operand) reads_.push_back({operand, !link.gathers && operand->count() == node.count()});
    }
    tail_ = &node;
    stores_ = link.stores;
}

void OpenChain::join(const Tensor& node, const OpenChain& other) {
    reads_.insert(reads_.end(), other.reads_.begin(), other.reads_.end());
    tail_ = &node;
}

Chain OpenChain::release_with_store() {
    if (!stores_) chain_.add(std::make_unique<Store>(tail_->size(0), rows_of(*tail_)));
    return release();
}

}  // namespace echodraft::kernels
