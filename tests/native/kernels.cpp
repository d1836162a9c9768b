// Every instruction set that this processor has, against the scalar reference, on seeded random shapes.
// Usage: test-kernels ROUNDS [INSTRUCTION_SET...], where those named must be among the ones that run.
#include <cmath>
#include <cstring>
#include <string>

#include "checks.h"

namespace {

std::vector<float> part(const std::vector<float>& all, size_t first, size_t count) {
    return {all.data() + first, all.data() + first + count};
}

// Inputs and codes at their extremes are where a 16-bit sum would overflow.
void make_extreme(Random& random, MatmulCase& test) {
    const Format& f = format(test.type);
    const float sign = pick(random, {1.f, -1.f}), second = pick(random, {1.f, 0.f, -1.f, 0.992f});
    const float later = pick(random, {1.f, 1.f, 0.05f, -1.f});
    for (size_t i = 0; i < test.inputs.size(); ++i)
        test.inputs[i] = sign * (i % 2 ? second : 1) * (i % 32 < 16 ? 1 : later);
    const uint8_t plain = test.type == Type::Q8_0 ? 0x7F : test.type == Type::MXFP4 ? 0x77 : 0xFF;
    const uint8_t largest = has_codebook(test.type) ? 0 : plain;  // see invent_codebooks
    for (size_t at = 0; f.quantised() && at < test.weights.size(); at += f.bytes) {
        std::memset(&test.weights[at + f.words_at], largest, 4 * f.words());
    }
}

void test_product(Random& random, Type type) {
    const char* name = format(type).name;
    const size_t columns = format(type).size * pick<size_t>(random, {1, 2, format(type).size == kBlock ? 19u : 3u});
    const size_t rows = pick<size_t>(random, {1, 2, 3, 4, 5, 6, 8, 13, 67});
    const size_t outputs = rows > 13 ? 1 + random() % 3 : pick<size_t>(random, {1, 7, 32, 33, 70, 130});
    MatmulCase test(random, type, columns, outputs, rows, pick<size_t>(random, {1, 1, 4}));
    if (random() % 4 == 0) make_extreme(random, test);
    const std::vector<float> expected = test.run(scalar::kKernels, 1);

    const size_t row = random() % rows, expert = static_cast<size_t>(test.choices[row]);
    const uint8_t* weights = &test.weights[(expert * outputs + outputs - 1) * format(type).row_bytes(columns)];
    double exact = 0, size = 0;
    for (size_t i = 0; i < columns; ++i) {
        exact += double{scalar::weight(type, weights, i)} * test.inputs[row * columns + i];
        size += std::fabs(scalar::weight(type, weights, i));
    }
    const bool bounded = bounds_quads(type) || bounds_octets(type);
    const double rounding = !format(type).quantised() ? 1e-5 : (bounded ? 2.02 : 1.01) / 127;  // of an input, at most
    expect(std::fabs(expected[(row + 1) * outputs - 1] - exact) <= rounding * size + 1e-30, "is not the product",
           "scalar", name);

    MatmulCase alone = test, damaged = test;
    alone.inputs = part(test.inputs, row * columns, columns);
    alone.choices = {test.choices[row]};
    for (uint8_t& byte : damaged.weights) byte = pick<uint8_t>(random, {0xFF, 0x7C, 0x00, 0x7F});
    damaged.inputs[0] = pick(random, {NAN, INFINITY, 3e38f});
    damaged.choices[0] = -5;
    for (const Kernels* kernels : supported_kernels()) {
        if (kernels->multiply) {
            expect(test.run(*kernels, workers(random), true, any_tuning(random)) == expected,
                   "differs from the reference", kernels->name, name);
            expect(test.run(*kernels, 2, false) == expected, "differs on the file's own rows", kernels->name, name);
        }
        expect(alone.run(*kernels, workers(random)) == part(expected, row * outputs, outputs), "depends on the batch",
               kernels->name, name);
        if (!kernels->multiply && rows > 3) continue;
        const std::vector<float> unchosen = part(damaged.run(*kernels, 2), 0, outputs);
        expect(test.experts == 1 || unchosen == std::vector<float>(outputs), "no expert is not zeros", kernels->name,
               name);
    }
}

// Returns the case with the tree's path to `row` in place of its first rows.
AttentionCase with_path_first(const AttentionCase& test, const Tree& tree, size_t row) {
    const AttentionCase::Shape& s = test.shape;
    AttentionCase chain = test;
    const auto copy = [&](const auto& from, auto& to, size_t count) {
        const size_t size = from.size() / count, first = count - s.rows;
        std::copy_n(&from[(first + row) * size], size, &to[(first + tree.depth(row)) * size]);
    };
    for (; row > 0; row = tree.parent(row)) {
        copy(test.keys, chain.keys, s.length);
        copy(test.values, chain.values, s.length);
        copy(test.queries, chain.queries, s.rows);
    }
    return chain;
}

void test_tree(Random& random, const AttentionCase& test) {
    const size_t rows = test.shape.rows;
    std::vector<size_t> parents;
    for (size_t row = 1; row < rows; ++row) parents.push_back(row - 1 - random() % std::min<size_t>(row, 4));
    const Tree tree(0, 0, parents);
    const size_t row = rows - 1 - random() % std::min<size_t>(rows, 3);
    const std::vector<float> expected =
        with_path_first(test, tree, row).run(scalar::kKernels, 1, tree.depth(row), 1, 0);
    for (const Kernels* kernels : supported_kernels()) {
        const std::vector<float> found = test.run(*kernels, workers(random), 0, rows, 1, {&tree, 1});
        expect(part(found, row * expected.size(), expected.size()) == expected, "a tree's row differs from a chain's",
               kernels->name, format(test.shape.key_type).name);
    }
}

void test_attention(Random& random) {
    const auto type = [&] { return pick(random, {Type::F16, Type::F16, Type::BF16, Type::Q8_0, Type::F32}); };
    const auto size = [&](Type of) { return pick<size_t>(random, {32, 64, of == Type::Q8_0 ? 96u : 80u, 128, 256}); };
    AttentionCase::Shape s{};
    s.key_type = type();
    s.value_type = type();
    s.key_size = size(s.key_type);
    s.value_size = size(s.value_type);
    s.cache_heads = pick<size_t>(random, {1, 1, 3});
    s.group = pick<size_t>(random, {1, 2, 3, 8});
    s.length = pick<size_t>(random, {1, 2, 31, 32, 33, 75});
    s.rows = std::min(s.length, pick<size_t>(random, {1, 2, 5, s.cache_heads == 1 ? 14u : 3u}));
    s.window = pick<size_t>(random, {0, 1, 8, 37, 1000, 1000});
    s.soft_cap = pick(random, {0.f, 0.f, 2.f, 50.f});
    s.sinks = random() % 2;
    s.alibi = pick(random, {0.f, 8.f});
    const AttentionCase test(random, s);
    const char* name = format(s.key_type).name;
    const std::vector<float> expected = test.run(scalar::kKernels, 1, 0, s.rows, 0);
    const size_t row = random() % s.rows, width = expected.size() / s.rows;
    AttentionCase damaged = test;
    for (auto* cache : {&damaged.keys, &damaged.values})
        std::fill_n(cache->begin(), 16, pick<uint8_t>(random, {0xFF, 0x7C}));
    damaged.queries[0] = INFINITY;
    for (const Kernels* kernels : supported_kernels()) {
        if (kernels->multiply) {
            expect(test.run(*kernels, workers(random), 0, s.rows, 1) == expected,
                   "attention differs from the reference", kernels->name, name);
        }
        expect(test.run(*kernels, workers(random), row, 1, 2) == part(expected, row * width, width),
               "attention depends on the batch or on where the cells lie", kernels->name, name);
        damaged.run(*kernels, 2, row, 1, 3);
    }
    if (s.window > 0) test_tree(random, test);
}

void test_recurrence(Random& random, bool delta_rule) {
    const size_t key_heads = pick<size_t>(random, {1, 2});
    const RecurrenceCase test(random, {key_heads * pick<size_t>(random, {1, 3}), key_heads,
                                       pick<size_t>(random, {1, 16, 50}), pick<size_t>(random, {1, 16, 64, 87}),
                                       pick<size_t>(random, {2, 3, 4}), pick<size_t>(random, {1, 2, 11}), delta_rule});
    const std::vector<float> expected = test.run(scalar::kKernels, 1, 0);
    for (const Kernels* kernels : supported_kernels()) {
        expect(test.run(*kernels, pick<size_t>(random, {1, 3}), static_cast<unsigned>(1 + random() % 1000)) == expected,
               "a recurrent layer depends on its passes", kernels->name, delta_rule ? "delta rule" : "scan");
    }
}

}  // namespace

int main(int count, char** arguments) {
    std::string names;
    for (const Kernels* kernels : supported_kernels()) names.append(1, ' ').append(kernels->name);
    for (int index = 2; index < count; ++index) {
        const auto named = [&](const Kernels* kernels) { return !std::strcmp(kernels->name, arguments[index]); };
        expect(std::ranges::any_of(supported_kernels(), named), "is not supported", arguments[index], "any type");
    }
    for (; round_number < std::strtoul(count > 1 ? arguments[1] : "1", nullptr, 10); ++round_number) {
        Random random(static_cast<unsigned>(round_number));
        invent_codebooks(random);
        for (size_t type = 0; type < kTypes; ++type) test_product(random, static_cast<Type>(type));
        for (int layer = 0; layer < 4; ++layer) test_attention(random);
        for (int layer = 0; layer < 4; ++layer) test_recurrence(random, layer % 2);
        for (int layer = 0; layer < 4; ++layer) {
            test_row_math(random);
            test_rope_table(random);
            test_fusing(random);
        }
    }
    test_halves();
    std::printf("Instruction sets:%s\n%zu passed, 0 failed\n", names.c_str(), checks);
}
