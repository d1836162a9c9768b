// What each instruction set provides. All give the same bits as the scalar reference, which defines the order of sums.
#pragma once

#include <span>

#include "codebooks.h"
#include "row_math.h"
#include "tuning.h"

namespace echodraft::kernels {

// One head of keys or of values.
struct CacheHead {
    Type type;  // F32, F16, BF16 or Q8_0
    const uint8_t* data;
    size_t stride;  // bytes from a cell to the next
    size_t size;    // numbers in a cell; a multiple of 16
};

struct Query {
    const float* vector;
    float* output;
    size_t first, last;  // it sees cells[first] to cells[last - 1]
    float sink;          // a score that takes weight but has no value, or -infinity
    float slope;         // of ALiBi: what a score loses for each later cell that the query sees
    uint64_t holes = 0;  // a bit for each cell of another branch, which it does not see: bit 0 for cells[last - 1]

    [[gnu::always_inline]] bool is_hole(size_t index) const {
        return index < last && last - 1 - index < 64 && (holes >> (last - 1 - index) & 1) != 0;
    }
    // Where a cell would be in the list if the holes were closed.
    [[gnu::always_inline]] size_t rank(size_t index) const {
        if (index >= last || last - 1 - index >= 64) return index;
        return index - static_cast<size_t>(__builtin_popcountll(holes >> (last - 1 - index)));
    }
};

// Queries that attend to a few neighbouring heads of one sequence's cache.
struct AttentionTask {
    CacheHead keys, values;  // of the first head
    size_t heads, key_head_stride, value_head_stride;
    const int32_t* cells;  // oldest first
    size_t cell_count;
    const Query* queries;
    size_t query_count;  // in all: as many for each head, one head's after another's
    float scale;
    float soft_cap;  // 0 for none
};

constexpr size_t kTile = 32;      // attention and float products work on squares of this side
constexpr size_t kSumLanes = 16;  // a softmax's total is gathered in this many parts, whatever the vectors' width

constexpr size_t attention_scratch(size_t key_size, size_t value_size, size_t cells, size_t queries) {
    return queries * kTile * (ceil_div(key_size, kTile) + ceil_div(value_size, kTile) + ceil_div(cells, kTile) + 1);
}

// The exponential that every instruction set uses: 2^n times a polynomial in what is left.
constexpr float kExpFloor = -60.f;   // gives 0 under this, so that no product is a slow subnormal
constexpr float kExpCeiling = 88.f;  // it is wrong over this
constexpr float kLog2E = 1.44269504f, kLn2 = 0.69314718f;
constexpr float kRounder = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
constexpr float kExpSeries[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f};
constexpr float kLowestScore = -3e38f;

// Panels that are read side by side, since some cores draw more from memory with several streams than with one.
struct Panels {
    const uint8_t* first;
    size_t count, stride;
    size_t blocks;  // of 32 columns, in each
    size_t prefetch_distance;
    CacheLevel prefetch_level;
};

constexpr size_t kPieceBlocks = 16;
static_assert(kPieceBlocks % kWholeParts == 0);

constexpr size_t kStrip = 32;  // values of a recurrent state that are worked on together

// One row of a recurrent layer, on a strip of a head's state, which is [key][width]:
//   delta  = (values - decay * key . state) * rate     or, unless it `corrects`, values * rate
//   state  = decay * state + key x delta
//   output = query . state * scale
struct StateStep {
    const float* from = nullptr;
    float* to = nullptr;  // may be `from`
    size_t keys = 0, width = 0;
    const float *key = nullptr, *values = nullptr;
    float decay = 1, rate = 1, scale = 1;
    bool corrects = false;
    const float* query = nullptr;  // null if no output is wanted
    float* output = nullptr;
    float* delta = nullptr;        // where to keep it, if anywhere
    const float* later = nullptr;  // a strip to prefetch
};

struct Kernels {
    const char* name;
    // Quantises up to kPieceBlocks blocks of one row for weights of `type`, and writes them `stride` apart.
    void (*quantise)(Type type, const float* row, size_t blocks, Quantised* output, size_t stride);
    // Sets sums[panel][row][32] to the panels times `inputs`, which are [block][row] of Quantised, or of 32 floats for
    // float weights. The scalar reference has none: it reads rows as the file has them.
    void (*multiply)(Type type, const Panels& panels, const void* inputs, size_t rows, float* sums);
    // `scratch` holds attention_scratch() floats.
    void (*attend)(const AttentionTask& task, float* scratch);
    void (*advance)(const StateStep& step);
    RowMath rows;
};

// Those that this processor can run, from the scalar reference to the fastest.
std::span<const Kernels* const> supported_kernels();

// Products one row and one output at a time, in the shape of ggml's own functions.
struct RowKernels {
    void (*convert)(const float* row, void* converted, int64_t columns);
    void (*dot)(int columns, float* output, size_t, const void* weights, size_t, const void* converted, size_t, int);
    size_t converted_bytes;  // of a row
};

namespace scalar {
extern const Kernels kKernels;
RowKernels row_kernels(Type type, size_t columns);
float weight(Type type, const uint8_t* row, size_t column);
float group_scale(Type type, const uint8_t* block, int scale);  // of a type with a codebook
}  // namespace scalar

// Packs up to 32 rows as formats.h describes, with zeros for those that are missing.
void pack_panel(Type type, const uint8_t* rows, size_t count, size_t columns, uint8_t* panel);
void pack_row(Type type, const uint8_t* row, size_t columns, size_t lane, uint8_t* panel);

}  // namespace echodraft::kernels
