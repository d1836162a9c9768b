// What the caller knows of a pass and ggml's graph does not say.
#pragma once

#include <vector>

#include "tree.h"

namespace echodraft::kernels {

// One sequence's rows. A recurrent model's sequences are padded to one length, and `rows` leaves the padding out.
struct SequenceRows {
    size_t slot, rows;
    size_t drafted;              // how many of the last rows are drafts, which may still be rejected
    size_t pending;              // accepted draft rows of earlier passes that are not yet in the recurrent state
    bool fresh;                  // whether the sequence starts here
    const Tree* tree = nullptr;  // null for a chain. It branches only into drafted rows

    // Returns the row before any but the first.
    size_t parent(size_t row) const { return tree && row < rows ? tree->parent(row) : row - 1; }
    // A row that is not a draft is final, and so are all the rows before it.
    bool commits() const { return drafted < rows; }
    // Where the first drafted row goes in the log of pending rows.
    size_t log_start() const { return commits() ? 0 : pending; }
};

struct Pass {
    std::vector<SequenceRows> entries;  // in the order of the batch; empty unless we hold the recurrent state
    std::vector<size_t> output_slots;   // of each row of logits; empty unless they come from a short list
    bool fills_cache_only = false;      // only the pass's keys and values are needed
    size_t unwanted_outputs = 0;        // how many leading rows of logits from a short list will not be read
    std::vector<Tree> trees{};          // of the sequences that are not chains
    size_t rows = 0;                    // with padding; known only if there are trees
};

}  // namespace echodraft::kernels
