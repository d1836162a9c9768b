#include "weights.h"

namespace echodraft::kernels {
namespace {

constexpr size_t kArenaBytes = 256 << 20;
constexpr size_t kSliceBytes = 8 << 20;  // packed between releases, and so the most that is ever held twice

class Packing final : public Job {
public:
    Packing(const Source& slice, uint8_t* panels) : slice_(slice), panels_(panels) {}

    void run(Worker worker, uint8_t*) override {
        const size_t row_bytes = format(slice_.type).row_bytes(slice_.columns);
        stage_.share(worker, ceil_div(slice_.outputs, kPanel), [&](size_t panel) {
            const size_t first = panel * kPanel, count = std::min(kPanel, slice_.outputs - first);
            pack_panel(slice_.type, slice_.data + first * row_bytes, count, slice_.columns,
                       panels_ + first * row_bytes);
        });
        packed_.wait(worker);
        if (slice_.mapped && worker.index == 0) release_pages(slice_.data, slice_.outputs * row_bytes);
    }

private:
    const Source slice_;
    uint8_t* const panels_;
    Stage stage_;
    Barrier packed_;
};

}  // namespace

Matrix PackedWeights::find(const Source& source, std::vector<std::unique_ptr<Job>>& jobs) {
    const size_t row_bytes = format(source.type).row_bytes(source.columns), panel_bytes = row_bytes * kPanel;
    const size_t expert_bytes = ceil_div(source.outputs, kPanel) * panel_bytes;
    const uint8_t*& packed = packed_[source.data];
    if (!packed) {
        unfinished_.push_back(source.data);
        uint8_t* panels = allocate(source.experts * expert_bytes);
        const size_t step = ceil_div(kSliceBytes, panel_bytes) * kPanel;
        for (size_t expert = 0; expert < source.experts; ++expert) {
            for (size_t first = 0; first < source.outputs; first += step) {
                Source slice = source;
                slice.data += (expert * source.outputs + first) * row_bytes;
                slice.outputs = std::min(step, source.outputs - first);
                jobs.push_back(std::make_unique<Packing>(slice, panels + expert * expert_bytes + first * row_bytes));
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
