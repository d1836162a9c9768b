// Turns candidates into probabilities, and learns online from the tokens that really came.
//
// Each bucket of votes has a tally of how often such votes were right. A candidate's score adds up its votes'
// log-odds under learned weights, plus learned offsets for the tokens involved. A softmax over the candidates and
// "none of them", trained on log loss, makes the scores calibrated probabilities.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "candidates.h"

namespace echodraft {

// Rough and quick, to 1%: the weights absorb the rest, and the result does not depend on the maths library.
inline float quick_log(float x) {
    const auto bits = std::bit_cast<std::int32_t>(x);
    const float fraction = static_cast<float>(bits & 0x7FFFFF) * 0x1p-23f;
    return 0.693147f * (static_cast<float>(bits) * 0x1p-23f - 127 + 0.3466f * fraction * (1 - fraction));
}

inline float quick_exp(float x) {
    const float power = std::clamp(x, -20.0f, 20.0f) * 1.442695f + 127;
    const float fraction = power - static_cast<float>(static_cast<int>(power));
    return std::bit_cast<float>(static_cast<std::int32_t>((power - 0.3401f * fraction * (1 - fraction)) * 0x1p23f));
}

// AdaGrad with a leak, so that a weight settles but never stops following the traffic.
struct Weight {
    float value = 0, energy = 0;

    void step(float gradient, float rate) {
        energy = energy * 0.9999f + gradient * gradient + 1e-9f;
        value += rate * gradient / std::sqrt(energy + 1.0f);
    }
};

class Mixer {
public:
    // What one request learns for itself alone, and quickly: whether this output is copying more or less than usual.
    struct RequestBias {
        std::array<float, kPredictors> offsets{};
    };

    // At first, a candidate is about as likely as its strongest vote says.
    Mixer() {
        best_.value = 0.65f;
        base_.value = -3.4f;
        for (Weight& weight : scales_) weight.value = 0.03f;
        scales_[kRunnerUp].value = kRunnerUpScale;
        gumbel_.value = 0.7f;
    }

    // Sets each candidate's probability.
    void weigh(Candidates& candidates, const RequestBias& bias) const {
        std::array<float, Candidates::kMostVotes> scores;
        std::fill_n(scores.begin(), candidates.candidate_count, 0.0f);
        for (Candidates::Vote& vote : candidates.cast_votes()) {
            const Tally& tally = tallies_[tally_index(vote)];
            const float right = tally.right + kPriorVotes * vote.prior + 1e-3f;
            const float wrong = tally.wrong + kPriorVotes * (1 - vote.prior) + 1e-3f;
            vote.evidence = std::max(quick_log(right / wrong) + kBaseLogOdds, 0.0f);
            scores[vote.candidate] += scales_[vote.predictor].value * vote.evidence + bias.offsets[vote.predictor];
            Candidates::Candidate& candidate = candidates.list[vote.candidate];
            if (vote.evidence > candidate.best_evidence) {
                candidate.best_evidence = vote.evidence;
                candidate.best_voter = vote.predictor;
            }
        }
        float shared = base_.value;
        for (const std::size_t offset : shared_offsets(candidates)) shared += offsets_[offset].value;
        float sum = 1;
        for (unsigned i = 0; i < candidates.candidate_count; ++i) {
            Candidates::Candidate& candidate = candidates.list[i];
            float score = scores[i] + shared + best_.value * candidate.best_evidence + gumbel_.value * candidate.gumbel;
            for (const std::size_t offset : own_offsets(candidates, candidate)) score += offsets_[offset].value;
            candidate.probability = quick_exp(score);
            sum += candidate.probability;
        }
        for (Candidates::Candidate& candidate : candidates.listed()) candidate.probability /= sum;
    }

    // Learns from candidates that have been weighed.
    void learn(Candidates& candidates, Token actual, RequestBias& bias) {
        const auto error = [actual](const Candidates::Candidate& candidate) {
            return (candidate.token == actual ? 1.0f : 0.0f) - candidate.probability;
        };
        for (const Candidates::Vote& vote : candidates.cast_votes()) {
            const Candidates::Candidate& candidate = candidates.list[vote.candidate];
            tallies_[tally_index(vote)].add(candidate.token == actual);
            scales_[vote.predictor].step(error(candidate) * vote.evidence, kScaleRate);
            float& offset = bias.offsets[vote.predictor];
            offset = offset * kBiasFading + kBiasRate * error(candidate);
        }
        float shared_error = 0, best_error = 0, gumbel_error = 0;
        for (const Candidates::Candidate& candidate : candidates.listed()) {
            shared_error += error(candidate);
            best_error += error(candidate) * candidate.best_evidence;
            gumbel_error += error(candidate) * candidate.gumbel;
            for (const std::size_t offset : own_offsets(candidates, candidate)) {
                offsets_[offset].step(error(candidate), kOffsetRate);
            }
        }
        for (const std::size_t offset : shared_offsets(candidates)) offsets_[offset].step(shared_error, kOffsetRate);
        base_.step(shared_error, kBaseRate);
        best_.step(best_error, kScaleRate);
        gumbel_.step(gumbel_error, kScaleRate);
    }

