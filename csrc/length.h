// The choice of how many drafted tokens to send: the length that is expected to save the most time.
//
// A pass always yields one token of its own, so an accepted draft token really buys the token after it. That is worth
// a whole pass if the token after is a surprise, and little if the next draft would have had it anyway.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "tokens.h"

namespace echodraft {

class CostCurve {
public:
    // cost[k] is the time of a pass that checks k drafted tokens.
    explicit CostCurve(std::vector<double> cost) : cost_(std::move(cost)) {
        const auto sound = [](double time) { return time > 0 && std::isfinite(time); };
        if (cost_.empty() || cost_.size() > kLongestDraft + 1 || !std::all_of(cost_.begin(), cost_.end(), sound)) {
            throw std::invalid_argument("cost must list 1 to 1,025 finite times above 0.");
        }
        cheapest_step_.assign(cost_.size(), std::numeric_limits<double>::infinity());
        for (std::size_t k = 0; k < cost_.size(); ++k) {
            for (std::size_t more = k + 1; more < cost_.size(); ++more) {
                const double step = (cost_[more] - cost_[k]) / static_cast<double>(more - k);
                cheapest_step_[k] = std::min(cheapest_step_[k], step);
            }
        }
        for (std::size_t bin = 0; bin <= kBins; ++bin) {
            const double root = static_cast<double>(bin) / kBins;
            double survival = 1, tokens = 0;
            token_time_[bin] = cost_[0];
            for (const double time : cost_) {
                tokens += survival;
                token_time_[bin] = std::min(token_time_[bin], time / tokens);
                if ((survival *= 1 - root * root) < 1e-9) break;
            }
        }
    }

    std::size_t longest() const { return cost_.size() - 1; }

    // The least time a token can take, in text whose tokens are each guessed with this chance.
    double token_time(double chance) const {
        return token_time_[static_cast<std::size_t>(std::sqrt(std::clamp(1 - chance, 0.0, 1.0)) * kBins + 0.5)];
    }

private:
    friend class LengthChoice;
    static constexpr std::size_t kBins = 64;

    std::vector<double> cost_;
    std::vector<double> cheapest_step_;  // the least cost a token of going on from each length to any longer one
    std::array<double, kBins + 1> token_time_;
};

// Takes the time that each token of a draft would save, and keeps the best length so far.
// It tries every length: kernels work in tiles, so four rows can cost less than three.
class LengthChoice {
public:
    explicit LengthChoice(const CostCurve& curve) : curve_(curve) {}

    // Whether a next token with this chance of being kept, or any after it, could still be worth its row.
    bool open(double survival) const {
        const double most = survival * curve_.cost_[0];
        return most > curve_.cheapest_step_[length_] && losses_ < kPatience * most;
    }

    // Call only for a token that open() allowed.
    void add(double saving) {
        losses_ = std::max(losses_ + curve_.cheapest_step_[length_] - saving, 0.0);
        saved_ += saving;
        const double gain = saved_ - (curve_.cost_[++length_] - curve_.cost_[0]);
        if (gain <= best_gain_) return;
        best_gain_ = gain;
        best_length_ = length_;
    }

    std::size_t best_length() const { return best_length_; }

private:
    static constexpr double kPatience = 0.2;  // looking further than this found no better drafts
    const CostCurve& curve_;
    double saved_ = 0, best_gain_ = 0;
    double losses_ = 0;  // of the latest tokens; a surprise further on could still make up for small ones
    std::size_t length_ = 0, best_length_ = 0;
};

}  // namespace echodraft
