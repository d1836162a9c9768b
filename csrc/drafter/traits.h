// What is known of the candidates apart from their votes. A rewrite keeps its source's words even where it keeps no
// phrase, so a guess from anywhere is likelier if the request has had that token, and more so just past the cursor.
#pragma once

#include "predictors.h"

namespace echodraft {

inline unsigned familiarity(Token token, const TextIndex& context, std::uint32_t output_from) {
    const auto [count, after] = context.occurrences(token);
    if (count == 0) return 0;
    const unsigned age = after <= output_from ? 0 : 1 + doublings((context.size() - after) / 4, 6) / 2;
    return std::min(count, 3u) + 3 * age;
}

inline unsigned nearness(Token token, const TextIndex& context, const Cursor& cursor) {
    constexpr std::uint32_t kReach = 32;
    if (cursor.position == 0 || cursor.anchor >= context.size()) return 0;
    const Tokens ahead(context.data() + cursor.anchor, std::min(kReach, context.size() - cursor.anchor));
    const auto found = std::ranges::find(ahead, token);
    return found == ahead.end() ? 1 : 2 + doublings(static_cast<unsigned>(found - ahead.begin()), 5);
}

inline void note_traits(Candidates& candidates, const TextIndex& context, const Cursor& cursor,
                        std::uint32_t output_from) {
    candidates.expected = context.at(cursor.position);
    candidates.adrift = doublings(cursor.adrift, 4);
    candidates.strength = strength_of(cursor).value;
    for (Candidates::Candidate& candidate : candidates.listed()) {
        candidate.familiarity = static_cast<std::uint8_t>(familiarity(candidate.token, context, output_from));
        candidate.nearness = static_cast<std::uint8_t>(nearness(candidate.token, context, cursor));
    }
}

}  // namespace echodraft
