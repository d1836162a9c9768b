// What the caller knows of a pass and ggml's graph does not say.
#pragma once

#include <vector>

#include "formats.h"

namespace echodraft::kernels {

// One sequence's rows. A recurrent model's sequences are padded to one length, and `rows` leaves the padding out.
struct BatchEntry {
    size_t slot, rows;
    size_t drafted;  // the last so many rows may still be taken back
    size_t pending;  // drafted rows of earlier passes that have not been taken back, and are not yet in the state
    bool fresh;      // whether the sequence starts here

    // A certain row makes all before it certain too.
    bool commits() const { return drafted < rows; }
    // Where the first drafted row goes in the log of pending rows.
    size_t log_start() const { return commits() ? 0 : pending; }
};

struct Pass {
    std::vector<BatchEntry> entries;   // in the order of the batch; empty unless we hold the recurrent state
    std::vector<size_t> output_slots;  // of each row of logits; empty unless they come from a short list
    bool fills_cache_only = false;     // nothing is wanted of the pass but its keys and values
    size_t unwanted_outputs = 0;       // the first so many rows of logits from a short list will not be read
};

}  // namespace echodraft::kernels
