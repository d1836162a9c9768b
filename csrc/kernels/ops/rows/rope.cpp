#include "ops/rows/rope.h"

#include <cmath>
#include <numeric>

#include "portable_math.h"

namespace echodraft::kernels {
namespace {

// Returns how far a pair keeps its unscaled frequency.
double unscaled_share(const RopeSettings& rope, size_t pair) {
    if (rope.yarn == 0) return 0;
    const auto pairs = static_cast<double>(rope.pairs);
    const auto pair_that_turns = [&](double times) {
        return pairs * portable::log(rope.original_context / (times * 2 * portable::kPi)) / portable::log(rope.base);
    };
    double low = pair_that_turns(rope.many_turns), high = pair_that_turns(rope.few_turns);
    if (rope.whole_pairs) {
        low = std::floor(low);
        high = std::ceil(high);
    }
    low = std::max(low, 0.);
    high = std::min(high, 2 * pairs - 1);
    const double along = (static_cast<double>(pair) - low) / std::max(0.001, high - low);
    return (1 - std::clamp(along, 0., 1.)) * rope.yarn;
}

size_t axis_of(const RopeSettings& rope, size_t pair) {
    const int64_t period = std::accumulate(rope.sections.begin(), rope.sections.end(), int64_t{0});
    if (period <= 0) return 0;
    int64_t place = static_cast<int64_t>(pair) % period;
    if (rope.interleaved) {
        const auto axis = static_cast<size_t>(place % 3);
        return place / 3 < rope.sections[axis] ? axis : 3;
    }
    size_t axis = 0;
    while (axis < 3 && place >= rope.sections[axis]) {
        place -= rope.sections[axis];
        ++axis;
    }
    return axis;
}

}  // namespace

RopeTable::RopeTable(const RopeSettings& rope)
    : settings(rope), magnitude_(rope.magnitude), table_(2 * rope.tokens * rope.pairs) {
    if (rope.yarn != 0) magnitude_ *= 1 - 0.1 * portable::log(rope.scale);
    const double ratio = portable::exp(-portable::log(rope.base) / static_cast<double>(rope.pairs));
    double frequency = 1;
    for (size_t pair = 0; pair < rope.pairs; ++pair, frequency *= ratio) {
        const double share = unscaled_share(rope, pair), divisor = rope.divisors ? rope.divisors[pair] : 1;
        frequencies_.push_back(frequency / divisor * (rope.scale * (1 - share) + share));
        axes_.push_back(axis_of(rope, pair));
    }
}

void RopeTable::fill() {
    for (size_t token = 0; token < settings.tokens; ++token) {
        float* row = &table_[2 * token * settings.pairs];
        for (size_t pair = 0; pair < settings.pairs; ++pair) {
            const int32_t position = settings.positions[axes_[pair] * settings.tokens + token];
            const portable::Angle angle = portable::angle(position * frequencies_[pair]);
            row[pair] = static_cast<float>(angle.cosine * magnitude_);
            row[settings.pairs + pair] = static_cast<float>(angle.sine * magnitude_);
        }
    }
}

}  // namespace echodraft::kernels
