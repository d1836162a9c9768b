// The default drafter's state for one sequence. For each position it gathers votes and weighs them, and it continues
// from the likeliest candidate for as long as a longer draft can pay. The other candidates may then branch off.
#pragma once

#include <memory>
#include <queue>
#include <tuple>

#include "draft.h"
#include "length.h"
#include "memory.h"
#include "replay.h"
#include "traits.h"
#include "valuation.h"

namespace echodraft {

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
    // A draft of up to `tree_limit` tokens may branch.
    Draft propose(const CostCurve& cost, std::size_t limit, Tokens forced = {}, std::size_t tree_limit = 0) {
        check_tokens(forced);
        const std::scoped_lock lock(memory_->mutex_);
        Draft proposal = propose_chain(cost, limit, forced);
        polled_ = proposal.tokens.size() + 1;
        chain_polls_ = forced.empty() ? polled_ : 1;
        if (proposal.tokens.empty() || proposal.tokens.size() >= tree_limit) return proposal;
        const std::size_t most = std::min({limit, tree_limit, cost.longest()});
        add_branches(proposal, cost, most, forced.size());
        return proposal.parents.empty() ? proposal : proposal.likeliest(most);
    }

    // Learns from every real token, drafted or not, so that the probabilities stay true while nothing is drafted.
    void extend(Tokens tokens) {
        const std::scoped_lock lock(memory_->mutex_);
        check_tokens(tokens, context_.size());
        // For as long as the tokens are the guessed ones, the polls that were taken for the guess still hold.
        std::size_t still_true = std::exchange(chain_polls_, 0);
        polled_ = 0;
        Path path;
        for (std::size_t i = 0; i < tokens.size(); ++i) {
            Poll& taken = trail_[i < still_true ? i : 0];
            if (i < still_true) state_ = taken.state;
            else poll(taken, state_, path);
            const Candidates::Candidate* favourite = taken.weighed().favourite();
            const bool hit = favourite && favourite->token == tokens[i];
            if (!hit) still_true = 0;
            memory_->mixer_.learn(taken.candidates, tokens[i], bias_);
            if (taken.blend) memory_->blender_.learn(*taken.blend, tokens[i]);
            if (on_track(state_.context)) renames_.learn(context_.at(state_.context.position), tokens[i]);
            context_.push(tokens[i], taken.hashes);
            advance(state_, hit);
            path = path.then(tokens[i]);
        }
        noise_.position += tokens.size();
        network_scores_.clear();
    }

    void set_noise(Noise noise) { noise_ = noise; }

    // Takes a draft head's or model's logits for the token after some guessed ones. They hold until `extend`.
    void add_draft_logits(Tokens guessed, std::span<const float> logits, Tokens tokens = {}) {
        if (!tokens.empty() && tokens.size() != logits.size()) throw std::invalid_argument("Each logit needs a token.");
        Path path;
        for (const Token token : guessed) path = path.then(token);
        std::span<const Candidates::Candidate> others;
        for (const Poll& each : std::span(trail_).first(polled_)) {
            if (each.path.hash == path.hash) others = each.candidates.listed();
        }
        NetworkScores scores(logits, tokens, others, noise_.later(path.length));
        for (const ScoredToken& each : scores.known()) check_tokens({&each.token, 1});
        network_scores_.insert_or_assign(path.hash, std::move(scores));
        chain_polls_ = 0;
    }

    // Takes the model's logits for the token after `guessed`, which were to follow all but the last `behind` tokens.
    // They have the answer in them, so call this only once `extend` has learned from that.
    void add_runners_up(std::size_t behind, Tokens guessed, std::span<const float> logits) {
        if (behind > context_.size() - output_from_) throw std::invalid_argument("That is before the output.");
        std::array<Token, kContextOrders.back()> latest;
        guessed = guessed.last(std::min(guessed.size(), latest.size()));
        const auto real = std::copy(context_.end() - behind - (latest.size() - guessed.size()), context_.end() - behind,
                                    latest.begin());
        std::ranges::copy(guessed, real);
        runners_up_.add(context_hashes(latest.data() + latest.size()), RunnersUp::of_row(logits));
    }

