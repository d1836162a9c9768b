#include "ggml/trees.h"

#include <cstring>

namespace echodraft::kernels {
namespace {

using ggml::Tensor;

// The input has a number for each row, or one such run for each axis of position.
void take_by_depth(const Tensor& input, const Tree& tree, size_t rows) {
    const size_t bytes = input.nb[0];
    for (size_t axis = 0; axis < input.count() / rows; ++axis) {
        uint8_t* numbers = input.data + (axis * rows + tree.first_row) * bytes;
        // From the last, since no row is deeper than its index.
        for (size_t row = tree.rows(); row-- > 0;) {
            std::memmove(numbers + row * bytes, numbers + tree.depth(row) * bytes, bytes);
        }
    }
}

TreeWrites::Cache written_rows(const Tensor& write, const Tree& tree) {
    const auto* cells = reinterpret_cast<const int64_t*>(write.src[1]->data) + tree.first_row;
    TreeWrites::Cache cache{ggml::api.row_size(write.type, write.ne[0]), {}};
    for (size_t row = 0; row < tree.rows(); ++row) {
        cache.rows.push_back(write.data + static_cast<size_t>(cells[row]) * write.nb[1]);
    }
    return cache;
}

}  // namespace

bool bind_trees(const Plan& plan, const Pass& pass, ContextMemory& memory) {
    if (pass.trees.empty()) return true;
    const auto has_all_rows = [&](const Tensor* write) { return write->src[1]->count() == pass.rows; };
    if (plan.tokens != pass.rows || !std::ranges::all_of(plan.cache_writes, has_all_rows)) return false;
    for (const Tree& tree : pass.trees) {
        for (const Tensor* input : plan.position_inputs) take_by_depth(*input, tree, pass.rows);
        TreeWrites& writes = memory.tree_writes[tree.slot] = {tree.rows(), {}, {}};
        for (const Tensor* write : plan.cache_writes) writes.caches.push_back(written_rows(*write, tree));
        for (const SequenceRows& entry : pass.entries) {
            if (entry.slot == tree.slot) writes.recurrent = entry;
        }
    }
    return true;
}

void move_path_to_front(ContextMemory& memory, size_t slot, std::span<const size_t> path) {
    const auto found = memory.tree_writes.extract(slot);
    if (found.empty()) throw std::invalid_argument("The slot has run no tree.");
    const TreeWrites& writes = found.mapped();
    for (size_t place = 0; place < path.size(); ++place) {
        const size_t row = path[place];
        if (row < place || row >= writes.rows) throw std::invalid_argument("That is no path of the tree.");
        if (row == place) continue;
        for (const TreeWrites::Cache& cache : writes.caches)
            std::memcpy(cache.rows[place], cache.rows[row], cache.bytes);
        if (writes.recurrent) memory.recurrent.move_logged(*writes.recurrent, row, place);
    }
}

}  // namespace echodraft::kernels
