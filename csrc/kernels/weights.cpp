#include "weights.h"

namespace echodraft::kernels {
namespace {

constexpr size_t kArenaBytes = 256 << 20;
constexpr size_t kSliceBytes = 4 << 20;  // packed between releases, and so the most that a worker ever holds twice

}  // namespace

// Much of the time goes on the system clearing new pages. Workers that wrote near each other would each have the same
// huge page cleared, so they take long runs of whole slices.
void Packing::run(Worker worker, uint8_t*) {
    stage_.share(worker, slices_.size(), [&](size_t task) {
        const auto& [source, panels] = slices_[task];
        const size_t row_bytes = format(source.type).row_bytes(source.columns);
        for (size_t first = 0; first < source.outputs; first += kPanel) {
            pack_panel(source.type, source.data + first * row_bytes, std::min(kPanel, source.outputs - first),
                       source.columns, panels + first * row_bytes);
        }
        if (source.mapped) release_pages(source.data, source.outputs * row_bytes);
    });
}

Matrix PackedWeights::find(const WeightSource& source, Packing& packing) {
    const size_t row_bytes = format(source.type).row_bytes(source.columns), panel_bytes = row_bytes * kPanel;
    const size_t expert_bytes = ceil_div(source.outputs, kPanel) * panel_bytes;
    const uint8_t*& packed = packed_[source.data];
    if (!packed) {
        unfinished_.push_back(source.data);
        uint8_t* panels = allocate(source.experts * expert_bytes);
        const size_t step = ceil_div(kSliceBytes, panel_bytes) * kPanel;
        for (size_t expert = 0; expert < source.experts; ++expert) {
            for (size_t first = 0; first < source.outputs; first += step) {
                WeightSource slice = source;
                slice.data += (expert * source.outputs + first) * row_bytes;
                slice.outputs = std::min(step, source.outputs - first);
                packing.add(slice, panels + expert * expert_bytes + first * row_bytes);
            }
        }
        packed = panels;
    }
    return {packed, true, source.type, source.outputs, panel_bytes, expert_bytes};
}

void PackedWeights::forget_unfinished() {
    for (const uint8_t* source : unfinished_) packed_.erase(source);
    finish();
}

// Matrices lie in the order of their first use, so prefetching runs on from one into the next.
uint8_t* PackedWeights::allocate(size_t bytes) {
    bytes = whole_lines(bytes);
    if (arenas_.empty() || used_ + bytes > arenas_.back().size()) {
        arenas_.emplace_back(std::max(bytes, kArenaBytes));
        used_ = 0;
    }
    used_ += bytes;
    return arenas_.back().data() + used_ - bytes;
}

}  // namespace echodraft::kernels
