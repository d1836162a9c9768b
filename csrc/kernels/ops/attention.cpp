#include "ops/attention.h"

#include <bit>
#include <cmath>

#include "portable_math.h"

namespace echodraft::kernels {
namespace {

// More queries share the cost of reading and converting the cache, and fewer keep their scores in a nearer cache.
constexpr size_t kMostQueries = 96, kFewestQueries = 12, kScoreFloats = 1 << 19;
// A few queries are bound by reading the cache, where one head is a short piece of each cell. So a task takes several.
constexpr size_t kMostHeads = 16, kReadBoundQueries = 64;

// The slopes are a geometric series over the largest power of two of heads. Further heads take values in between.
float alibi_slope(const AttentionLayer& layer, size_t head) {
    if (layer.alibi == 0) return 0;
    const size_t series = std::bit_floor(layer.heads), halves = head < series ? 2 * head + 2 : 2 * (head - series) + 1;
    const double halvings = double{layer.alibi} * static_cast<double>(halves) / static_cast<double>(2 * series);
    return static_cast<float>(portable::exp(-halvings * portable::kLn2));
}

}  // namespace

bool can_attend(const CacheHead& head) {
    return head.size % (head.type == Type::Q8_0 ? kBlock : 16) == 0 &&
           (head.type == Type::Q8_0 || !format(head.type).quantised());
}

Attention::Attention(const Kernels& kernels, const AttentionLayer& layer, const Visibility& visibility, size_t workers)
    : kernels_(kernels),
      layer_(layer),
      visibility_(visibility),
      workers_(workers),
      group_(layer.heads / layer.cache_heads) {
    for (const Visibility::Sequence& sequence : visibility.sequences) {
        const size_t cells = sequence.cells.size(), queries = sequence.rows * group_;
        const size_t fitting = kScoreFloats / (cells + 1) / kFewestQueries * kFewestQueries;
        const size_t step = std::min(queries, std::clamp(fitting, kFewestQueries, kMostQueries));
        const size_t heads =
            std::clamp(std::min(layer.cache_heads / workers, kReadBoundQueries / step), size_t{1}, kMostHeads);
        worker_floats_ =
            std::max(worker_floats_, attention_scratch(layer.keys.size, layer.values.size, cells, heads * step));
        for (size_t head = 0; head < layer.cache_heads; head += heads) {
            for (size_t first = 0; first < queries; first += step) {
                tasks_.push_back({&sequence, head, std::min(heads, layer.cache_heads - head), first,
                                  std::min(step, queries - first)});
            }
        }
    }
    split_last_round();
}

// Leftover tasks, too few for all the workers, are split by query, though each part then reads the cache again.
void Attention::split_last_round() {
    const size_t whole = tasks_.size(), left = whole % workers_;
    for (size_t index = whole - left; index < whole; ++index) {
        for (size_t parts = std::min(workers_ / left, tasks_[index].count); parts > 1; --parts) {
            Task part = tasks_[index];
            part.count /= parts;
            tasks_[index].first += part.count;
            tasks_[index].count -= part.count;
            tasks_.push_back(part);
        }
    }
}

void Attention::run(Worker worker, uint8_t* scratch) {
    float* own = reinterpret_cast<float*>(scratch) + worker.index * worker_floats_;
    stage_.share(worker, tasks_.size(), [&](size_t task) { attend(tasks_[task], own); });
}

void Attention::attend(const Task& task, float* scratch) const {
    Query queries[kMostQueries];
    size_t first = SIZE_MAX, last = 0;
    const size_t count = task.cache_heads * task.count;
    for (size_t q = 0; q < count; ++q) {
        const size_t place = task.first + q % task.count, row = task.sequence->first_row + place / group_;
        const size_t head = (task.cache_head + q / task.count) * group_ + place % group_;
        const uint8_t* vector = layer_.queries + row / layer_.slice_rows * layer_.slice_stride +
                                row % layer_.slice_rows * layer_.row_stride + head * layer_.head_stride;
        const Visibility::Run run = visibility_.runs[row];
        queries[q] = {reinterpret_cast<const float*>(vector),
                      layer_.output + (row * layer_.heads + head) * layer_.values.size,
                      run.first,
                      run.last,
                      layer_.sinks ? layer_.sinks[head] : -INFINITY,
                      alibi_slope(layer_, head),
                      run.holes};
        first = std::min(first, run.first);
        last = std::max(last, run.last);
    }
    for (Query& query : std::span(queries, count)) {
        query.first -= first;
        query.last -= first;
    }
    CacheHead keys = layer_.keys, values = layer_.values;
    keys.data += task.cache_head * layer_.key_head_stride;
    values.data += task.cache_head * layer_.value_head_stride;
    const int32_t* cells = task.sequence->cells.data() + first;
    kernels_.attend({keys, values, task.cache_heads, layer_.key_head_stride, layer_.value_head_stride, cells,
                     last - first, queries, count, layer_.scale, layer_.soft_cap},
                    scratch);
}

}  // namespace echodraft::kernels
