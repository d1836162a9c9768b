// What the drafter offers for one pass: a chain of tokens, or a tree of them.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "candidates.h"

namespace echodraft {

// The likeliest token comes first, so its first tokens are always the best draft of that size.
struct Draft {
    std::vector<Token> tokens;
    std::vector<double> survival;  // the probability that each token and all that it follows are accepted
    std::vector<double> savings;   // the time that sending each is expected to save, before the cost of its row
    std::vector<Source> sources;
    double next_probability = 0;  // of the best candidate for the place after a chain
    std::vector<int> parents;     // the token that each follows, or -1 for none; empty in a chain

    void reserve(std::size_t length) {
        tokens.reserve(length);
        survival.reserve(length);
        savings.reserve(length);
        sources.reserve(length);
    }

    // Returns a tree's `count` likeliest tokens. None is likelier than its parent, so a stable sort keeps them after
    // it.
    Draft likeliest(std::size_t count) const {
        std::vector<std::size_t> order(tokens.size());
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, std::greater{}, [&](std::size_t index) { return survival[index]; });
        order.resize(std::min(order.size(), count));
        std::vector<int> places(tokens.size());
        Draft sorted;
        for (const std::size_t index : order) {
            places[index] = static_cast<int>(sorted.tokens.size());
            sorted.tokens.push_back(tokens[index]);
            sorted.survival.push_back(survival[index]);
            sorted.savings.push_back(savings[index]);
            sorted.sources.push_back(sources[index]);
            sorted.parents.push_back(parents[index] < 0 ? -1 : places[static_cast<std::size_t>(parents[index])]);
        }
        return sorted;
    }
};

}  // namespace echodraft
