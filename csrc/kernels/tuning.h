// The choices that cannot change a bit, and whose best values differ between processors. tuning.py times them.
#pragma once

#include "formats.h"

namespace echodraft::kernels {

constexpr size_t kMostStreams = 4, kMostBatchRows = 64;  // the second counts each stream's rows

enum class CacheLevel { kNonTemporal, kFirst, kSecond };

// How weights are drawn from memory.
struct Prefetch {
    size_t streams = 1;      // runs of panels that a core reads side by side
    size_t distance = 4096;  // bytes; the processor's own prefetcher stops at each 4 KiB
    CacheLevel level = CacheLevel::kFirst;
};

struct Tuning {
    static constexpr size_t kFewRows = 2;  // up to here, a product waits on memory alone

    Prefetch few_rows{}, many_rows{};
    // The rows that share one reading of the weights. Their sums should stay in the first-level cache, and their inputs
    // in the second.
    size_t batch_bytes = 384 << 10;
    // Up to this many inputs, each worker quantises them all for itself, which is quicker than meeting the others.
    size_t private_inputs = 16 << 10;
};

}  // namespace echodraft::kernels
