#include "ggml/links.h"

#include "ggml/tensors.h"
#include "ops/rows/activation.h"
#include "ops/rows/arithmetic.h"
#include "ops/rows/copying.h"
#include "ops/rows/norm.h"
#include "ops/rows/router.h"

namespace echodraft::kernels {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;

// The node for which a link is being made.
struct Site {
    Planner& planner;
    const Tensor& node;
    const Tensor* tail;
    size_t width;  // of the node's rows
};

template <class Kind, class... Arguments>
std::optional<Link> unary_link(const Site& at, const Arguments&... arguments) {
    return Link{at.node.src[0], std::make_unique<Kind>(at.width, arguments...)};
}

template <Arithmetic Kind>
std::optional<Link> combine(const Site& at) {
    const Tensor *input = at.node.src[0], *other = at.node.src[1];
    constexpr bool kCommutes = Kind == Arithmetic::kAdd || Kind == Arithmetic::kMultiply;
    if (kCommutes && other->root() == at.tail && same_shape(*input, *other)) std::swap(input, other);
    if (!has_float_rows(other)) return {};
    Rows rows = rows_of(*other);
    for (int axis = 0; axis < 4; ++axis) {
        if (other->ne[axis] == at.node.ne[axis]) continue;
        if (other->ne[axis] != 1) return {};
        if (axis == 0) continue;
        rows.counts[axis - 1] = at.node.size(axis);
        rows.strides[axis - 1] = 0;
    }
    return Link{input, std::make_unique<Combine>(at.width, Kind, rows, other->size(0) != at.width), {other}};
}

template <class Kind>
std::optional<Link> with_two_parameters(const Site& at) {
    return unary_link<Kind>(at, float_parameter(at.node, 0), float_parameter(at.node, 1));
}

template <Norm Kind>
std::optional<Link> normalise(const Site& at) {
    return unary_link<Normalise>(at, Kind, float_parameter(at.node, 0));
}

std::optional<Link> activate(const Site& at) {
    constexpr std::pair<std::string_view, Activation> kActivations[] = {
        {"SILU", Activation::kSilu}, {"GELU", Activation::kGelu},         {"SIGMOID", Activation::kSigmoid},
        {"TANH", Activation::kTanh}, {"SOFTPLUS", Activation::kSoftplus}, {"RELU", Activation::kRelu}};
    for (const auto& [name, activation] : kActivations) {
        if (name == api.op_desc(&at.node)) return unary_link<Activate>(at, activation);
    }
    return {};
}

// With one source, the gates and the ups are the halves of its rows.
std::optional<Link> gate(const Site& at) {
    const Tensor *gates = at.node.src[0], *ups = at.node.src[1] ? at.node.src[1] : gates;
    const std::optional<Glu> glu = glu_of(at.node);
    if (!glu || !has_float_rows(ups)) return {};
    const bool halves = !at.node.src[1], swapped = at.node.op_params[1] != 0;
    Rows up_rows = rows_of(*ups);
    if (halves && !swapped) up_rows.data += at.width * sizeof(float);
    Link link{gates, std::make_unique<Gate>(at.width, *glu, up_rows), {ups}};
    if (halves && swapped) link.input_column = at.width;
    return link;
}

std::optional<Link> rope(const Site& at) {
    constexpr int32_t kNeighbours = 0, kHalves = 2, kSections = 8, kInterleavedSections = 40;
    const Tensor &node = at.node, &positions = *node.src[1], *divisors = node.src[2];
    const int32_t rotated = node.op_params[1], mode = node.op_params[2], first = node.op_params[15];
    const bool has_sections = mode == kSections || mode == kInterleavedSections;
    if (mode != kNeighbours && mode != kHalves && !has_sections) return {};
    if (rotated <= 0 || rotated % 2 || first < 0 || int64_t{first} + rotated > node.ne[0]) return {};
    // The table is filled before the pass starts.
    if (!is_input(&positions, ggml::kI32) || positions.ne[0] < node.ne[2] * (has_sections ? 4 : 1)) return {};
    if (divisors && (!is_weight(*divisors) || !has_float_rows(divisors) || divisors->ne[0] < rotated / 2)) return {};
    RopeSettings settings{.pairs = static_cast<size_t>(rotated / 2),
                          .tokens = node.size(2),
                          .positions = reinterpret_cast<const int32_t*>(positions.data),
                          .base = float_parameter(node, 5),
                          .scale = float_parameter(node, 6),
                          .magnitude = float_parameter(node, 8),
                          .divisors = divisors ? reinterpret_cast<const float*>(divisors->data) : nullptr,
                          .yarn = float_parameter(node, 7),
                          .many_turns = float_parameter(node, 9),
                          .few_turns = float_parameter(node, 10),
                          .original_context = node.op_params[4],
                          .whole_pairs = node.op_params[3] == 0,
                          .interleaved = mode == kInterleavedSections};
    if (has_sections) std::copy_n(node.op_params + 11, 4, settings.sections.begin());
    std::deque<RopeTable>& tables = at.planner.plan.rope_tables;
    const auto found = std::ranges::find(tables, settings, &RopeTable::settings);
    const RopeTable& table = found != tables.end() ? *found : tables.emplace_back(settings);
    return Link{node.src[0],
                std::make_unique<Rope>(at.width, node.size(1), static_cast<size_t>(first), mode == kNeighbours, table)};
}

// Only a router's: attention's has a mask.
std::optional<Link> softmax(const Site& at) {
    if (at.node.src[1] || at.node.src[2] || float_parameter(at.node, 0) != 1) return {};
    return unary_link<Softmax>(at);
}

// A router reads its ranking unary_link one view of the first few.
size_t ranks_wanted(const Site& at) {
    const std::span<Tensor* const> rest = at.planner.rest();
    if (rest.size() < 2 || at.node.flags & ggml::kOutputFlag || at.planner.graph.uses(at.node) != 1) return at.width;
    const Tensor* view = rest[1]->src[1];
    const bool is_first_few = view && view->src[0] == &at.node && view->data == at.node.data &&
                              api.kind(*view) == Op::kView && std::ranges::equal(view->nb, at.node.nb);
    return is_first_few ? std::min(view->size(0), at.width) : at.width;
}

std::optional<Link> rank(const Site& at) {
    const bool descends = at.node.op_params[0] == 1;
    if (!descends || at.width > Rank::kWidest) return {};
    return unary_link<Rank>(at, ranks_wanted(at));
}

std::optional<Link> sum_rows(const Site& at) {
    const Tensor* source = at.node.src[0];
    return Link{nullptr, std::make_unique<RowSum>(rows_of(*source), source->size(0)), {source}, true};
}

std::optional<Link> gather(const Site& at) {
    const Tensor *source = at.node.src[0], *indices = at.node.src[1];
    if (indices->type != ggml::kI32 || source->ne[2] != indices->ne[1] || source->ne[3] != indices->ne[2]) return {};
    return Link{
        nullptr, std::make_unique<Gather>(at.width, rows_of(*source), numbers_of(*indices)), {source, indices}, true};
}

std::optional<Link> expert_bias(const Site& at) {
    const Tensor *biases = at.node.src[1], *choices = at.node.src[2];
    if (!has_float_rows(biases) || choices->type != ggml::kI32 || at.node.ne[3] != 1) return {};
    return Link{at.node.src[0],
                std::make_unique<ExpertBias>(at.width, rows_of(*biases), numbers_of(*choices)),
                {biases, choices},
                true};
}

std::optional<Link> copy(const Site& at) { return Link{at.node.src[0], nullptr}; }

std::optional<Link> write_cache(const Site& at) {
    const Tensor &cache = at.node, *cells = cache.src[1];
    const bool is_matrix = cache.ne[0] > 1 && cache.ne[2] == 1 && cache.ne[3] == 1 && has_plain_rows(cache);
    if (!is_matrix || !is_input(cells, ggml::kI64)) return {};
    auto op = std::make_unique<CacheWrite>(at.width, rows_of(cache), reinterpret_cast<const int64_t*>(cells->data));
    return Link{cache.src[0], std::move(op), {cells}, true, true};
}

struct LinkPattern {
    Op op;
    std::optional<Link> (*make)(const Site&);
    int result_type = ggml::kF32;
};

constexpr LinkPattern kLinks[] = {
    {Op::kAdd, combine<Arithmetic::kAdd>},
    {Op::kSub, combine<Arithmetic::kSubtract>},
    {Op::kMul, combine<Arithmetic::kMultiply>},
    {Op::kDiv, combine<Arithmetic::kDivide>},
    {Op::kScale, with_two_parameters<Scale>},
    {Op::kClamp, with_two_parameters<Clamp>},
    {Op::kRmsNorm, normalise<Norm::kRms>},
    {Op::kLayerNorm, normalise<Norm::kLayer>},
    {Op::kL2Norm, normalise<Norm::kL2>},
    {Op::kUnary, activate},
    {Op::kGlu, gate},
    {Op::kRope, rope},
    {Op::kSoftmax, softmax},
    {Op::kArgsort, rank, ggml::kI32},
    {Op::kSumRows, sum_rows},
    {Op::kGetRows, gather},
    {Op::kAddId, expert_bias},
    {Op::kCont, copy},
    {Op::kSetRows, write_cache, ggml::kF16},
};

}  // namespace

std::optional<Link> next_link(Planner& planner, const Tensor* tail) {
    if (planner.rest().empty()) return {};
    const Tensor& node = planner.next();
    const LinkPattern* pattern = std::ranges::find(kLinks, api.kind(node), &LinkPattern::op);
    if (pattern == std::end(kLinks) || node.type != pattern->result_type) return {};
    if (!has_plain_rows(node) || !has_float_rows(node.src[0])) return {};
    return pattern->make({planner, node, tail, node.size(0)});
}

std::optional<Glu> glu_of(const Tensor& node) {
    if (api.kind(node) != Op::kGlu || node.type != ggml::kF32) return {};
    const std::string_view name = api.op_desc(&node);
    if (name == "SWIGLU") return Glu{Activation::kSilu};
    if (name == "GEGLU") return Glu{Activation::kGelu};
    if (name == "REGLU") return Glu{Activation::kRelu};
    if (name == "SWIGLU_OAI") return Glu{Activation::kSilu, true, float_parameter(node, 2), float_parameter(node, 3)};
    return {};
}

}  // namespace echodraft::kernels
