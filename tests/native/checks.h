// What the kernels' tests share.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "cases.h"

using namespace echodraft::kernels;

inline size_t checks = 0, round_number = 0;

inline void expect(bool holds, const char* what, const char* where, const char* type) {
    ++checks;
    if (holds) return;
    std::printf("Round %zu, %s, %s: %s\n%zu passed, 1 failed\n", round_number, where, type, what, checks - 1);
    std::exit(1);
}

template <class Value>
Value pick(Random& random, std::initializer_list<Value> values) {
    return values.begin()[random() % values.size()];
}

inline size_t workers(Random& random) { return pick<size_t>(random, {1, 2, 3, 8, 17}); }

inline Tuning any_tuning(Random& random) {
    const auto prefetch = [&] {
        return Prefetch{1 + random() % kMostStreams, random() % 20000,
                        pick(random, {CacheLevel::kNonTemporal, CacheLevel::kFirst, CacheLevel::kSecond})};
    };
    return {prefetch(), prefetch(), pick<size_t>(random, {0, 30000, 1 << 20}), pick<size_t>(random, {0, 1 << 20})};
}

// In chains.cpp.
void test_row_math(Random& random);
void test_halves();
void test_rope_table(Random& random);
void test_fusing(Random& random);
