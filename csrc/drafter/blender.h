// Blends what a draft head or a draft model expects with what the mixer does.
//
// The mixer never hears of the network, so its probabilities stay true at the many places where the network does not
// run. Where it does, a second softmax over the candidates of both, and "none of them", weighs their two log-odds.
// It has few weights, and so adapts to a network within a few dozen tokens.
#pragma once

#include <optional>

#include "mixer.h"
#include "noise.h"
#include "top_tokens.h"

namespace echodraft {

// A network's probabilities for one place: of its likeliest tokens, in that order, and then of the mixer's candidates.
class NetworkScores {
public:
    static constexpr std::size_t kTop = 24;  // enough to have any token that the sampler's noise is likely to lift

    // The logits are those of `tokens` or, if there are none, of the whole vocabulary.
    NetworkScores(std::span<const float> logits, Tokens tokens, std::span<const Candidates::Candidate> others,
                  const Noise& noise) {
        for (const ScoredToken& each : top_tokens_of<kTop>(logits, tokens)) {
            if (each.token != kNoToken) known_.push_back(each);
        }
        if (known_.empty()) return;
        const float highest = known_[0].score;
        for (const Candidates::Candidate& other : others) {
            const std::size_t column =
                tokens.empty() ? static_cast<std::size_t>(other.token) : find(tokens, other.token);
            const bool is_scored = column < logits.size() && std::isfinite(logits[column]);
            if (is_scored && !probability_of(other.token)) known_.push_back({other.token, logits[column]});
        }
        float rest = total_of(logits, highest);
        for (const ScoredToken& each : known_) rest -= quick_exp(each.score - highest);
        float total = std::max(rest, 0.0f);
        for (ScoredToken& each : known_) {
            if (noise.temperature > 0) each.score += noise.temperature * (noise.gumbel(each.token) - Noise::kMean);
        }
        std::ranges::sort(known_, std::greater{}, &ScoredToken::score);
        const float lifted = known_[0].score;
        total *= quick_exp(highest - lifted);
        for (ScoredToken& each : known_) {
            each.score = std::exp(each.score - lifted);
            total += each.score;
        }
        for (ScoredToken& each : known_) each.score /= total;
    }

    std::span<const ScoredToken> known() const { return known_; }

    // Nothing if the network has not scored the token.
    std::optional<float> probability_of(Token token) const {
        const auto found = std::ranges::find(known_, token, &ScoredToken::token);
        return found == known_.end() ? std::nullopt : std::optional(found->score);
    }

private:
    static std::size_t find(Tokens tokens, Token token) {
        return find_token(tokens.data(), 0, static_cast<std::uint32_t>(tokens.size()), token);
    }

    // Only blocks with a logit that matters are summed.
    static float total_of(std::span<const float> logits, float highest) {
        constexpr std::size_t kBlock = 16;
        const float least = highest - 9;
        float total = 0;
        for (std::size_t start = 0; start < logits.size(); start += kBlock) {
            const auto block = logits.subspan(start, std::min(kBlock, logits.size() - start));
            int matters = 0;
            for (const float logit : block) matters |= -(logit > least);
            if (!matters) continue;
            for (const float logit : block) {
                if (logit > least && logit <= highest) total += quick_exp(logit - highest);
            }
        }
        return total;
    }

    std::vector<ScoredToken> known_;
};

class Blender {
public:
    enum FeatureName {
        kConstant,
        kNetwork,      // the log-odds of its probability, against that of no candidate
        kNetworkSure,  // the part of them above 0
        kMixer,        // likewise, for the mixer's
        kMixerLikely,
        kMixerSure,
        kVoted,
        kUnscored,  // the network's short list lacks the token
        kFamiliar,
        kGumbel,
        kDeep,  // after a guessed token, a head works from its own hidden state and not from the model's
        kDeepNetwork,
        kFeatures
    };
    using Features = std::array<float, kFeatures>;

    struct Blend {
        Candidates candidates;
        std::array<Features, Candidates::kMostCandidates> features;
    };

    // At first the network is mostly believed, unless the mixer is sure.
    Blender() {
        constexpr Features kFirstWeights{0.5f, 0.8f, 0.f, 0.2f, 0.25f, 0.5f, 0.f, 1.8f, 0.3f, -0.15f, 0.f, 0.f};
        for (std::size_t i = 0; i < kFeatures; ++i) weights_[i].value = kFirstWeights[i];
    }

    // Adds the network's likeliest tokens to weighed candidates. Their traits must be noted before `weigh`.
    static void add_candidates(Candidates& candidates, const NetworkScores& scores) {
        const auto known = scores.known();
        for (const ScoredToken& each : known.first(std::min<std::size_t>(known.size(), Candidates::kOfNetwork))) {
            candidates.add(each.token);
        }
    }

    void weigh(Blend& blend, const NetworkScores& scores, bool is_deep) const {
        constexpr float kFloor = 1e-3f, kLeastOdds = -5;
        const auto listed = blend.candidates.listed();
        float network_none = 1, mixer_none = 1;
        for (const Candidates::Candidate& candidate : listed) {
            network_none -= scores.probability_of(candidate.token).value_or(0);
            mixer_none -= candidate.probability;
        }
        const auto log_odds = [](float probability, float none) {
            return quick_log((probability + kFloor) / (std::max(none, 0.0f) + kFloor));
        };
        float sum = 1;
        for (std::size_t i = 0; i < listed.size(); ++i) {
            Candidates::Candidate& candidate = listed[i];
            const std::optional<float> probability = scores.probability_of(candidate.token);
            const float network = log_odds(probability.value_or(0), network_none);
            const float mixer =
                candidate.voters ? std::max(log_odds(candidate.probability, mixer_none), kLeastOdds) : kLeastOdds;
            candidate.network_leads = probability.value_or(0) > candidate.probability;
            Features& features = blend.features[i];
            features[kConstant] = 1;
            features[kNetwork] = network;
            features[kNetworkSure] = std::max(network, 0.0f);
            features[kMixer] = mixer;
            features[kMixerLikely] = std::max(mixer + 2, 0.0f);
            features[kMixerSure] = std::max(mixer, 0.0f);
            features[kVoted] = candidate.voters ? 1 : 0;
            features[kUnscored] = probability ? 0 : 1;
            features[kFamiliar] = candidate.familiarity ? 1 : 0;
            features[kGumbel] = candidate.gumbel;
            features[kDeep] = is_deep ? 1 : 0;
            features[kDeepNetwork] = is_deep ? network : 0;
            float score = 0;
            for (std::size_t f = 0; f < kFeatures; ++f) score += weights_[f].value * features[f];
            candidate.probability = quick_exp(score);
            sum += candidate.probability;
        }
        for (Candidates::Candidate& candidate : listed) candidate.probability /= sum;
    }

    void learn(Blend& blend, Token actual) {
        constexpr float kRate = 0.12f;
        Features gradient{};
        const auto listed = blend.candidates.listed();
        for (std::size_t i = 0; i < listed.size(); ++i) {
            const float error = (listed[i].token == actual ? 1.0f : 0.0f) - listed[i].probability;
            for (std::size_t f = 0; f < kFeatures; ++f) gradient[f] += error * blend.features[i][f];
        }
        for (std::size_t f = 0; f < kFeatures; ++f) weights_[f].step(gradient[f], kRate);
    }

private:
    std::array<Weight, kFeatures> weights_;
};

}  // namespace echodraft
