// How much time each guessed token is expected to save.
//
// However a run of guesses is split into passes, some pass ends at its first wrong guess, and from there on all splits
// are alike. So the best split is the one that is expected to get there soonest, which is a shortest path. A token's
// saving is how much shorter that path gets if the present pass carries it.
#pragma once

#include "cost_curve.h"

namespace echodraft {

// Takes the probability of each guess in a run, says when to stop guessing, and then values each token of the draft.
class Valuation {
public:
    void restart(const CostCurve& curve, std::size_t limit) {
        curve_ = &curve;
        limit_ = std::min(limit, curve.longest());
        reach_.assign(1, 1.0);
        losses_ = 0;
    }

    double survival() const { return reach_.back(); }

    // Returns whether this guess, or any after it, could be worth sending. The first that cannot ends the run.
    bool add(double probability) {
        const std::size_t length = reach_.size() - 1;
        if (length > 0) {
            const double worth = survival() * curve_->rough_token_time(probability);
            losses_ = std::max(losses_ + curve_->cheapest_step_[length - 1] - worth, 0.0);
        }
        last_probability_ = std::min(probability, kSurest);
        reach_.push_back(survival() * probability);
        return length < limit_ && curve_->may_pay(survival(), length) &&
               losses_ < kPatience * survival() * curve_->cost_[0];
    }

    // Lists the time that sending each token saves, before the cost of its row.
    void list_savings(std::vector<double>& savings) {
        const std::size_t length = reach_.size() - 2;
        if (length == 0) return;
        find_times_to_go();
        for (std::size_t k = 1; k <= length; ++k) savings.push_back(to_go_[k] - to_go_[k + 1]);
    }

private:
    static constexpr double kPatience = 0.2;  // looking further than this found no better drafts
    static constexpr double kSurest = 0.9999;

    // Past the last guess, the text is taken to go on as predictably as that one.
    void find_times_to_go() {
        const std::size_t last = reach_.size() - 2;
        const double onward = curve_->token_time(last_probability_, limit_) / (1 - last_probability_);
        reach_.pop_back();
        to_go_.resize(last);
        const auto look_past = [&] {
            reach_.push_back(reach_.back() * last_probability_);
            to_go_.push_back(reach_.back() * onward);
        };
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
    std::vector<double> reach_;  // the probability that the first so many guesses are right
    std::vector<double> to_go_;  // from there, the expected time to the first wrong guess, times that probability
    double last_probability_ = 0;
    double losses_ = 0;  // of the latest tokens; a surprise further on could still make up for small ones
};

}  // namespace echodraft
