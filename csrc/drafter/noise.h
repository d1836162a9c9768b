// The sampler's noise, worked out for one token at one position. LazyNoise in decoding/samplers/noise.py defines it.
#pragma once

#include <cmath>

#include "tokens.h"

namespace echodraft {

struct Noise {
    static constexpr float kMean = 0.577f;  // of a Gumbel variate

    std::uint64_t key = 0;
    float temperature = 0;       // 0 if there is no noise, or it is not known
    std::uint64_t position = 0;  // in the output

    Noise later(std::size_t tokens) const { return {key, temperature, position + tokens}; }

    // The Gumbel variate that is added to the token's logit, after that is divided by the temperature.
    float gumbel(Token token) const {
        constexpr std::uint64_t kBlock = 256, kForABlock = 1u << 31;
        const auto id = static_cast<std::uint64_t>(token);
        const std::uint64_t block = hash(id - id % kBlock + kForABlock);
        const float delay = block % kBlock == id % kBlock ? 0 : exponential(hash(id));
        return -std::log(exponential(block) / kBlock + delay + 1e-20f);
    }

private:
    std::uint64_t hash(std::uint64_t number) const {
        std::uint64_t bits = (number + (position << 32)) * 0x9E3779B97F4A7C15 + key;
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        return bits ^ bits >> 31;
    }

    static float exponential(std::uint64_t bits) {
        return static_cast<float>(-std::log((static_cast<double>(bits >> 12) + 0.5) * 0x1p-52));
    }
};

}  // namespace echodraft
