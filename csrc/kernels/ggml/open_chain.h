// Growing a chain, node by node, for as long as that is safe.
//
// ggml lays out its memory for nodes that run one after another: a result may lie where a tensor lay that is no longer
// needed. In a fused job, one worker may store a late node's result while another still reads for an early one. So
// nothing that a job stores may overlap anything that it reads, unless each number only replaces itself.
#pragma once

#include <utility>

#include "ggml/links.h"

namespace echodraft::kernels {

class OpenChain {
public:
    // It starts with the results of a product.
    explicit OpenChain(const ggml::Tensor& product);
    OpenChain(const ggml::Tensor& node, Link first);

    const ggml::Tensor& tail() const { return *tail_; }
    size_t granule() const { return chain_.granule(); }
    std::vector<const ggml::Tensor*> reads() const;

    // Whether `input` is the tail, reshaped or not, and nothing else needs the tail.
    bool flows_only_into(const GraphView& graph, const ggml::Tensor* input) const;
    // Whether a job's other chains allow this one to end at `node`. `job` has them all, this one included.
    bool may_store(const ggml::Tensor& node, std::span<const OpenChain> job) const;
    // Returns the planner's next node as a link, if it can be added.
    std::optional<Link> continuation(Planner& planner, std::span<const OpenChain> job) const;
    void add(const ggml::Tensor& node, Link link);
    // Goes on from a node that joins this chain and another.
    void join(const ggml::Tensor& node, const OpenChain& other);

    bool stores() const { return stores_; }
    // Both hand over the ops that have been added.
    Chain release() { return std::exchange(chain_, {}); }
    Chain release_with_store();

private:
    struct Read {
        const ggml::Tensor* tensor;
        bool in_step;  // each number is read for the one at the same place in the chain
    };

    Chain chain_;
    const ggml::Tensor* tail_;
    std::vector<Read> reads_;
    bool stores_ = false;
};

// Whether a view is a tensor's numbers, all of them and in their order, and is no output of the graph.
bool is_reshaping(const ggml::Tensor& view, const ggml::Tensor& base);
// Whether only the graph's own nodes will look for a tensor in its memory.
bool is_intermediate(const ggml::Tensor& tensor);

}  // namespace echodraft::kernels
