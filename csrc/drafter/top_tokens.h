// The few likeliest tokens of a row of logits.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "tokens.h"

namespace echodraft {

struct ScoredToken {
    Token token = kNoToken;
    float score = -std::numeric_limits<float>::infinity();  // a logit at first, and then a probability
};

// Returns them likeliest first. The logits are those of `tokens` or, if there are none, of the whole vocabulary.
template <std::size_t Count>
std::array<ScoredToken, Count> top_tokens_of(std::span<const float> logits, Tokens tokens = {}) {
    constexpr std::size_t kBlock = 64;
    std::array<ScoredToken, Count> best;
    for (std::size_t start = 0; start < logits.size(); start += kBlock) {
        const auto block = logits.subspan(start, std::min(kBlock, logits.size() - start));
        const float least = best.back().score;
        int better = 0;
        // Compilers vectorise this mask, and most blocks end here.
        for (const float logit : block) better |= -(logit > least);
        if (!better) continue;
        for (std::size_t i = 0; i < block.size(); ++i) {
            if (!(block[i] > best.back().score) || std::isinf(block[i])) continue;
            std::size_t place = best.size() - 1;
            for (; place > 0 && block[i] > best[place - 1].score; --place) best[place] = best[place - 1];
            best[place] = {tokens.empty() ? static_cast<Token>(start + i) : tokens[start + i], block[i]};
        }
    }
    return best;
}

}  // namespace echodraft
