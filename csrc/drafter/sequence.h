// The default drafter's state for one sequence. For each position it gathers votes and weighs them, and it continues
// from the likeliest candidate for as long as a longer draft can pay.
#pragma once

#include <memory>
#include <tuple>

#include "length.h"
#include "memory.h"
#include "replay.h"
#include "traits.h"
#include "valuation.h"

namespace echodraft {

struct Draft {
    std::vector<Token> tokens;
    std::vector<double> survival;  // the probability that each token and all before it are accepted
    std::vector<double> savings;   // the time that sending each is expected to save, before the cost of its row
    std::vector<Source> sources;
    double next_probability = 0;  // of the best candidate for the place after the last token

    void reserve(std::size_t length) {
        tokens.reserve(length);
        survival.reserve(length);
        savings.reserve(length);
        sources.reserve(length);
    }
};

class DraftSequence {
public:
    // `references` are other texts that the output may copy. They, the prediction and the prompt share one index.
    DraftSequence(std::shared_ptr<Memory> memory, Tokens prompt, Tokens prediction,
                  const std::vector<Tokens>& references)
        : memory_(std::move(memory)) {
        add_text(prediction);
        prediction_end_ = context_.size();
        for (const Tokens reference : references) add_text(reference);
        add_text(prompt);
        output_from_ = context_.size();
        if (!prediction.empty()) state_.context = {kLongestMatch + 1, kLongestMatch + 1, 0, 0, kPredictionStrength};
    }

    // Guesses up to `limit` tokens, the first of them `forced`, and stops once more could not pay under `cost`.
    Draft propose(const CostCurve& cost, std::size_t limit, Tokens forced = {}) {
        check_tokens(forced);
        const std::scoped_lock lock(memory_->mutex_);
        Draft proposal;
        State state = state_;
        valuation_.restart(cost, limit);
        for (;;) {
            const std::size_t length = proposal.tokens.size();
            // One token past the end is looked at too, since it sets what the last is worth.
            if (length == trail_.size()) trail_.emplace_back();
            poll(trail_[length], state, length);
            const Candidates::Candidate* favourite = trail_[length].candidates.favourite();
            const bool is_forced = length < forced.size();
            double probability = 0;
            if (is_forced) {
                probability = 1;
            } else if (favourite) {
                probability = static_cast<double>(favourite->probability);
            }
            proposal.next_probability = probability;
            const bool can_pay = valuation_.add(probability);
            const bool has_token = is_forced || favourite;
            if (!can_pay || !has_token) break;
            if (length == 0) proposal.reserve(std::min(limit, cost.longest()));
            proposal.tokens.push_back(is_forced ? forced[length] : favourite->token);
            proposal.survival.push_back(valuation_.survival());
            proposal.sources.push_back(is_forced ? Source::context : source_of(*favourite, state));
            context_.push_unindexed(proposal.tokens.back());
            advance(state, true);
        }
        context_.pop_unindexed(proposal.tokens.size());
        valuation_.list_savings(proposal.savings);
        proposed_ = proposal.tokens.size();
        trail_length_ = forced.empty() ? proposal.tokens.size() + 1 : 1;
        return proposal;
    }

    // Learns from every real token, drafted or not, so that the probabilities stay true while nothing is drafted.
    void extend(Tokens tokens) {
        const std::scoped_lock lock(memory_->mutex_);
        check_tokens(tokens, context_.size());
        // For as long as the tokens are the guessed ones, the polls that were taken for the guess still hold.
        std::size_t still_true = std::exchange(trail_length_, 0);
        draft_logits_.clear();
        proposed_ = 0;
        for (std::size_t i = 0; i < tokens.size(); ++i) {
            Poll& taken = trail_[i < still_true ? i : 0];
            if (i < still_true) state_ = taken.state;
            else poll(taken, state_, 0);
            const Candidates::Candidate* favourite = taken.candidates.favourite();
            const bool hit = favourite && favourite->token == tokens[i];
            if (!hit) still_true = 0;
            memory_->mixer_.learn(taken.candidates, tokens[i], bias_);
            if (on_track(state_.context)) renames_.learn(context_.at(state_.context.position), tokens[i]);
            context_.push(tokens[i], taken.hashes);
            advance(state_, hit);
            ++noise_.position;
        }
    }

