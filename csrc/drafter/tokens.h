// Token ids, and the hashing of the tokens before a position.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

namespace echodraft {

using Token = std::int32_t;
using Tokens = std::span<const Token>;

// Stands between texts, and pads the front of each buffer so that reading backwards needs no bounds check.
inline constexpr Token kNoToken = -1;
inline constexpr std::size_t kMaxRequestTokens = std::size_t{1} << 24;
inline constexpr std::size_t kLongestDraft = 1024;

// The hash of a context takes its tokens last first, so that one walk backwards yields every order's hash.
inline constexpr std::uint64_t kHashSeed = 0x243F6A8885A308D3;
inline constexpr std::uint64_t hash_step(std::uint64_t hash, Token token) {
    hash = (hash ^ static_cast<std::uint32_t>(token)) * 0x9E3779B97F4A7C15;
    return hash ^ (hash >> 32);
}

// Maps the top half of a hash evenly onto [0, size).
inline constexpr std::size_t home_of(std::uint64_t hash, std::size_t size) {
    return static_cast<std::size_t>(((hash >> 32) * size) >> 32);
}

inline void prefetch([[maybe_unused]] const void* address) {
#if defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch(address);
#endif
}

// Counts the equal tokens just before two positions. Both must have `most` readable tokens before them.
inline unsigned shared_suffix(const Token* a, const Token* b, unsigned most) {
    unsigned length = 0;
    while (length < most && *--a == *--b) ++length;
    return length;
}

// Returns the first place of a token from `at` on, or `last`. It skips whole blocks, which compilers check as vectors.
inline std::uint32_t find_token(const Token* text, std::uint32_t at, std::uint32_t last, Token token) {
    constexpr std::uint32_t kBlock = 16;
    for (; at + kBlock <= last; at += kBlock) {
        int found = 0;
        for (const Token each : std::span<const Token, kBlock>(text + at, kBlock)) found |= -(each == token);
        if (found) break;
    }
    while (at < last && text[at] != token) ++at;
    return at;
}

// Refuses tokens that cannot be added to a text that already holds `held`.
inline void check_tokens(Tokens tokens, std::size_t held = 0) {
    if (held + tokens.size() > kMaxRequestTokens) {
        throw std::invalid_argument("A request holds at most " + std::to_string(kMaxRequestTokens) + " tokens.");
    }
    for (const Token token : tokens) {
        if (token < 0) throw std::invalid_argument("The token id " + std::to_string(token) + " is negative.");
    }
}

}  // namespace echodraft
