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
struct WeightSource {
    Type type;
    const uint8_t* data;
    size_t columns, outputs, experts;
    bool mapped;  // whether its pages can be read from the file again
};

// Packs matrices, a slice at a time.
class Packing final : public Job {
public:
    void add(const WeightSource& slice, uint8_t* panels) { slices_.push_back({slice, panels}); }
    bool empty() const { return slices_.empty(); }
    void run(Worker worker, uint8_t*) override;

private:
    struct Slice {
        WeightSource source;
        uint8_t* panels;
    };

    std::vector<Slice> slices_;
    Stage stage_;
};

class PackedWeights {
public:
    // The first time, the matrix is valid only once `packing` has run.
    Matrix find(const WeightSource& source, Packing& packing);
    // One of these follows each packing, since other contexts may be using the matrices of earlier ones.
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
