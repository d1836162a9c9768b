// An edit cursor: follows the text being copied, and looks for its place nearby when the copy departs from it.
#pragma once

#include "text_index.h"

namespace echodraft {

struct Cursor {
    std::uint32_t position = 0;  // of the token it expects next; 0 until it is placed
    std::uint32_t anchor = 0;    // of the first token not yet copied for sure
    unsigned run = 0;            // tokens before `position` that match the output
    unsigned adrift = 0;         // tokens since the anchor last moved
    float strength = 0;          // how much it has copied lately

    // Moves to a match that beats what it is following. The more it has copied lately, the better it keeps its place.
    void move_to_match(std::uint32_t at, unsigned matched) {
        const auto length = static_cast<float>(matched);
        if (matched > run && length > 0.5f * strength) *this = {at, at, matched, 0, length};
    }

    // Follows the token before `output_end`. Only tokens of `source` before `limit` can be where it was copied from.
    void follow(const TextIndex& source, std::uint32_t limit, const Token* output_end) {
        if (position == 0) return;
        const bool hit = position < limit && source.at(position) == output_end[-1];
        if (hit) {
            ++position;
            if (run < 255) ++run;
        } else {
            search(source, limit, output_end);
        }
        strength = strength * kFading + (hit && run > 1 ? 1.0f : 0.0f);
        if (run >= kTrustedRun || (hit && adrift == 0)) {
            anchor = position;
            adrift = 0;
        } else {
            ++adrift;
            if (adrift > kGiveUpAfter) *this = {};
        }
    }

private:
    static constexpr float kFading = 0.95f;     // of strength, each token
    static constexpr unsigned kTrustedRun = 3;  // a shorter match may be chance, so it does not move the anchor
    static constexpr unsigned kBackwardPenalty = 4;
    static constexpr unsigned kTokenMerit = 48;  // a matched token outweighs this much distance
    static constexpr unsigned kGiveUpAfter = 400;
    static constexpr std::uint32_t kBehind = 24, kAhead = 72;

    void search(const TextIndex& source, std::uint32_t limit, const Token* output_end) {
        const Token* text = source.data();
        const std::uint32_t first = std::max(anchor, kLongestMatch + kBehind) - kBehind;
        const std::uint32_t last = std::min(anchor + kAhead, limit);
        position = anchor;
        run = 0;
        int best = -1000;
        for (std::uint32_t at = first;; ++at) {
            at = find_token(text, at, last, output_end[-1]);
            if (at >= last) break;
            const unsigned matched = shared_suffix(text + at + 1, output_end, 8);
            // Edits mostly move on through their source, and not far.
            const std::uint32_t distance = at >= anchor ? at - anchor : kBackwardPenalty * (anchor - at);
            const int merit = static_cast<int>(kTokenMerit * matched) - static_cast<int>(distance);
            if (merit <= best) continue;
            best = merit;
            position = at + 1;
            run = matched;
        }
    }
};

}  // namespace echodraft
