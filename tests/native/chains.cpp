// The small ops against libm in doubles, each instruction set against the scalar one, and fused jobs against plain
// ones.
#include <bit>
#include <cmath>
#include <functional>

#include "checks.h"
#include "ops/rows/activation.h"
#include "ops/rows/arithmetic.h"
#include "ops/rows/copying.h"
#include "ops/rows/norm.h"
#include "ops/rows/rope.h"
#include "weights.h"

namespace {

const RowMath& kScalar = scalar::kKernels.rows;

bool is_near(double found, double right) { return std::fabs(found - right) <= 2e-6 * (std::fabs(right) + 0.2); }

void expect_near(const char* name, const std::vector<float>& numbers, const std::function<void(float*)>& ours,
                 const std::function<double(double)>& right) {
    std::vector<float> found = numbers;
    ours(found.data());
    const auto agrees = [&](float result, float number) { return is_near(result, right(number)); };
    expect(std::ranges::equal(found, numbers, agrees), "is not the function", "scalar", name);
}

void test_functions(const std::vector<float>& numbers) {
    const size_t count = numbers.size();
    const auto activation = [&](const char* name, Activation kind, const std::function<double(double)>& right) {
        expect_near(
            name, numbers, [&](float* row) { kScalar.activate(kind, row, count); }, right);
    };
    const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
    activation("sigmoid", Activation::kSigmoid, sigmoid);
    activation("silu", Activation::kSilu, [&](double x) { return x * sigmoid(x); });
    activation("relu", Activation::kRelu, [](double x) { return std::max(x, 0.); });
    activation("tanh", Activation::kTanh, [](double x) { return std::tanh(x); });
    activation("exp", Activation::kExp, [](double x) { return std::exp(x); });
    activation("softplus", Activation::kSoftplus, [](double x) { return std::log1p(std::exp(x)); });
    activation("gelu", Activation::kGelu,
               [](double x) { return x / 2 * (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x))); });

    double sum = 0, squares = 0, exponentials = 0;
    for (const double x : numbers) {
        sum += x;
        squares += x * x;
        exponentials += std::exp(x);
    }
    const double length = static_cast<double>(count), mean = sum / length;
    const auto norm = [&](const char* name, Norm kind, double centre, double size) {
        expect_near(
            name, numbers, [&](float* row) { kScalar.normalise(kind, .25f, row, count); },
            [&](double x) { return (x - centre) / size; });
    };
    norm("RMS norm", Norm::kRms, 0, std::sqrt(squares / length + .25));
    norm("layer norm", Norm::kLayer, mean, std::sqrt(squares / length - mean * mean + .25));
    norm("L2 norm", Norm::kL2, 0, std::max(std::sqrt(squares), .25));
    expect_near(
        "softmax", numbers, [&](float* row) { kScalar.softmax(row, count); },
        [&](double x) { return std::exp(x) / exponentials; });
}

float from_half(uint32_t bits) {
    const auto half = static_cast<uint16_t>(bits);
    return scalar::weight(Type::F16, reinterpret_cast<const uint8_t*>(&half), 0);
}

Rows rows_in(const std::vector<float>& numbers, size_t width) {
    return Rows::matrix(numbers.data(), numbers.size() / width, width * sizeof(float));
}

// A norm, two products, a GLU, RoPE and a residual.
struct Layer {
    std::unique_ptr<RowOp> norm() const { return std::make_unique<Normalise>(gate.columns, Norm::kRms, 1e-5f); }
    std::unique_ptr<RowOp> rope() const { return std::make_unique<Rope>(head, width / head, 0, neighbours, table); }
    std::unique_ptr<RowOp> add() const {
        return std::make_unique<Combine>(width, Arithmetic::kAdd, rows_in(residual, width), false);
    }

    MatmulCase gate, up;
    size_t width, head;
    bool neighbours;
    RopeTable table;
    std::vector<float> residual;
};

std::vector<float> run_alone(std::vector<float> numbers, size_t width, std::unique_ptr<RowOp> op, size_t threads) {
    Chain chain;
    chain.add(std::make_unique<Load>(width, rows_in(numbers, width)));
    chain.add(std::move(op));
    chain.add(std::make_unique<Store>(width, rows_in(numbers, width)));
    ChainJob job(kScalar, std::move(chain), numbers.size(), threads);
    run_job(job, threads);
    return numbers;
}

std::vector<float> run_apart(const Layer& layer, size_t threads) {
    MatmulCase gate = layer.gate, up = layer.up;
    gate.inputs = up.inputs = run_alone(gate.inputs, gate.columns, layer.norm(), threads);
    const std::vector<float> ups = up.run(scalar::kKernels, 1);
    std::vector<float> numbers =
        run_alone(gate.run(scalar::kKernels, 1), layer.width,
                  std::make_unique<Gate>(layer.width, Glu{}, rows_in(ups, layer.width)), threads);
    numbers = run_alone(numbers, layer.width, layer.rope(), threads);
    return run_alone(numbers, layer.width, layer.add(), threads);
}

