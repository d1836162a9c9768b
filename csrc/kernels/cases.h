// Random products, attention layers and recurrent layers, for the self-test at load and for the tests under sanitizers.
#pragma once

#include <random>
#include <vector>

#include "ops/attention.h"
#include "ops/matmul.h"
#include "ops/recurrence.h"
#include "tree.h"

namespace echodraft::kernels {

using Random = std::mt19937;

std::vector<uint8_t> random_weights(Random& random, Type type, size_t count);  // all finite
void invent_codebooks(Random& random);                                         // for programs that run without ggml
std::vector<float> random_floats(Random& random, size_t count);

// Runs a job on threads of its own, with just the memory that it asks for.
void run_job(Job& job, size_t workers);

struct MatmulCase {
    MatmulCase(Random& random, Type type, size_t columns, size_t outputs, size_t rows, size_t experts);
    std::vector<float> run(const Kernels& kernels, size_t workers, bool keeps_packed = true,
                           const Tuning& tuning = {}) const;

    Type type;
    size_t columns, outputs, experts;
    std::vector<uint8_t> weights;
    std::vector<float> inputs;
    std::vector<int32_t> choices;  // of an expert, for each row
};

struct AttentionCase {
    struct Shape {
        Type key_type, value_type;
        size_t key_size, value_size, cache_heads, group;
        size_t length, rows;  // the rows are the last of `length` tokens
        size_t window;
        float soft_cap;
        bool sinks;
        float alibi = 0;
    };

    AttentionCase(Random& random, const Shape& shape);
    // Runs `count` of the rows, with the tokens in cells that `placement` shuffles.
    std::vector<float> run(const Kernels& kernels, size_t workers, size_t first, size_t count, unsigned placement,
                           std::span<const Tree> trees = {}) const;

    Shape shape;
    std::vector<uint8_t> keys, values;
    std::vector<float> queries, sinks;
};

// One sequence through a recurrent layer and the convolution before it.
struct RecurrenceCase {
    struct Shape {
        size_t heads, key_heads, keys, values, taps, length;
        bool delta_rule;
    };

    RecurrenceCase(Random& random, const Shape& shape);
    // Returns the layer's outputs, and then the convolution's. With a `schedule` other than 0, the rows come in passes
    // of random lengths, with padding and with drafts that are partly rejected.
    std::vector<float> run(const Kernels& kernels, size_t workers, unsigned schedule) const;

    Shape shape;
    size_t width;             // of a row: queries, keys, values, gates and rates
    std::vector<float> rows;  // one more than the length, which stands for any wrong token
    std::vector<float> taps;
};

// Returns the bits that each function of the row math gives on some numbers. `others` has as many.
std::vector<uint32_t> run_row_math(const RowMath& math, const std::vector<float>& numbers,
                                   const std::vector<float>& others);

// Whether a few small cases give the scalar reference's bits.
bool passes_self_test(const Kernels& kernels);

}  // namespace echodraft::kernels
