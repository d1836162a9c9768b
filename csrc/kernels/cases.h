// Random products and attention layers, for the self-test at load and for the tests under sanitizers.
#pragma once

#include <random>
#include <vector>

#include "attention.h"
#include "product.h"

namespace echodraft::kernels {

using Random = std::mt19937;

std::vector<uint8_t> random_weights(Random& random, Type type, size_t count);  // all finite
std::vector<float> random_floats(Random& random, size_t count);

// Runs a job on threads of its own, with just the memory that it asks for.
void run_job(Job& job, size_t workers);

struct ProductCase {
    ProductCase(Random& random, Type type, size_t columns, size_t outputs, size_t rows, size_t experts);
    std::vector<float> run(const Kernels& kernels, size_t workers) const;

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
    };

    AttentionCase(Random& random, const Shape& shape);
    // Runs `count` of the rows, with the tokens in cells that `placement` shuffles.
    std::vector<float> run(const Kernels& kernels, size_t workers, size_t first, size_t count,
                           unsigned placement) const;

    Shape shape;
    std::vector<uint8_t> keys, values;
    std::vector<float> queries, sinks;
};

// Whether a few small cases give the scalar twin's bits.
bool passes_self_test(const Kernels& kernels);

}  // namespace echodraft::kernels
