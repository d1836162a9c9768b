// What a caller asks of the contexts that it makes, and what they report back.
#pragma once

#include <mutex>
#include <set>

#include "ggml/recurrent_graph.h"
#include "ops/visibility.h"
#include "short_list.h"

namespace echodraft::kernels {

// What a context remembers beside llama.cpp's own memory.
struct ContextMemory {
    std::unordered_map<const ggml::Tensor*, WriteOrder> write_order;  // by cache
    RecurrentGraph recurrent;
};

struct StepTime {
    std::string ops;
    size_t barriers;
    std::optional<size_t> trial;  // of a product: which of the trials it ran with
    double seconds;
};

struct Request {
    const Kernels& kernels;
    const bool packs;  // whether it keeps packed copies of the weights; if not, it packs each panel as it reads it
    std::shared_ptr<PackedWeights> weights{};  // shared by the contexts of one model; if null, each packs its own

    // These are for a request that has one context, and are used between its passes.
    Pass pass{};
    std::vector<ShortList> short_lists{};  // the common one, and then each slot's
    bool used_short_lists = false;         // in the last pass
    Tuning tuning{};
    std::vector<Tuning> trials{};  // if there are any, each product takes one of them at random in its place
    bool times_steps = false;
    std::vector<StepTime> step_times{};

    std::mutex mutex{};
    std::set<std::string> fallback_ops{};     // ops left to ggml that are not batch-invariant
    std::shared_ptr<ContextMemory> memory{};  // of the last context made
};

}  // namespace echodraft::kernels
