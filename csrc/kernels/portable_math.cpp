#include "portable_math.h"

#include <algorithm>
#include <cmath>

// floor, frexp and ldexp do not round, so they are the same everywhere.
namespace echodraft::kernels::portable {

double exp(double x) {
    if (std::isnan(x)) return x;
    x = std::clamp(x, -1000., 1000.);
    const double doublings = std::floor(x / kLn2 + .5), rest = x - doublings * kLn2;
    double series = 1;
    for (int term = 14; term > 0; --term) series = 1 + series * rest / term;
    return std::ldexp(series, static_cast<int>(doublings));
}

double log(double x) {
    if (!(x > 0)) return x == 0 ? -INFINITY : NAN;
    if (std::isinf(x)) return x;
    int doublings = 0;
    const double fraction = std::frexp(x, &doublings), s = (fraction - 1) / (fraction + 1);
    double series = 0;
    for (int power = 33; power > 0; power -= 2) series = series * s * s + 2. / power;
    return doublings * kLn2 + s * series;
}

Angle angle(double radians) {
    const double turns = radians / (2 * kPi), quarter = (turns - std::floor(turns + .5)) * (kPi / 2);
    double cosine = 1, sine = 1;
    _Pragma("GCC unroll 8") for (int term = 16; term > 0; term -= 2) {
        cosine = 1 - cosine * (quarter * quarter * (1. / (term * (term - 1))));
        sine = 1 - sine * (quarter * quarter * (1. / (term * (term + 1))));
    }
    const auto doubled = [](Angle a) { return Angle{a.cosine * a.cosine - a.sine * a.sine, 2 * a.cosine * a.sine}; };
    return doubled(doubled({cosine, sine * quarter}));
}

}  // namespace echodraft::kernels::portable