    // Ends practice. What was learned stays as a first guess, and gives way quickly where real traffic differs.
    void end_practice() {
        for (Weight& weight : offsets_) weight.energy = 0;
        for (Weight& weight : scales_) weight.energy = 0;
        for (Tally& tally : tallies_) {
            const float share = kPractisedVotes / std::max(tally.right + tally.wrong, kPractisedVotes);
            tally = {share * tally.right, share * tally.wrong};
        }
    }

private:
    static constexpr float kBaseLogOdds = 4;     // evidence counts from about a 2% probability upward
    static constexpr float kPriorVotes = 12.0f;  // how many real votes a prior counts as
    static constexpr float kTallyFading = 0.998f;
    static constexpr float kBiasFading = 0.99f;
    static constexpr float kScaleRate = 0.015f;
    static constexpr float kBiasRate = 0.03f;
    static constexpr float kOffsetRate = 0.22f;
    static constexpr float kRunnerUpScale = 0.25f;
    static constexpr float kBaseRate = 0.05f;
    static constexpr float kPractisedVotes = 40;  // the most that a tally counts as, once practice is over
    // Practice has no runners-up, so what it teaches must not hang on their votes.
    static constexpr std::uint32_t kPractised = (1u << kRunnerUp) - 1;
    static constexpr unsigned kOffsetBits = 17;

    struct Tally {
        float right = 0, wrong = 0;

        void add(bool hit) {
            right = right * kTallyFading + (hit ? 1.0f : 1e-9f);  // never 0: subnormals are slow
            wrong = wrong * kTallyFading + (hit ? 1e-9f : 1.0f);
        }
    };

    static std::size_t tally_index(const Candidates::Vote& vote) {
        return vote.predictor * Candidates::kBuckets + vote.bucket;
    }

    static std::size_t offset_index(std::uint64_t feature, std::uint32_t a, std::uint32_t b = 0) {
        const std::uint64_t key = (std::uint64_t{a} << 32 | b) + feature * 0x51ED270B7F4A7C15;
        return static_cast<std::size_t>((key * 0x9E3779B97F4A7C15) >> (64 - kOffsetBits));
    }

    static std::array<std::size_t, 2> shared_offsets(const Candidates& candidates) {
        return {offset_index(1, static_cast<std::uint32_t>(candidates.previous)),
                offset_index(2, candidates.recent_hits & 15)};
    }

    static std::array<std::size_t, 10> own_offsets(const Candidates& candidates,
                                                   const Candidates::Candidate& candidate) {
        const auto token = static_cast<std::uint32_t>(candidate.token);
        const unsigned families = candidate.voter_families(), kind = candidate.kind, nearness = candidate.nearness;
        const std::uint32_t practised = candidate.voters & kPractised;
        return {offset_index(3, token, candidate.familiarity > 0),
                offset_index(4, token, static_cast<std::uint32_t>(candidates.previous)),
                offset_index(5, token, static_cast<std::uint32_t>(candidates.expected)),  // what edits put for what
                offset_index(6, practised), offset_index(7, candidate.voters != practised, practised != 0),
                offset_index(8, nearness << 8 | candidates.adrift, families),
                // Kinds are few, so what is learned about them carries over to tokens never met before.
                offset_index(9, kind, candidates.previous_kind),
                offset_index(10, kind << 8 | candidates.previous_kind, families),
                offset_index(11, kind, candidate.familiarity),
                offset_index(12, kind, nearness << 8 | candidates.strength)};
    }

    std::vector<Tally> tallies_ = std::vector<Tally>(kPredictors * Candidates::kBuckets);
    std::vector<Weight> offsets_ = std::vector<Weight>(1 << kOffsetBits);
    std::array<Weight, kPredictors> scales_;
    Weight best_, base_, gumbel_;
};

}  // namespace echodraft
