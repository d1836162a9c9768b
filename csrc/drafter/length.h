// The one choice of how many drafted tokens to send, for a request alone or for all the requests of a pass.
//
// Rows are handed out one at a time, each to the likeliest token that is left, and the number of rows with the most
//     gain = savings of the tokens - time of their rows - expected time of rollbacks - caution
// is kept. Every number is tried: kernels may work in tiles, so that four rows cost less than three.
//
// Caution keeps a request from ending up slower than plain decoding. If its rows cost `price` passes and its earlier
// drafts have saved `passes_ahead` passes, it needs price - passes_ahead accepted tokens to stay ahead, and half of the
// expected shortfall is taken off the gain. Say that one token has a probability of 0.47 and its row costs 0.4. With
// nothing saved the gain is 0.47 - 0.4 - 0.5 * 0.53 * 0.4 < 0, so it is not sent. With 0.4 or more saved it is 0.07.
#pragma once

#include "cost_curve.h"

namespace echodraft {

// One request's guess. Its survivals only fall, so it sends its first tokens. Caution takes them for a chain.
struct Offer {
    std::span<const double> survival, savings;
    std::size_t length = 0;  // the result
    std::size_t tried = 0;

    double next_survival() const { return tried < survival.size() ? survival[tried] : -1; }

    // The probability that the latest token tried is the first to be rejected.
    double first_rejection() const { return (tried > 1 ? survival[tried - 2] : 1) - survival[tried - 1]; }

    double expected_shortfall(double needed) const {
        double sum = 0;
        for (std::size_t place = 0; place < tried && static_cast<double>(place) < needed; ++place) {
            sum += (1 - survival[place]) * std::min(needed - static_cast<double>(place), 1.0);
        }
        return sum;
    }
};

inline constexpr double kNoCaution = std::numeric_limits<double>::infinity();  // as `passes_ahead`

// If the model `rewinds`, a rejection costs nothing more. If not, the request feeds its kept tokens again.
inline void choose_lengths(std::span<Offer> offers, const CostCurve& curve, bool rewinds, double passes_ahead) {
    constexpr double kCaution = 0.5;
    const std::vector<double>& times = curve.times();
    double savings = 0, best_gain = 0;
    for (std::size_t rows = 1; rows < times.size() && !offers.empty(); ++rows) {
        Offer& offer = *std::ranges::max_element(offers, {}, &Offer::next_survival);
        if (offer.next_survival() < 0) break;
        savings += offer.savings[offer.tried];
        ++offer.tried;
        if (!rewinds) savings -= offer.first_rejection() * (times[offer.tried] - times[0]);
        const double price = times[rows] - times[0];
        double gain = savings - price;
        if (gain > best_gain) gain -= kCaution * offer.expected_shortfall(price - std::max(passes_ahead, 0.0));
        if (gain <= best_gain) continue;
        best_gain = gain;
        for (Offer& each : offers) each.length = each.tried;
    }
}

}  // namespace echodraft
