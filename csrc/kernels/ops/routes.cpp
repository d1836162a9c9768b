#include "ops/routes.h"

namespace echodraft::kernels {

Routes::Routes(const Routing& routing)
    : routing_(routing), rows_(routing.choices.count()), ends_(routing.experts + 2), places_(rows_.size()) {}

void Routes::bind(size_t batch_rows, const uint8_t* padding) {
    batch_rows_ = batch_rows;
    padding_ = padding;
    batches_.reserve(std::min(routing_.experts + 1, rows_.size()) + rows_.size() / batch_rows);
}

void Routes::run(Worker worker, uint8_t*) {
    if (worker.index == 0) sort();
}

size_t Routes::expert_of(size_t row) const {
    const Rows& choices = routing_.choices;
    if (padding_ && padding_[are_chosen() ? row / choices.counts[0] : row]) return routing_.experts;
    if (are_chosen()) return std::min<size_t>(*choices.at<uint32_t>(row), routing_.experts);
    if (routing_.experts == 1) return 0;
    return row / choices.counts[0] % choices.counts[1] * routing_.experts / choices.counts[1];
}

// A counting sort by expert. An expert with too many rows for one batch gets several of nearly equal size.
void Routes::sort() {
    batches_.clear();
    std::ranges::fill(ends_, 0);
    for (size_t row = 0; row < rows_.size(); ++row) ++ends_[expert_of(row) + 1];
    for (size_t expert = 0; expert <= routing_.experts; ++expert) {
        const size_t first = ends_[expert], count = ends_[expert + 1], parts = count ? ceil_div(count, batch_rows_) : 0;
        for (size_t part = 0; part < parts; ++part) {
            const size_t begin = count * part / parts, end = count * (part + 1) / parts;
            batches_.push_back({expert, first + begin, end - begin});
        }
        ends_[expert + 1] += ends_[expert];
    }
    for (uint32_t row = 0; row < rows_.size(); ++row) rows_[ends_[expert_of(row)]++] = row;
    for (uint32_t batch = 0; batch < batches_.size(); ++batch) {
        for (uint32_t offset = 0; offset < batches_[batch].count; ++offset) {
            places_[row(batches_[batch], offset)] = {batch, offset};
        }
    }
}

}  // namespace echodraft::kernels