    void set_noise(Noise noise) { noise_ = noise; }

    // Takes a draft model's logits for a place in the latest guess, or just after it. They hold until `extend`.
    void add_draft_logits(std::size_t place, std::span<const float> logits, Tokens tokens = {}) {
        if (!tokens.empty() && tokens.size() != logits.size()) throw std::invalid_argument("Each logit needs a token.");
        check_tokens(tokens);
        if (place > proposed_) throw std::invalid_argument("That place is past the guess.");
        draft_logits_.resize(place + 1);
        draft_logits_[place] = top_tokens_of(logits, tokens, noise_.later(place));
    }

    std::vector<Token> draft(const CostCurve& cost, std::size_t limit) {
        Draft best = propose(cost, limit);
        Offer offer{best.survival, best.savings};
        choose_lengths({&offer, 1}, cost, true, kNoCaution);
        best.tokens.resize(offer.length);
        return std::move(best.tokens);
    }

    ReplayResult replay(const CostCurve& cost, Tokens chunk) {
        std::vector<Token> drafted;
        const auto next_draft = [&]() -> Tokens {
            drafted = draft(cost, kLongestDraft);
            return drafted;
        };
        return echodraft::replay(chunk, next_draft, [&](Tokens kept) { extend(kept); });
    }

    // For the tests' reference implementation: each known context's total, top count and latest follower.
    std::vector<std::tuple<unsigned, unsigned, Token>> contexts() const {
        const std::scoped_lock lock(memory_->mutex_);
        std::array<TextIndex::ContextStats, kContextsUsed> found;
        std::vector<std::tuple<unsigned, unsigned, Token>> facts;
        const unsigned count = context_.lookup(context_hashes(context_.end()), found);
        for (const auto& each : std::span(found).first(count)) {
            facts.emplace_back(each.total, each.first.count, context_.at(each.position));
        }
        return facts;
    }

    // For the tests' reference implementation: the weighed candidates for the next token.
    Candidates candidates() const {
        const std::scoped_lock lock(memory_->mutex_);
        Poll taken;
        State state = state_;
        poll(taken, state, 0);
        return taken.candidates;
    }

    std::size_t index_bytes() const {
        const std::scoped_lock lock(memory_->mutex_);
        return context_.bytes();
    }

private:
    static constexpr float kPredictionStrength = 16;

    // All that changes along a draft, small enough to copy.
    struct State {
        Cursor context, history;
        unsigned recent_hits = 0;
    };

    // The votes on one position, with the state in which they were taken.
    struct Poll {
        ContextHashes hashes;
        State state;
        Candidates candidates;
    };

    static bool on_track(const Cursor& cursor) { return cursor.run >= 2 && cursor.adrift == 0; }

    // The colder the sampler, the less the noise decides. A draft model's logits have the noise in them already.
    static float gumbel(const Noise& noise, Token token) {
        constexpr float kMean = 0.577f;
        return std::min(noise.temperature, 1.5f) * (noise.gumbel(token) - kMean);
    }

    void add_text(Tokens text) {
        check_tokens(text, context_.size());
        context_.push_unindexed(kNoToken);
        context_.append(text);
    }

    // 0 in the prediction, 1 in the references and the prompt, and 2 in the output.
    unsigned region(const Cursor& cursor) const {
        if (cursor.position < prediction_end_) return 0;
        return cursor.position < output_from_ ? 1 : 2;
    }

