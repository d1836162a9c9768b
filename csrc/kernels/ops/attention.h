// One layer's attention as a job.
#pragma once

#include <vector>

#include "job.h"
#include "kernels.h"
#include "ops/visibility.h"

namespace echodraft::kernels {

struct AttentionLayer {
    const uint8_t* queries;  // floats
    size_t heads, slice_rows;
    size_t head_stride, row_stride, slice_stride;  // bytes
    CacheHead keys, values;                        // of the first head
    size_t cache_heads, key_head_stride, value_head_stride;
    float scale, soft_cap;
    float alibi;         // the largest bias, or 0 for none
    const float* sinks;  // one for each head, or null
    float* output;       // [row][head][values.size]
};

bool can_attend(const CacheHead& head);

class Attention final : public Job {
public:
    // `visibility` must outlive the job. At most `workers` may run it.
    Attention(const Kernels& kernels, const AttentionLayer& layer, const Visibility& visibility, size_t workers);
    size_t scratch_bytes() const override { return workers_ * worker_floats_ * sizeof(float); }
    void run(Worker worker, uint8_t* scratch) override;

private:
    // Some of a sequence's queries for each of a few heads of the cache, counted row by row through the heads that
    // share one.
    struct Task {
        const Visibility::Sequence* sequence;
        size_t cache_head, cache_heads, first, count;
    };

    void split_last_round();
    void attend(const Task& task, float* scratch) const;

    const Kernels& kernels_;
    const AttentionLayer layer_;
    const Visibility& visibility_;
    const size_t workers_, group_;
    size_t worker_floats_ = 0;
    std::vector<Task> tasks_;
    Stage stage_;
};

}  // namespace echodraft::kernels