    // Lets later requests draw on them too.
    void share_runners_up() {
        const std::scoped_lock lock(memory_->mutex_);
        memory_->runners_up_.add(std::exchange(runners_up_, {}));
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
        poll(taken, state, {});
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

    // The guessed tokens before a position.
    struct Path {
        std::uint64_t hash = kHashSeed;
        std::size_t length = 0;

        Path then(Token token) const { return {hash_step(hash, token), length + 1}; }
    };

    // The votes on one position, with the state in which they were taken.
    struct Poll {
        Path path;
        ContextHashes hashes;
        State state;
        Candidates candidates;
        std::optional<Blender::Blend> blend;  // where a network has scored it

        const Candidates& weighed() const { return blend ? blend->candidates : candidates; }
    };

    // A token that the draft lacks, after one of its rows. Row 0 is the last real token.
    struct Branch {
        double survival;
        std::size_t row;
        Token token;
        Source source;
        bool is_favourite;

        bool operator<(const Branch& other) const { return survival < other.survival; }
    };

    static bool on_track(const Cursor& cursor) { return cursor.run >= 2 && cursor.adrift == 0; }

    // The colder the sampler, the less the noise decides.
    static float gumbel(const Noise& noise, Token token) {
        return std::min(noise.temperature, 1.5f) * (noise.gumbel(token) - Noise::kMean);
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

    Draft propose_chain(const CostCurve& cost, std::size_t limit, Tokens forced) {
        Draft chain;
        State state = state_;
        Path path;
        valuation_.restart(cost, limit);
        for (;;) {
            const std::size_t length = chain.tokens.size();
            // One token past the end is looked at too, since it sets what the last is worth.
            if (length == trail_.size()) trail_.emplace_back();
            poll(trail_[length], state, path);
            const Candidates::Candidate* favourite = trail_[length].weighed().favourite();
            const bool is_forced = length < forced.size();
            double probability = 0;
            if (is_forced) {
                probability = 1;
            } else if (favourite) {
                probability = static_cast<double>(favourite->probability);
            }
            chain.next_probability = probability;
            const bool can_pay = valuation_.add(probability);
            const bool has_token = is_forced || favourite;
            if (!can_pay || !has_token) break;
            if (length == 0) chain.reserve(std::min(limit, cost.longest()));
            chain.tokens.push_back(is_forced ? forced[length] : favourite->token);
            chain.survival.push_back(valuation_.survival());
            chain.sources.push_back(is_forced ? Source::context : source_of(*favourite, state));
            context_.push_unindexed(chain.tokens.back());
            advance(state, true);
            path = path.then(chain.tokens.back());
        }
        context_.pop_unindexed(chain.tokens.size());
        valuation_.list_savings(chain.savings);
        return chain;
    }

    // Adds the likeliest token that is left, after any row, for as long as that could pay. Row r has trail_[r].
    void add_branches(Draft& draft, const CostCurve& cost, std::size_t most, std::size_t forced) {
        const std::size_t chain = draft.tokens.size();
        std::priority_queue<Branch> branches;
        const auto list_branches = [&](std::size_t row) {
            const Candidates& weighed = trail_[row].weighed();
            const Candidates::Candidate* favourite = weighed.favourite();
            for (const Candidates::Candidate& each : weighed.listed()) {
                const double survival = (row ? draft.survival[row - 1] : 1) * static_cast<double>(each.probability);
                const bool is_in_chain = row < chain && &each == favourite;
                if (is_in_chain || !cost.may_pay(survival, 0)) continue;
                branches.push({survival, row, each.token, source_of(each, trail_[row].state), &each == favourite});
            }
        };
        for (std::size_t row = forced; row < chain; ++row) list_branches(row);
        while (!branches.empty()) {
            const Branch branch = branches.top();
            branches.pop();
            const auto is_likelier = [&](double survival) { return survival >= branch.survival; };
            const auto rank = static_cast<std::size_t>(std::ranges::count_if(draft.survival, is_likelier));
            if (rank >= most || !cost.may_pay(branch.survival, rank)) break;
            while (draft.parents.size() < chain) draft.parents.push_back(static_cast<int>(draft.parents.size()) - 1);
            draft.parents.push_back(static_cast<int>(branch.row) - 1);
            draft.tokens.push_back(branch.token);
            draft.survival.push_back(branch.survival);
            draft.sources.push_back(branch.source);
            const Candidates::Candidate* next = poll_branch(draft, branch).weighed().favourite();
            const double onward = next ? static_cast<double>(next->probability) : 0;
            draft.savings.push_back(branch.survival * cost.rough_token_time(onward));
            list_branches(draft.tokens.size());
        }
    }

    // Polls the position after the draft's last token, which is that of `branch`.
    const Poll& poll_branch(const Draft& draft, const Branch& branch) {
        std::vector<Token> backwards;
        for (auto at = static_cast<int>(draft.tokens.size()) - 1; at >= 0;) {
            backwards.push_back(draft.tokens[static_cast<std::size_t>(at)]);
            at = draft.parents[static_cast<std::size_t>(at)];
        }
        for (auto token = backwards.rbegin(); token != backwards.rend(); ++token) context_.push_unindexed(*token);
        State state = trail_[branch.row].state;
        advance(state, branch.is_favourite);
        if (polled_ == trail_.size()) trail_.emplace_back();
        Poll& record = trail_[polled_];
        ++polled_;
        poll(record, state, trail_[branch.row].path.then(branch.token));
        context_.pop_unindexed(backwards.size());
        return record;
    }

    // The context must end with the tokens of `path`.
    void poll(Poll& record, State& state, const Path& path) const {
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
        if (memory.uses(Source::history)) vote_runners_up(candidates, runners_up_, memory.runners_up_, hashes);
        describe(candidates, state, path);
        memory.mixer_.weigh(candidates, bias_);
        record.path = path;
        record.state = state;
        record.blend.reset();
        if (!network_scores_.empty()) blend(record);
    }

    void blend(Poll& record) const {
        const auto found = network_scores_.find(record.path.hash);
        if (found == network_scores_.end()) return;
        Blender::Blend& blended = record.blend.emplace();
        blended.candidates = record.candidates;
        Blender::add_candidates(blended.candidates, found->second);
        describe(blended.candidates, record.state, record.path);
        memory_->blender_.weigh(blended, found->second, record.path.length > 0);
    }

    void describe(Candidates& candidates, const State& state, const Path& path) const {
        note_traits(candidates, context_, state.context, output_from_);
        for (Candidates::Candidate& candidate : candidates.listed()) {
            candidate.kind = memory_->kind(candidate.token);
            if (noise_.temperature > 0) candidate.gumbel = gumbel(noise_.later(path.length), candidate.token);
        }
    }

    void advance(State& state, bool hit) const {
        state.context.follow(context_, context_.size() - 1, context_.end());
        state.history.follow(memory_->history_, memory_->history_.size(), context_.end());
        state.recent_hits = state.recent_hits << 1 | (hit ? 1 : 0);
    }

    Source source_of(const Candidates::Candidate& candidate, const State& state) const {
        if ((candidate.voters >> kContextCursor & 1) != 0 && region(state.context) == 0) return Source::prediction;
        if (candidate.network_leads || !candidate.voters) return Source::draft_model;
        const Predictor voter = candidate.best_voter;
        if (voter == kRunnerUp) return Source::history;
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
    Noise noise_;  // at the next real token
    RunnersUp runners_up_;
    std::unordered_map<std::uint64_t, NetworkScores> network_scores_;  // by the hash of a path
    Mixer::RequestBias bias_;
    Valuation valuation_;                             // kept for its buffers
    std::vector<Poll> trail_ = std::vector<Poll>(1);  // the latest guess's polls: its chain's, and then its branches'
    std::size_t polled_ = 0;                          // of those
    std::size_t chain_polls_ = 0;                     // that still hold, if the chain is right
};

}  // namespace echodraft
