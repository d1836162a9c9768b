// Rewriting ggml's graphs so that their matrix products and attention run as our jobs.
#pragma once

#include <deque>
#include <mutex>
#include <set>

#include "attention.h"
#include "ggml.h"
#include "weights.h"

namespace echodraft::kernels {

using CacheAges = std::unordered_map<const ggml::Tensor*, CellAges>;  // by cache

// What a caller asks of the contexts that it makes, and what they report back.
struct Request {
    const Kernels& kernels;
    const bool packs;
    const bool insists;  // on results that do not depend on the batch, even where ggml's own way is much faster

    std::mutex mutex{};
    std::set<std::string> uncovered{};  // ops left to ggml that may round differently in another batch
    std::shared_ptr<CacheAges> ages{};  // of the last context made
};

// Moves products of the same input next to each other, before memory is laid out, so that they can be one job.
void gather_products(std::span<ggml::Tensor*> nodes);

// The state of one llama.cpp context.
class Rewriter {
public:
    explicit Rewriter(std::shared_ptr<Request> request) : request_(std::move(request)), ages_(new CacheAges) {
        request_->ages = ages_;
    }

    // The graph's inputs must be set. The results are valid until the next call.
    void rewrite(std::span<ggml::Tensor* const> nodes, size_t workers);
    std::span<ggml::Tensor*> packing_nodes() { return packing_nodes_; }  // to be run first
    std::span<ggml::Tensor*> nodes() { return nodes_; }
    void forget_weights() { weights_ = {}; }  // if packing was cut short

private:
    struct Step {
        std::unique_ptr<Job> job;
        const Pages* scratch;
        ggml::Tensor node;
    };

    ggml::Tensor* add_step(std::unique_ptr<Job> job);
    bool take_product(const ggml::Tensor& node);
    bool take_attention(const ggml::Tensor& node, size_t workers);
    const Visibility* visibility(const ggml::Tensor& node);
    void note_writes(const ggml::Tensor& node);
    void note_uncovered(const std::string& what);

    const std::shared_ptr<Request> request_;
    PackedWeights weights_;
    const std::shared_ptr<CacheAges> ages_;
    Pages scratch_;

    // Of the present graph.
    std::deque<Step> steps_;
    std::vector<ggml::Tensor*> packing_nodes_, nodes_;
    std::unordered_map<const ggml::Tensor*, std::optional<Visibility>> visibilities_;  // by mask
    Product* open_product_ = nullptr;  // the last step, if another matrix could join it
    const ggml::Tensor* open_node_ = nullptr;
};

}  // namespace echodraft::kernels
