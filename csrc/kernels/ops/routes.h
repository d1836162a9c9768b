// Sorting a product's rows into batches, each of which uses one expert, and so reads its weights once.
#pragma once

#include <span>

#include "ops/chain.h"
#include "tuning.h"

namespace echodraft::kernels {

// Which expert each row uses. A row that chooses none of them (ggml writes -1) gets zeros, and so does padding.
struct Routing {
    // An int32 for each row, with a token's along the first axis. If it has no data, nothing is chosen: the experts
    // share out the second axis evenly.
    Rows choices;
    size_t experts = 1;
};

class Routes final : public Job {
public:
    struct Batch {
        size_t expert, first, count;  // its rows are at the places from `first` on
    };
    struct Place {
        uint32_t batch, offset;
    };

    explicit Routes(const Routing& routing);
    // `padding` says for each token whether it is only padding, or is null. It must last until the routes are sorted.
    void bind(size_t batch_rows, const uint8_t* padding);
    // Chosen experts are known only within the pass, so this is a job.
    bool is_small() const override { return true; }
    void run(Worker worker, uint8_t*) override;
    void sort();

    bool are_chosen() const { return routing_.choices.data != nullptr; }
    size_t experts() const { return routing_.experts; }
    size_t rows() const { return rows_.size(); }
    size_t tokens() const { return are_chosen() ? rows() / routing_.choices.counts[0] : rows(); }
    std::span<const Batch> batches() const { return batches_; }
    bool is_unused(const Batch& batch) const { return batch.expert == routing_.experts; }
    size_t row(const Batch& batch, size_t offset) const { return rows_[batch.first + offset]; }
    Place place(size_t row) const { return places_[row]; }

private:
    size_t expert_of(size_t row) const;

    const Routing routing_;
    size_t batch_rows_ = kMostBatchRows;
    const uint8_t* padding_ = nullptr;
    std::vector<uint32_t> rows_, ends_;
    std::vector<Place> places_;
    std::vector<Batch> batches_;
};

}  // namespace echodraft::kernels
