// Rewriting ggml's graphs so that their matrix products, attention and recurrent layers run as our jobs.
#pragma once

#include <deque>
#include <mutex>
#include <set>

#include "ops/attention.h"
#include "ggml/api.h"
#include "ggml/recurrent_graph.h"
#include "short_list.h"

namespace echodraft::kernels {

using WriteOrders = std::unordered_map<const ggml::Tensor*, WriteOrder>;  // by cache

// What a context remembers beside llama.cpp's own memory.
struct ContextMemory {
    WriteOrders write_order;
    RecurrentGraph recurrent;
};

// What a caller asks of the contexts that it makes, and what they report back.
struct Request {
    const Kernels& kernels;
    const bool packs;  // whether it keeps packed copies of the weights; if not, it packs each panel as it reads it
    std::shared_ptr<PackedWeights> weights{};  // shared by the contexts of one model; if null, each packs its own

    // These are for a request that has one context, and are used between its passes.
    Pass pass{};
    std::vector<ShortList> short_lists{};  // the common one, and then each slot's
    bool used_short_lists = false;         // in the last pass

    std::mutex mutex{};
    std::set<std::string> fallback_ops{};     // ops left to ggml that may round differently in another batch
    std::shared_ptr<ContextMemory> memory{};  // of the last context made
};

// Moves products of the same input next to each other, before memory is laid out, so that they can be one job.
void gather_matmuls(std::span<ggml::Tensor*> nodes);

// The state of one llama.cpp context.
class Rewriter {
public:
    explicit Rewriter(std::shared_ptr<Request> request);

    // The graph's inputs must be set. The results are valid until the next call. Returns false if the graph is not
    // the pass that the request describes.
    bool rewrite(std::span<ggml::Tensor* const> nodes, size_t workers);
    std::span<ggml::Tensor*> packing_nodes() { return packing_nodes_; }  // to be run first
    std::span<ggml::Tensor*> nodes() { return nodes_; }
    void forget_weights() { weights_->forget_unfinished(); }  // if packing was cut short
    void keep_weights() { weights_->finish(); }

private:
    struct Step {
        std::unique_ptr<Job> job;
        const Pages* scratch;
        ggml::Tensor node;
    };

    ggml::Tensor* add_step(std::unique_ptr<Job> job);
    bool take_matmul(const ggml::Tensor& node, size_t workers);
    bool take_short_list(const ggml::Tensor& node);
    void find_padding();
    bool take_attention(const ggml::Tensor& node, size_t workers);
    const Visibility* visibility(const ggml::Tensor& node, bool has_distances);
    void note_writes(const ggml::Tensor& node);
    void note_lookup(const ggml::Tensor& node);
    void note_fallback_ops(const std::string& what);

    const std::shared_ptr<Request> request_;
    const std::shared_ptr<PackedWeights> weights_;
    const std::shared_ptr<ContextMemory> memory_;
    Pages scratch_;
    std::unordered_set<const ggml::Tensor*> released_tables_;

    // Of the present graph.
    std::deque<Step> steps_;
    std::vector<ggml::Tensor*> packing_nodes_, nodes_;
    std::unordered_map<const ggml::Tensor*, std::optional<Visibility>> visibilities_;  // by mask
    std::vector<uint8_t> padding_;   // for each row, whether it is padding; empty if none is
    size_t tokens_ = 0;              // that the first table of embeddings was asked for
    bool has_all_rows_ = true;       // false once llama.cpp has picked out the rows that need logits
    Matmul* open_matmul_ = nullptr;  // the last step, if another matrix could join it
    const ggml::Tensor* open_node_ = nullptr;
};

}  // namespace echodraft::kernels
