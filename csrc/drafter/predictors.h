// How each source of text votes: for which token, with what features, and with what probability before any learning.
#pragma once

#include <bit>

#include "candidates.h"
#include "count_table.h"
#include "cursor.h"

namespace echodraft {

inline unsigned doublings(unsigned value, unsigned most) {
    return std::min(static_cast<unsigned>(std::bit_width(value)), most);
}

// 0, 1, 2, 3, then two steps for each doubling: 4-5, 6-7, 8-11, 12-15, ...
inline unsigned coarse(unsigned value, unsigned most) {
    const auto bits = static_cast<unsigned>(std::bit_width(value));
    return std::min(value < 4 ? value : 2 * bits - 2 + (value >> (bits - 2) & 1), most);
}

// One feature of a vote, as a number below `Count`.
template <unsigned Count>
struct Feature {
    unsigned value;
};

// Numbers a combination of features. The mixer keeps one tally for each.
template <unsigned... Counts>
unsigned bucket_of(Feature<Counts>... features) {
    unsigned bucket = 0;
    ((bucket = bucket * Counts + features.value), ...);
    return bucket;
}

inline Feature<11> match_length(unsigned matched) { return {coarse(matched, 10)}; }
inline Feature<5> strength_of(const Cursor& cursor) { return {coarse(static_cast<unsigned>(cursor.strength), 8) / 2}; }

// The probability that a follower seen `count` times of `total` comes again after a match of this length. The longer
// the match, the less room is left for a follower not seen yet.
inline float repeat_probability(float count, float total, unsigned matched) {
    const auto length = static_cast<float>(std::max(matched, 1u));
    return count / (total + 2 / (length + 0.05f * length * length));
}

inline constexpr unsigned kContextsUsed = 2;  // the longest known ones; a third added nothing

struct Match {
    std::uint32_t position = 0;
    unsigned length = 0;
};

// Votes for the followers of the longest known contexts, and returns the latest longest match. `longest` is the
// first of this index's predictors; positions from `own_from` on are the request's own output.
inline Match vote_matches(Candidates& candidates, const TextIndex& index, const ContextHashes& hashes, const Token* end,
                          Predictor longest, std::uint32_t own_from) {
    std::array<TextIndex::ContextStats, kContextsUsed> found;
    const unsigned count = index.lookup(hashes, found);
    if (count == 0) return {};
    const Match match{found[0].position, shared_suffix(index.data() + found[0].position, end, kLongestMatch)};
    for (unsigned i = 0; i < count; ++i) {
        const TextIndex::ContextStats& context = found[i];
        const unsigned matched = i == 0 ? match.length : kContextOrders[context.level];
        const Feature<8> occurrences{coarse(context.total, 8) - 1};
        const Feature<2> in_output{context.position >= own_from};
        for (const TextIndex::Follower follower : {context.first, context.second}) {
            if (follower.count * 12 < context.total) break;
            const Feature<9> share{follower.count == context.total ? 8
                                                                   : std::min(8 * follower.count / context.total, 7u)};
            candidates.cast(
                static_cast<Predictor>(longest + i), follower.token,
                bucket_of(match_length(matched), occurrences, in_output, share),
                repeat_probability(static_cast<float>(follower.count), static_cast<float>(context.total), matched));
        }
    }
    if (found[0].second.count != 0) {
        const Feature<4> occurrences{std::min(coarse(found[0].total, 8) / 2, 3u)};
        const Feature<16> age{doublings(index.size() - match.position, 15)};
        candidates.cast(static_cast<Predictor>(longest + kContextsUsed), index.at(match.position),
                        bucket_of(match_length(match.length), occurrences, age),
                        repeat_probability(1, 2, match.length));
    }
    return match;
}

// `region` tells apart a prediction, a prompt and an output, which are copied with different faithfulness.
inline void vote_cursor(Candidates& candidates, Predictor predictor, const Cursor& cursor, const TextIndex& source,
                        unsigned region) {
    if (cursor.position == 0 || (cursor.run == 0 && cursor.adrift > 0)) return;
    const Feature<15> matched{coarse(cursor.run, 14)};
    const Feature<4> adrift{doublings(cursor.adrift / 2, 3)};
    const auto run = static_cast<float>(std::min(cursor.run, 48u));
    const float odds = run + 0.03f * run * run + 0.1f * cursor.strength;
    candidates.cast(predictor, source.at(cursor.position),
                    bucket_of(matched, strength_of(cursor), adrift, Feature<3>{region}), (odds + 0.1f) / (odds + 3.0f));
}

// After a departure: the copy may go on where it stopped (an insertion), or just past that (a replacement).
inline void vote_resume(Candidates& candidates, const Cursor& cursor, const TextIndex& source) {
    if (cursor.adrift == 0 || cursor.strength < 1) return;
    const Feature<11> adrift{coarse(cursor.adrift, 10)};
    const Feature<2> matching{cursor.run > 0};
    const float prior = 0.2f / static_cast<float>(cursor.adrift);
    for (unsigned skipped = 0; skipped < (cursor.adrift <= 4 ? 2u : 1u); ++skipped) {
        candidates.cast(kResume, source.at(cursor.anchor + skipped),
                        bucket_of(adrift, strength_of(cursor), matching, Feature<2>{skipped}), prior);
    }
}

// What the output put in place of each token of its source, since a rename or a reformatting keeps recurring.
class Renames {
public:
    void vote(Candidates& candidates, Token expected) const {
        const Entry& entry = entries_[index(expected)];
        if (entry.expected != expected) return;
        const auto replaced = static_cast<float>(entry.replaced);
        candidates.cast(kRename, entry.actual, bucket_of(Feature<8>{entry.replaced}, Feature<8>{entry.kept}),
                        replaced / (replaced + 1.5f + 3 * static_cast<float>(entry.kept)));
    }