    // `ahead` counts the guessed tokens that the context holds.
    void poll(Poll& record, State& state, std::size_t ahead) const {
        const Memory& memory = *memory_;
        const Token* end = context_.end();
        record.hashes = context_hashes(end);
        const ContextHashes& hashes = record.hashes;
        Candidates& candidates = record.candidates;
        candidates.vote_count = 0;
        candidates.candidate_count = 0;
        context_.prefetch_homes(hashes);
        memory.history_.prefetch_homes(hashes);
        if (memory.general_) memory.general_->index.prefetch_homes(hashes);
        candidates.has_draft_logits = false;
        if (ahead < draft_logits_.size() && draft_logits_[ahead][0].token != kNoToken)
            vote_draft_model(candidates, draft_logits_[ahead], ahead);
        candidates.previous = end[-1];
        candidates.previous_kind = memory.kind(end[-1]);
        candidates.recent_hits = state.recent_hits;
        Match here, earlier;
        if (memory.uses(Source::context))
            here = vote_matches(candidates, context_, hashes, end, kContextLongest, output_from_);
        if (memory.uses(Source::history))
            earlier = vote_matches(candidates, memory.history_, hashes, end, kHistoryLongest, 0);
        if (memory.uses(Source::cursor)) {
            state.context.move_to_match(here.position, here.length);
            state.history.move_to_match(earlier.position, earlier.length);
            vote_cursor(candidates, kContextCursor, state.context, context_, region(state.context));
            vote_cursor(candidates, kHistoryCursor, state.history, memory.history_, 0);
            vote_resume(candidates, state.context, context_);
            if (on_track(state.context)) renames_.vote(candidates, context_.at(state.context.position));
        }
        if (memory.uses(Source::corpus)) vote_corpus(candidates, memory.tables_, end);
        if (memory.general_ && memory.uses(Source::corpus))
            vote_matches(candidates, memory.general_->index, hashes, end, kGeneralLongest, 0);
        if (memory.uses(Source::context))
            vote_past_gap(candidates, context_, [&](Token token) { return memory.kind(token); });
        note_traits(candidates, context_, state.context, output_from_);
        for (Candidates::Candidate& candidate : candidates.listed()) {
            candidate.kind = memory.kind(candidate.token);
            if (noise_.temperature > 0 && !candidates.has_draft_logits)
                candidate.gumbel = gumbel(noise_.later(ahead), candidate.token);
        }
        memory.mixer_.weigh(candidates, bias_);
        record.state = state;
    }

    void advance(State& state, bool hit) const {
        state.context.follow(context_, context_.size() - 1, context_.end());
        state.history.follow(memory_->history_, memory_->history_.size(), context_.end());
        state.recent_hits = state.recent_hits << 1 | (hit ? 1 : 0);
    }

    Source source_of(const Candidates::Candidate& candidate, const State& state) const {
        if ((candidate.voters >> kContextCursor & 1) != 0 && region(state.context) == 0) return Source::prediction;
        const Predictor voter = candidate.best_voter;
        if (voter == kDraftModel) return Source::draft_model;
        if (voter == kPastGap) return Source::context;
        if (voter >= kCorpusLongest) return Source::corpus;
        const bool history = voter == kHistoryCursor || (voter >= kHistoryLongest && voter <= kHistoryLatest);
        return history ? Source::history : Source::context;
    }

    std::shared_ptr<Memory> memory_;
    TextIndex context_;
    std::uint32_t prediction_end_ = 0, output_from_ = 0;
    State state_;
    Renames renames_;
    Noise noise_;                          // at the next real token
    std::size_t proposed_ = 0;             // the length of the latest guess
    std::vector<TopTokens> draft_logits_;  // by its places
    Mixer::RequestBias bias_;
    Valuation valuation_;                             // kept for its buffers
    std::vector<Poll> trail_ = std::vector<Poll>(1);  // the latest guess's polls, of which `trail_length_` are current
    std::size_t trail_length_ = 0;
};

}  // namespace echodraft
