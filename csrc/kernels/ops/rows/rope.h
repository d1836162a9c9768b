// Rotary position embeddings. A pass's angles are worked out once, for all its layers.
#pragma once

#include <array>

#include "ops/chain.h"

namespace echodraft::kernels {

struct RopeSettings {
    size_t pairs, tokens;
    const int32_t* positions;  // [axis][token]
    float base, scale = 1, magnitude = 1;
    const float* divisors = nullptr;  // of each pair's frequency, if any

    // YaRN keeps the frequencies of pairs that turn often within the original context, and scales the others.
    float yarn = 0;  // how far it does so; 0 for not at all
    float many_turns = 0, few_turns = 0;
    int32_t original_context = 0;
    bool whole_pairs = true;  // whether the ramp between the two is widened to whole pairs

    // With several axes of position, each has a number of pairs, in a run or by turns. All 0 for one axis.
    std::array<int32_t, 4> sections{};
    bool interleaved = false;

    bool operator==(const RopeSettings&) const = default;
};

class RopeTable {
public:
    explicit RopeTable(const RopeSettings& settings);
    // Reads this pass's positions.
    void fill();
    const float* cosines(size_t token) const { return &table_[2 * token * settings.pairs]; }
    const float* sines(size_t token) const { return cosines(token) + settings.pairs; }

    const RopeSettings settings;

private:
    std::vector<double> frequencies_;
    std::vector<size_t> axes_;
    double magnitude_;
    std::vector<float> table_;
};

// Its rows are heads, of which the numbers from `first` on are rotated.
class Rope final : public RowOp {
public:
    Rope(size_t head_size, size_t heads, size_t first, bool neighbours, const RopeTable& table)
        : RowOp(head_size, kWholeRows), heads_(heads), first_(first), neighbours_(neighbours), table_(table) {}

    void apply(const RowMath& math, const Piece& piece) const override {
        const size_t token = piece.row / heads_ % table_.settings.tokens;
        math.rotate(neighbours_, piece.numbers + first_, table_.cosines(token), table_.sines(token),
                    table_.settings.pairs);
    }

private:
    const size_t heads_, first_;
    const bool neighbours_;
    const RopeTable& table_;
};

}  // namespace echodraft::kernels
