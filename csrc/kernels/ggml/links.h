// The nodes that can be part of a chain, and the op that each becomes.
#pragma once

#include "ggml/plan.h"

namespace echodraft::kernels {

struct Link {
    const ggml::Tensor* input;  // whose numbers flow through it; null if the op fills the pieces itself
    std::unique_ptr<RowOp> op;  // null if they pass unchanged
    // What else it reads. Unless it `gathers`, a number needs no number of theirs but the one at its own place.
    std::array<const ggml::Tensor*, 2> operands{};
    bool gathers = false;
    bool stores = false;      // whether the op does so itself
    size_t input_column = 0;  // where its part of each row of the input starts
};

// Returns the link for the planner's next node. Of two sources that it treats alike, any view of `tail` is the input.
std::optional<Link> next_link(Planner& planner, const ggml::Tensor* tail = nullptr);

std::optional<Glu> glu_of(const ggml::Tensor& node);

}  // namespace echodraft::kernels
