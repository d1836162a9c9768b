// The model's own likeliest tokens after each context of one to three tokens.
//
// Every row that the model checks has them, rejected rows too. They say what else could have come, where the text says
// only what did.
#pragma once

#include <unordered_map>

#include "predictors.h"
#include "top_tokens.h"

namespace echodraft {

class RunnersUp {
public:
    static constexpr unsigned kOrders = 3;  // the first of kContextOrders

    // The commonest tokens of a context, each with the sum of its probabilities.
    template <std::size_t Count>
    struct Shares {
        float total = 0;
        std::array<ScoredToken, Count> tokens;

        void add(Token token, float share) {
            std::size_t place = 0;
            while (place + 1 < Count && tokens[place].token != token && tokens[place].token != kNoToken) ++place;
            if (tokens[place].token == token) {
                tokens[place].score += share;
            } else if (share > tokens[place].score) {
                tokens[place] = {token, share};
            }
            for (; place > 0 && tokens[place].score > tokens[place - 1].score; --place) {
                std::swap(tokens[place], tokens[place - 1]);
            }
        }

        template <std::size_t Others>
        void add(const Shares<Others>& other, float weight = 1) {
            total += weight * other.total;
            for (const auto [token, share] : other.tokens) {
                if (token != kNoToken) add(token, weight * share);
            }
        }

        void halve() {
            total /= 2;
            for (ScoredToken& each : tokens) each.score /= 2;
        }
    };
    using Entry = Shares<8>;

    // Most decoding is colder than the model's own distribution, so this is sharpened.
    static Entry of_row(std::span<const float> logits) {
        constexpr float kSharpness = 1.5f, kLeastShare = 0.01f;
        Entry row{1, top_tokens_of<8>(logits)};
        const float highest = row.tokens[0].score;
        float sum = 0;
        for (ScoredToken& each : row.tokens) {
            each.score = each.token == kNoToken ? 0 : std::exp(kSharpness * (each.score - highest));
            sum += each.score;
        }
        for (ScoredToken& each : row.tokens) {
            each = each.score > kLeastShare * sum ? ScoredToken{each.token, each.score / sum} : ScoredToken{};
        }
        return row;
    }

    void add(const ContextHashes& hashes, const Entry& row) {
        for (unsigned level = 0; level < kOrders; ++level) add(hashes[level], row);
    }

    void add(const RunnersUp& other) {
        for (const auto& [hash, entry] : other.entries_) add(hash, entry);
    }

    bool empty() const { return entries_.empty(); }

    const Entry* find(std::uint32_t hash) const {
        const auto found = entries_.find(hash);
        return found == entries_.end() ? nullptr : &found->second;
    }

private:
    static constexpr std::size_t kMostEntries = 1 << 18;  // about 25 MB
    static constexpr float kMostRows = 200;               // an entry halves here, so that a newcomer can get in

    void add(std::uint32_t hash, const Entry& more) {
        if (entries_.size() >= kMostEntries) forget_rarest();
        Entry& entry = entries_[hash];
        entry.add(more);
        while (entry.total > kMostRows) entry.halve();
    }

    void forget_rarest() {
        for (float least = 2; entries_.size() > kMostEntries / 2; least *= 2) {
            std::erase_if(entries_, [least](const auto& each) { return each.second.total < least; });
        }
    }

    std::unordered_map<std::uint32_t, Entry> entries_;
};

// Each context takes a part of what the longer ones leave, which grows with the rows that it has had.
inline void vote_runners_up(Candidates& candidates, const RunnersUp& own, const RunnersUp& earlier,
                            const ContextHashes& hashes) {
    constexpr unsigned kVotes = 6;
    constexpr float kRowsForHalf = 1.5f, kLeastProbability = 0.012f;
    if (own.empty() && earlier.empty()) return;
    RunnersUp::Shares<16> mixed;
    unsigned longest = 0;
    for (unsigned level = RunnersUp::kOrders; level-- > 0;) {
        const RunnersUp::Entry* entries[] = {own.find(hashes[level]), earlier.find(hashes[level])};
        float rows = 0;
        for (const RunnersUp::Entry* entry : entries) rows += entry ? entry->total : 0;
        if (rows > 0) longest = std::max(longest, level);
        const float weight = (1 - mixed.total) / (rows + kRowsForHalf);
        for (const RunnersUp::Entry* entry : entries) {
            if (entry) mixed.add(*entry, weight);
        }
    }
    for (unsigned rank = 0; rank < kVotes && mixed.tokens[rank].score > kLeastProbability; ++rank) {
        const auto [token, probability] = mixed.tokens[rank];
        const Feature<12> likelihood{static_cast<unsigned>(11.99f * std::sqrt(std::min(probability, 1.0f)))};
        candidates.cast(kRunnerUp, token, bucket_of(likelihood, Feature<RunnersUp::kOrders>{longest}),
                        0.8f * std::min(probability, 1.0f));
    }
}

}  // namespace echodraft
