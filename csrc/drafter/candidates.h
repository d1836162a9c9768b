// The evidence about one position: each predictor votes for a token, in a bucket of like votes.
#pragma once

#include <array>

#include "tokens.h"

namespace echodraft {

// Where a guess came from. The values are bits of the mask that turns sources off for ablations.
enum class Source : std::uint8_t { context, cursor, history, corpus, prediction, draft_model };

// What a token looks like: a word, a digit, a line end. The caller numbers the kinds.
using Kind = std::uint8_t;

enum Predictor : std::uint8_t {
    kContextLongest,
    kContextShorter,
    kContextLatest,
    kHistoryLongest,
    kHistoryShorter,
    kHistoryLatest,
    kContextCursor,
    kHistoryCursor,
    kResume,
    kRename,
    kCorpusLongest,
    kCorpusShorter,
    kGeneralLongest,
    kGeneralShorter,
    kGeneralLatest,
    kPastGap,
    kRunnerUp,
    kPredictors
};

struct Candidates {
    static constexpr unsigned kBuckets = 2048;  // that one predictor can tell apart
    static constexpr unsigned kMostVotes = 32;
    static constexpr unsigned kOfNetwork = 8;  // candidates that a draft head or model may add
    static constexpr unsigned kMostCandidates = kMostVotes + kOfNetwork;

    struct Vote {
        Predictor predictor;
        std::uint8_t candidate;
        std::uint16_t bucket;
        float prior;     // the probability that it is right, before anything is learned
        float evidence;  // set by the mixer
    };

    struct Candidate {
        Token token;
        std::uint32_t voters;  // a bit for each predictor
        Kind kind;
        std::uint8_t familiarity;  // how often and how lately this request has had it; 0 if never
        std::uint8_t nearness;     // how soon it comes in the text being copied
        float gumbel;              // the sampler's noise for it, less the noise's mean; 0 if that is not known
        float probability;         // this and the next two are set by the mixer
        float best_evidence;
        Predictor best_voter;
        bool network_leads;  // whether a draft head or model finds it likelier than the mixer does

        // A bit for each family of predictors that voted for it.
        unsigned voter_families() const {
            const auto any = [this](Predictor first, Predictor last) {
                return (voters & ((2u << last) - (1u << first))) != 0 ? 1u : 0u;
            };
            return any(kContextLongest, kContextLatest) | any(kHistoryLongest, kHistoryLatest) << 1 |
                   any(kContextCursor, kContextCursor) << 2 | any(kHistoryCursor, kHistoryCursor) << 3;
        }
    };

    std::array<Vote, kMostVotes> votes;
    std::array<Candidate, kMostCandidates> list;
    unsigned vote_count = 0, candidate_count = 0;
    Token previous = kNoToken;
    Kind previous_kind = 0;
    Token expected = kNoToken;          // by the cursor in the request's own text
    unsigned adrift = 0, strength = 0;  // of that cursor, coarsely
    unsigned recent_hits = 0;           // a bit for each of the last tokens: was it the favourite?

    // Returns the token's place in the list.
    unsigned add(Token token, Predictor first_voter = kPredictors) {
        unsigned index = 0;
        while (index < candidate_count && list[index].token != token) ++index;
        if (index == candidate_count) list[candidate_count++] = {token, 0, 0, 0, 0, 0, 0, 0, first_voter, false};
        return index;
    }

    void cast(Predictor predictor, Token token, unsigned bucket, float prior) {
        if (token == kNoToken || vote_count == kMostVotes) return;
        const unsigned index = add(token, predictor);
        list[index].voters |= 1u << predictor;
        votes[vote_count++] = {predictor, static_cast<std::uint8_t>(index),
                               static_cast<std::uint16_t>(bucket % kBuckets), prior, 0};
    }

    // The likeliest candidate once they are weighed, or null if nobody voted.
    const Candidate* favourite() const {
        const Candidate* best = nullptr;
        for (const Candidate& candidate : listed()) {
            if (!best || candidate.probability > best->probability) best = &candidate;
        }
        return best;
    }

    std::span<Vote> cast_votes() { return {votes.data(), vote_count}; }
    std::span<Candidate> listed() { return {list.data(), candidate_count}; }
    std::span<const Candidate> listed() const { return {list.data(), candidate_count}; }
};

}  // namespace echodraft
