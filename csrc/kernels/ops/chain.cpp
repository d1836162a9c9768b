#include "ops/chain.h"

#include <numeric>

namespace echodraft::kernels {
namespace {

constexpr size_t kPieceNumbers = 512;
constexpr size_t kSmallNumbers = 2048;

}  // namespace

void Chain::add(std::unique_ptr<RowOp> op) {
    granule_ = std::lcm(granule_, op->granule);
    ops_.push_back(std::move(op));
}

void Chain::apply(const RowMath& math, float* numbers, size_t start, size_t count) const {
    for (const std::unique_ptr<RowOp>& op : ops_) {
        size_t row = start / op->width, column = start % op->width;
        for (size_t done = 0; done < count; ++row, column = 0) {
            const size_t length = std::min(op->width - column, count - done);
            op->apply(math, {numbers + done, row, column, length});
            done += length;
        }
    }
}

ChainJob::ChainJob(const RowMath& math, Chain chain, size_t count, size_t workers)
    : math_(math),
      chain_(std::move(chain)),
      count_(count),
      workers_(workers),
      piece_(round_up(kPieceNumbers, chain_.granule())) {}

bool ChainJob::is_small() const { return count_ <= std::max(kSmallNumbers, piece_); }

void ChainJob::run(Worker worker, uint8_t* scratch) {
    auto* numbers = reinterpret_cast<float*>(scratch + worker.index * whole_lines(piece_ * sizeof(float)));
    stage_.share(worker, ceil_div(count_, piece_), [&](size_t task) {
        chain_.apply(math_, numbers, task * piece_, std::min(piece_, count_ - task * piece_));
    });
}

}  // namespace echodraft::kernels
