// Functions for tables that are made once, such as RoPE's. Each platform's libm rounds them in its own way, and these
// use only sums, products and quotients. They are good to about fourteen digits.
#pragma once

namespace echodraft::kernels::portable {

constexpr double kPi = 3.14159265358979323846, kLn2 = 0.69314718055994530942;

double exp(double x);
double log(double x);

struct Angle {
    double cosine, sine;
};
Angle angle(double radians);

}  // namespace echodraft::kernels::portable
