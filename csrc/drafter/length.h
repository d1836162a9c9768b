// The choice of how many drafted tokens to send.
//
// However a run of guesses is split into passes, some pass ends at its first wrong guess, and from there on all splits
// are alike. So the best split is the one that is expected to get there soonest, which is a shortest path.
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

private:
    friend class LengthChoice;
    static constexpr std::size_t kBins = 64;

    // Whether a token could pay for its row as the next after `length`, if its chance of being kept is `survival`
    // and that of its pass being run at all is `reached`.
    bool may_pay(double survival, std::size_t length, double reached = 1) const {
        return survival * cost_[0] > reached * cheapest_step_[length];
    }

    // The least time a token can take, in text whose tokens are each guessed with this chance.
    double token_time(double chance, std::size_t limit) const {
        double best_time = cost_[0], best_tokens = 1, tokens = 1, survival = chance;
        for (std::size_t k = 0; k < limit && may_pay(survival, k); ++k, survival *= chance) {
            tokens += survival;
            if (cost_[k + 1] * best_tokens >= best_time * tokens) continue;
            best_time = cost_[k + 1];
            best_tokens = tokens;
        }
        return best_time / best_tokens;
    }

    double rough_token_time(double chance) const {
        return token_time_[static_cast<std::size_t>(std::sqrt(std::clamp(1 - chance, 0.0, 1.0)) * kBins + 0.5)];
    }

    std::vector<double> cost_;
    std::vector<double> cheapest_step_;  // the least cost a token of going on from each length to any longer one
    std::array<double, kBins + 1> token_time_;
};

// Takes the chance of each guess in a run, says when to stop guessing, and then values each token of the draft.
class LengthChoice {
public:
    void restart(const CostCurve& curve, std::size_t limit) {
        curve_ = &curve;
        limit_ = std::min(limit, curve.longest());
        reach_.assign(1, 1.0);
        losses_ = 0;
    }

    double survival() const { return reach_.back(); }

    // Returns whether this guess, or any after it, could be worth sending. The first that cannot ends the run.
    bool add(double chance) {
        const std::size_t length = reach_.size() - 1;
        if (length > 0) {
            const double worth = survival() * curve_->rough_token_time(chance);
            losses_ = std::max(losses_ + curve_->cheapest_step_[length - 1] - worth, 0.0);
        }
        last_chance_ = std::min(chance, kSurest);
        reach_.push_back(survival() * chance);
        return length < limit_ && curve_->may_pay(survival(), length) &&
               losses_ < kPatience * survival() * curve_->cost_[0];
    }

    // Lists the time that sending each token saves, before the cost of its row, and returns the best length.
    // It tries every length: kernels work in tiles, so four rows can cost less than three.
    std::size_t choose(std::vector<double>& savings) {
        const std::size_t length = reach_.size() - 2;
        if (length == 0) return 0;
        find_times_to_go();
        const std::vector<double>& cost = curve_->cost_;
        std::size_t best = 0;
        for (std::size_t k = 1; k <= length; ++k) {
            savings.push_back(to_go_[k] - to_go_[k + 1]);
            if (cost[k] + to_go_[k + 1] < cost[best] + to_go_[best + 1]) best = k;
        }
        return best;
    }

private:
    static constexpr double kPatience = 0.2;  // looking further than this found no better drafts
    static constexpr double kSurest = 0.9999;

    // Past the last guess, the text is taken to go on as predictably as that one.
    void find_times_to_go() {
        const std::size_t last = reach_.size() - 2;
        const double onward = curve_->token_time(last_chance_, limit_) / (1 - last_chance_);
        reach_.pop_back();
        to_go_.resize(last);
        const auto look_past = [&] { to_go_.push_back(reach_.emplace_back(reach_.back() * last_chance_) * onward); };
        to_go_.push_back(reach_.back() * onward);
        look_past();
        for (std::size_t at = last - 1; at > 0; --at) {
            const double here = reach_[at];
            double best = here * curve_->cost_[0] + to_go_[at + 1];
            for (std::size_t k = 1; k <= limit_ && curve_->may_pay(reach_[at + k], k - 1, here); ++k) {
                if (at + k + 1 == to_go_.size()) look_past();
                best = std::min(best, here * curve_->cost_[k] + to_go_[at + k + 1]);
            }
            to_go_[at] = best;
        }
    }

    const CostCurve* curve_ = nullptr;
    std::size_t limit_ = 0;
    std::vector<double> reach_;  // the chance that the first so many guesses are right
    std::vector<double> to_go_;  // from there, the expected time to the first wrong guess, times that chance
    double last_chance_ = 0;
    double losses_ = 0;  // of the latest tokens; a surprise further on could still make up for small ones
};

}  // namespace echodraft
