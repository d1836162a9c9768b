// What a pass costs for each number of drafted tokens, with the bounds that tell when to stop guessing.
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
            token_time_[bin] = token_time(1 - root * root, longest());
        }
    }

    std::size_t longest() const { return cost_.size() - 1; }
    const std::vector<double>& times() const { return cost_; }

    // Whether a token could pay for its row as the next after `length`, if its probability of being kept is `survival`
    // and that of its pass being run at all is `reached`.
    bool may_pay(double survival, std::size_t length, double reached = 1) const {
        return survival * cost_[0] > reached * cheapest_step_[length];
    }

    // The least time a token can take, in text whose tokens are each guessed with this probability.
    double rough_token_time(double probability) const {
        return token_time_[static_cast<std::size_t>(std::sqrt(std::clamp(1 - probability, 0.0, 1.0)) * kBins + 0.5)];
    }

private:
    friend class Valuation;
    static constexpr std::size_t kBins = 64;

    double token_time(double probability, std::size_t limit) const {
        double best_time = cost_[0], best_tokens = 1, tokens = 1, survival = probability;
        for (std::size_t k = 0; k < limit && may_pay(survival, k); ++k, survival *= probability) {
            tokens += survival;
            if (cost_[k + 1] * best_tokens >= best_time * tokens) continue;
            best_time = cost_[k + 1];
            best_tokens = tokens;
        }
        return best_time / best_tokens;
    }

    std::vector<double> cost_;
    std::vector<double> cheapest_step_;  // the least cost a token of going on from each length to any longer one
    std::array<double, kBins + 1> token_time_;
};

}  // namespace echodraft
