// How a caller controls the kernels in the contexts that it makes, and what they report back.
#pragma once

#include <mutex>
#include <set>

#include "ggml/recurrent_graph.h"
#include "ops/visibility.h"
#include "short_list.h"

namespace echodraft::kernels {

// Where a tree's pass has left each row.
struct TreeWrites {
    struct Cache {
        size_t bytes;  // of a row
        std::vector<uint8_t*> rows;
    };

    size_t rows;
    std::vector<Cache> caches;
    std::optional<SequenceRows> recurrent;  // its `tree` is gone by now
};

// What a context remembers beside llama.cpp's own memory.
struct ContextMemory {
    std::unordered_map<const ggml::Tensor*, WriteOrder> write_order;  // by cache
    RecurrentGraph recurrent;
    std::unordered_map<size_t, TreeWrites> tree_writes;  // by slot
};

struct StepTime {
    std::string ops;
    size_t barriers;
    std::optional<size_t> trial;  // of a product: which of the trials it ran with
    double seconds;
};

struct KernelControl {
    const Kernels& kernels;
    const bool keeps_packed;  // whether packed weights are kept; if not, each panel is packed as it is read
    std::shared_ptr<PackedWeights> weights{};  // shared by the contexts of one model; if null, each packs its own

    // These need the control to have only one context, and are used between its passes.
    Pass pass{};
    std::vector<ShortList> short_lists{};  // the common one, and then each slot's
    bool used_short_lists = false;         // in the last pass
    bool split_trees = false;              // whether it failed because llama.cpp split a pass that had some
    // The last graph's input to the output matrix, on whichever device. Null if the model does not name it.
    const ggml::Tensor* output_states = nullptr;
    Tuning tuning{};
    std::vector<Tuning> trials{};  // if there are any, each product uses a random one in place of `tuning`
    bool profiling = false;
    std::vector<StepTime> step_times{};

    std::mutex mutex{};
    std::set<std::string> fallback_ops{};     // ops left to ggml that are not batch-invariant
    std::shared_ptr<ContextMemory> memory{};  // of the last context made
};

}  // namespace echodraft::kernels
