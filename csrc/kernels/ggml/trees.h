// What a tree needs beside attention and the recurrent layers: its positions, and keeping one of its paths.
#pragma once

#include "ggml/plan.h"

namespace echodraft::kernels {

// Gives each row the inputs that go with its position, and notes where its keys and values will be.
// Returns false if llama.cpp has split the pass, so that the graph has only some of its rows.
bool bind_trees(const Plan& plan, const Pass& pass, ContextMemory& memory);

// Moves what a path of the slot's last tree has left into the places of the tree's first rows.
// The sequence is then as if a chain had begun with that path.
void move_path_to_front(ContextMemory& memory, size_t slot, std::span<const size_t> path);

}  // namespace echodraft::kernels
