// The job of llama-lookup-stats on one chunk: "generate" a known text, and time the drafting and the updates.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "tokens.h"

namespace echodraft {

struct ReplayResult {
    std::size_t drafted = 0, accepted = 0;
    std::vector<std::size_t> passes;  // by the number of tokens drafted
    double seconds = 0;
};

template <typename Draft, typename Extend>
ReplayResult replay(Tokens chunk, Draft draft, Extend extend) {
    ReplayResult result;
    if (chunk.empty()) return result;
    const auto started = std::chrono::steady_clock::now();
    extend(chunk.first(1));
    for (Tokens rest = chunk.subspan(1); !rest.empty();) {
        const Tokens drafted = draft();
        const auto agreed = std::mismatch(drafted.begin(), drafted.end(), rest.begin(), rest.end()).first;
        const auto accepted = static_cast<std::size_t>(agreed - drafted.begin());
        const std::size_t produced = std::min(accepted + 1, rest.size());
        result.drafted += drafted.size();
        result.accepted += accepted;
        if (result.passes.size() <= drafted.size()) result.passes.resize(drafted.size() + 1);
        ++result.passes[drafted.size()];
        extend(rest.first(produced));
        rest = rest.subspan(produced);
    }
    result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    return result;
}

}  // namespace echodraft
