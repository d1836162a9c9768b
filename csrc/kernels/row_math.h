// The arithmetic between a layer's products. simd/row_math.h has its one definition.
#pragma once

#include "formats.h"

namespace echodraft::kernels {

enum class Arithmetic { kAdd, kSubtract, kMultiply, kDivide };
enum class Activation { kSilu, kGelu, kRelu, kSigmoid, kTanh, kSoftplus, kExp };
enum class Norm { kRms, kLayer, kL2 };

// A gated linear unit: activation(gate) * up.
struct Glu {
    Activation activation = Activation::kSilu;
    // In gpt-oss's variant both are clamped to `limit`, the sigmoid is steeper by `slope`, and 1 is added to up.
    bool clamped = false;
    float slope = 1, limit = 0;
};

// Each works in place on `numbers`.
struct RowMath {
    void (*combine)(Arithmetic, float* numbers, const float* others, size_t count);
    void (*combine_with_one)(Arithmetic, float* numbers, float other, size_t count);
    void (*activate)(Activation, float* numbers, size_t count);
    void (*gate)(const Glu&, float* numbers, const float* ups, size_t count);
    void (*normalise)(Norm, float epsilon, float* numbers, size_t count);
    void (*softmax)(float* numbers, size_t count);
    // Turns each pair by its angle. A pair is two neighbours, or else two numbers that are `pairs` apart.
    void (*rotate)(bool neighbours, float* numbers, const float* cosines, const float* sines, size_t pairs);
    void (*to_halves)(const float* numbers, uint16_t* halves, size_t count);
};

}  // namespace echodraft::kernels