std::vector<float> run_fused(const Layer& layer, const Kernels& kernels, size_t threads, const Tuning& tuning) {
    const size_t columns = layer.gate.columns;
    std::vector<float> result(layer.residual.size());
    PackedWeights packed;
    const auto matrix_of = [&](const MatmulCase& test) {
        Packing packing;
        const Matrix matrix = packed.find({test.type, test.weights.data(), columns, layer.width, 1, false}, packing);
        run_job(packing, 1);
        return matrix;
    };
    const auto prologue = std::make_shared<Chain>();
    prologue->add(std::make_unique<Load>(columns, rows_in(layer.gate.inputs, columns)));
    prologue->add(layer.norm());
    std::vector<Matmul::Output> outputs(1);
    outputs[0].matrix = matrix_of(layer.gate);
    outputs[0].gating = Matmul::Gating{{}, matrix_of(layer.up), {}, Glu{}};
    outputs[0].epilogue.add(layer.rope());
    outputs[0].epilogue.add(layer.add());
    outputs[0].epilogue.add(std::make_unique<Store>(layer.width, rows_in(result, layer.width)));
    const auto routes = std::make_shared<Routes>(Routing{Rows::matrix(nullptr, result.size() / layer.width, 0)});
    Matmul job(kernels, {prologue, columns}, routes, std::move(outputs), threads);
    for (int pass = 0; pass < 2; ++pass) {  // a plan's jobs run again and again
        std::ranges::fill(result, 0.f);
        job.bind(tuning);
        run_job(job, threads);
    }
    return result;
}

}  // namespace

void test_row_math(Random& random) {
    const size_t count = pick<size_t>(random, {1, 2, 31, 64, 203});
    const std::vector<float> others = random_floats(random, count);
    std::vector<float> numbers = random_floats(random, count);
    const float size = pick(random, {1e-6f, 1.f, 6.f, 30.f});
    for (float& number : numbers) number *= size;
    test_functions(numbers);
    numbers[0] = pick(random, {0.f, -0.f, 1e5f, -200.f, 3e-8f});
    for (const Kernels* kernels : supported_kernels().subspan(1)) {
        expect(run_row_math(kernels->rows, numbers, others) == run_row_math(kScalar, numbers, others),
               "the row math differs from the reference", kernels->name, "f32");
    }
}

// Every half, and the floats at and around the midpoint between it and the next.
void test_halves() {
    constexpr uint32_t kInfinite = 0x7C00;
    std::vector<float> numbers = {INFINITY, -1e30f, NAN};
    std::vector<uint32_t> right = {kInfinite, 0x8000 | kInfinite, 0x7E00};
    for (uint32_t half = 0; half < kInfinite; ++half) {
        const float low = from_half(half), high = half + 1 < kInfinite ? from_half(half + 1) : 65536.f;
        const float middle = (low + high) / 2;
        numbers.insert(numbers.end(), {-low, std::nextafter(middle, low), middle, std::nextafter(middle, high)});
        right.insert(right.end(), {0x8000 | half, half, half + half % 2, half + 1});
    }
    for (const Kernels* kernels : supported_kernels()) {
        std::vector<uint16_t> halves(numbers.size());
        kernels->rows.to_halves(numbers.data(), halves.data(), numbers.size());
        expect(std::ranges::equal(halves, right), "is not the nearest half", kernels->name, "f16");
    }
}

void test_rope_table(Random& random) {
    const auto position = static_cast<int32_t>(random() % 1'000'000);
    const float base = pick(random, {1e4f, 5e5f, 1e7f});
    const size_t pairs = pick<size_t>(random, {1, 32, 64});
    RopeTable table({.pairs = pairs, .tokens = 1, .positions = &position, .base = base});
    table.fill();
    for (size_t pair = 0; pair < pairs; ++pair) {
        const double angle = position * std::pow(double{base}, -static_cast<double>(pair) / static_cast<double>(pairs));
        expect(is_near(table.cosines(0)[pair], std::cos(angle)) && is_near(table.sines(0)[pair], std::sin(angle)),
               "is not the angle", "scalar", "RoPE");
    }
}

void test_fusing(Random& random) {
    const size_t rows = pick<size_t>(random, {1, 3, 26}), head = pick<size_t>(random, {16, 64, 80});
    const size_t width = head * pick<size_t>(random, {1, rows == 1 ? 9u : 2u}), columns = rows == 1 ? 768 : 256;
    // Types that share an input.
    const auto [gate, up] = pick(random, {std::pair(Type::Q4_K, Type::Q6_K), std::pair(Type::Q3_K, Type::Q5_K),
                                          std::pair(Type::Q8_0, Type::IQ4_NL), std::pair(Type::F16, Type::F32)});
    std::vector<int32_t> positions(rows);
    for (int32_t& position : positions) position = static_cast<int32_t>(random() % 5000);
    Layer layer{MatmulCase(random, gate, columns, width, rows, 1),
                MatmulCase(random, up, columns, width, rows, 1),
                width,
                head,
                random() % 2 == 0,
                RopeTable({.pairs = head / 2, .tokens = rows, .positions = positions.data(), .base = 1e4f}),
                random_floats(random, rows * width)};
    layer.table.fill();
    const std::vector<float> expected = run_apart(layer, workers(random));
    for (const Kernels* kernels : supported_kernels().subspan(1)) {
        expect(run_fused(layer, *kernels, workers(random), any_tuning(random)) == expected, "fusing changes bits",
               kernels->name, format(gate).name);
    }
}