    void learn(Token expected, Token actual) {
        Entry& entry = entries_[index(expected)];
        if (expected == actual) {
            if (entry.expected != expected) return;
            ++entry.kept;
            if (entry.kept == 8) entry = {};
        } else if (entry.expected == expected && entry.actual == actual) {
            if (entry.replaced < 7) ++entry.replaced;
            entry.kept /= 2;
        } else {
            entry = {expected, actual, 1, 0};
        }
    }

private:
    struct Entry {
        Token expected = kNoToken, actual = kNoToken;
        unsigned replaced = 0, kept = 0;
    };
    static std::size_t index(Token token) { return static_cast<std::uint32_t>(token) * 0x9E3779B1u >> 24; }
    std::array<Entry, 256> entries_;
};

// Votes from the two longest contexts that the tables know. `tables` run from the longest order to the shortest.
inline void vote_corpus(Candidates& candidates, std::span<const CountTable> tables, const Token* end) {
    for (const CountTable& table : tables) table.prefetch_home(table.hash(end));
    Predictor predictor = kCorpusLongest;
    for (const CountTable& table : tables) {
        const CountTable::ContextStats context = table.find(end, table.hash(end));
        if (context.top == kNoToken) continue;
        const unsigned bits = std::clamp(context.total_bits, 1u, 8u);
        const float total = 0.5f * static_cast<float>(1u << bits);
        // Half the usual probability: a corpus has yet to show that it is about the same things as the output.
        const float count = 0.5f * total * static_cast<float>(context.share + 1) / (CountTable::kWholeShare + 1);
        const Feature<8> order{table.order() - 1}, occurrences{bits - 1};
        const Feature<9> share{context.share / 4};
        candidates.cast(predictor, context.top, bucket_of(order, occurrences, share),
                        repeat_probability(count, total, table.order()));
        if (predictor == kCorpusShorter) break;
        predictor = kCorpusShorter;
    }
}

// Lists and tables repeat a pattern with one token changed, which breaks every exact match. So this votes for what
// followed the latest nearby context that differs only in its last token, if that token is of the same kind.
template <class KindOf>
void vote_past_gap(Candidates& candidates, const TextIndex& index, KindOf kind_of) {
    constexpr std::uint32_t kReach = 64;
    constexpr unsigned kMostMatched = 8;
    const Token* end = index.end();
    const Token* first = end - std::min(kReach, index.size() - kLongestMatch);
    for (const Token* at = end - 2; at > first; --at) {
        if (at[-2] != end[-2] || at[-1] == end[-1] || kind_of(at[-1]) != candidates.previous_kind) continue;
        const unsigned matched = shared_suffix(at - 1, end - 1, kMostMatched);
        const Feature<15> gap{candidates.previous_kind % 15u}, follower{kind_of(*at) % 15u};
        candidates.cast(kPastGap, *at, bucket_of(Feature<kMostMatched + 1>{matched}, gap, follower),
                        0.03f * static_cast<float>(matched));
        return;
    }
}

}  // namespace echodraft
