// Packed copies of a model's matrices.
//
// llama.cpp keeps its own mapping of the file, so any op that we leave to it still finds its weights. The pages behind
// a packed matrix are given back as it is packed, so the copy takes their place in memory.
#pragma once

#include <unordered_map>
#include <vector>

#include "job.h"
#include "memory.h"
#include "ops/matmul.h"

namespace echodraft::kernels {

// Contiguous matrices as the file has them.
struct Source {
    Type type;
    const uint8_t* data;
    size_t columns, outputs, experts;
    bool mapped;  // whether its pages can be read from the file again
};

class PackedWeights {
public:
    // The first time, the matrix is valid only once `jobs` have run.
    Matrix find(const Source& source, std::vector<std::unique_ptr<Job>>& jobs);
    // One of these follows each round of jobs, since other contexts may be using the matrices of earlier rounds.
    void finish() { unfinished_.clear(); }
    void forget_unfinished();

private:
    uint8_t* allocate(size_t bytes);

    std::unordered_map<const uint8_t*, const uint8_t*> packed_;
    std::vector<const uint8_t*> unfinished_;
    std::vector<Pages> arenas_;
    size_t used_ = 0;  // of the last arena
};

}  // namespace echodraft::kernels
