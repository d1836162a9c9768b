// Products of one input, with the chain before them as their prologue, and those after them as their epilogues.
#include <numeric>

#include "ggml/open_chain.h"
#include "ggml/patterns/patterns.h"
#include "ops/rows/copying.h"

namespace echodraft::kernels {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;

constexpr size_t kLookAhead = 24;  // nodes between the first and the last matmul of a layer's input

bool same_rows(const Tensor& a, const Tensor& b) {
    return a.op == b.op && a.src[1] == b.src[1] && a.src[2] == b.src[2] && a.src[0]->ne[2] == b.src[0]->ne[2];
}

bool has_known_shape(const Tensor& node) {
    const Tensor &weights = *node.src[0], &input = *node.src[1];
    if (!has_plain_rows(weights) || weights.ne[3] != 1) return false;
    if (!has_float_rows(&input) || node.type != ggml::kF32 || !api.is_contiguous(&node)) return false;
    if (api.kind(node) == Op::kMulMat) return true;
    const Tensor& choices = *node.src[2];
    return choices.type == ggml::kI32 && has_plain_rows(choices) && (input.ne[1] == 1 || input.ne[1] == choices.ne[0]);
}

// A row at a time, as ggml itself does for odd widths and rare types.
std::optional<RowKernels> ggml_row_kernels(const Tensor& weights) {
    const ggml::CpuTraits* traits = api.get_type_traits_cpu(weights.type);
    const auto convert = api.get_type_traits_cpu(traits->input_type)->from_float;
    if (!traits->dot || !convert || weights.ne[0] % api.get_type_traits(traits->input_type)->block_size) return {};
    return RowKernels{convert, traits->dot, api.row_size(traits->input_type, weights.ne[0])};
}

// Returns nothing for weights that are multiplied in panels.
std::optional<RowKernels> row_kernels_for(const Kernels& kernels, const Tensor& weights) {
    if (!can_pack(weights)) return ggml_row_kernels(weights);
    if (!kernels.multiply) return scalar::row_kernels(*api.type(weights), weights.size(0));
    return {};
}

class MatmulBuilder {
public:
    explicit MatmulBuilder(Planner& planner)
        : planner_(planner),
          control_(*planner.context.control),
          first_(planner.next()),
          has_all_rows_(planner.has_all_rows),
          unpacked_(row_kernels_for(control_.kernels, *first_.src[0])) {}

    void build() {
        do {
            const Tensor& node = planner_.take();
            outputs_.push_back({matrix_of(*node.src[0])});
            chains_.emplace_back(node);
        } while (next_shares_input());
        while (!planner_.rest().empty()) {
            const bool fused = take_glu() || take_link();
            if (!fused) break;
        }
        add_steps();
    }

private:
    Matrix matrix_of(const Tensor& weights) const {
        // Not an adapter, whose matrices can be freed while the context lives, and others put at the same address.
        if (!unpacked_ && control_.keeps_packed && !is_adapter(weights)) {
            return planner_.context.weights->find(source_of(weights), planner_.plan.packing);
        }
        const Type type = api.type(weights).value_or(Type::F32);
        return {weights.data, false, type, weights.size(1), weights.nb[1], weights.nb[2]};
    }

    bool next_shares_input() const {
        if (unpacked_ || planner_.rest().empty()) return false;
        const Tensor& node = planner_.next();
        return is_known_matmul(planner_, node) && same_rows(first_, node) && can_pack(*node.src[0]) &&
               same_input(outputs_[0].matrix.type, *api.type(*node.src[0]));
    }

    // An op that needs whole heads makes a head the smallest task, and there must be enough for all workers.
    bool leaves_enough_tasks(const Matmul::Output& output, size_t granule) const {
        if (output.matrix.outputs % granule != 0) return false;
        const size_t unit = std::lcm(unit_, granule);
        size_t outputs = 0;
        for (const Matmul::Output& each : outputs_) outputs += each.matrix.outputs;
        return unit == unit_ || (unit <= Matmul::kWidestGranule && outputs / unit >= 2 * planner_.workers);
    }

    bool take_link() {
        for (size_t index = 0; index < chains_.size(); ++index) {
            std::optional<Link> link = chains_[index].continuation(planner_, chains_);
            if (!link) continue;
            const size_t granule = link->op ? link->op->granule : 1;
            if (!leaves_enough_tasks(outputs_[index], granule)) return false;
            unit_ = std::lcm(unit_, granule);
            chains_[index].add(planner_.take(), std::move(*link));
            return true;
        }
        return false;
    }

    std::optional<size_t> ungated_output_into(const Tensor* input) const {
        for (size_t index = 0; index < chains_.size(); ++index) {
            if (!outputs_[index].gating && chains_[index].flows_only_into(planner_.graph, input)) return index;
        }
        return {};
    }

    bool take_glu() {
        const Tensor& node = planner_.next();
        const std::optional<Glu> glu = glu_of(node);
        if (!glu) return false;
        const std::optional<size_t> gate = ungated_output_into(node.src[0]), up = ungated_output_into(node.src[1]);
        if (!gate || !up || *gate == *up || !chains_[*gate].may_store(node, chains_)) return false;
        outputs_[*gate].gating = {chains_[*gate].release(), outputs_[*up].matrix, chains_[*up].release(), *glu};
        chains_[*gate].join(planner_.take(), chains_[*up]);
        outputs_.erase(outputs_.begin() + static_cast<ptrdiff_t>(*up));
        chains_.erase(chains_.begin() + static_cast<ptrdiff_t>(*up));
        return true;
    }

    Planner::Prologue prologue() const {
        const Tensor& input = *first_.src[1];
        const auto found = planner_.prologues.find(input.root());
        if (found != planner_.prologues.end()) return found->second;
        const auto chain = std::make_shared<Chain>();
        chain->add(std::make_unique<Load>(input.size(0), rows_of(input)));
        return {chain, {&input}, {}};
    }

    // All of a layer's products by expert share one sorting, which is a step before the first of them.
    std::shared_ptr<Routes> chosen_routes() const {
        const Tensor& choices = *first_.src[2];
        const size_t experts = first_.src[0]->size(2), tokens = has_all_rows_ ? choices.size(1) : 0;
        std::shared_ptr<Routes>& routes = planner_.routes[&choices];
        if (routes && routes->experts() == experts) return routes;
        routes = std::make_shared<Routes>(Routing{numbers_of(choices), experts});
        planner_.plan.steps.push_back({{}, [routes, tokens](Binding& binding) {
                                           routes->bind(kMostBatchRows, binding.padding_of(tokens));
                                           binding.schedule.add(*routes);
                                       }});
        return routes;
    }

    std::shared_ptr<Routes> fixed_routes() const {
        Routing routing{rows_of(first_), first_.src[0]->size(2)};
        routing.choices.data = nullptr;
        return std::make_shared<Routes>(routing);
    }

    void add_steps() {
        const Planner::Prologue before = prologue();
        const bool by_expert = api.kind(first_) == Op::kMulMatId;
        Matmul::Input input{before.chain, first_.src[1]->size(0)};
        if (by_expert && first_.src[1]->ne[1] == 1) input.repeats = first_.size(1);
        for (size_t index = 0; index < chains_.size(); ++index) {
            for (const Tensor* read : before.reads) input.overwritten |= overlap(*read, chains_[index].tail());
            outputs_[index].epilogue = chains_[index].release_with_store();
        }
        const std::shared_ptr<Routes> routes = by_expert ? chosen_routes() : fixed_routes();
        const size_t tokens = has_all_rows_ && routes->experts() == 1 ? routes->rows() : 0;
        const auto job = std::make_shared<Matmul>(control_.kernels, std::move(input), routes, std::move(outputs_),
                                                  planner_.workers, unpacked_);
        planner_.add_step([job, tokens](Binding& binding) {
            const KernelControl& control = *binding.context.control;
            std::optional<size_t> trial;
            if (!control.trials.empty()) trial = binding.context.trial_order() % control.trials.size();
            job->bind(trial ? control.trials[*trial] : control.tuning, binding.padding_of(tokens));
            binding.schedule.add(*job, trial);
        });
        planner_.plan.steps.back().covered.prologue = before.nodes;
    }

    Planner& planner_;
    const KernelControl& control_;
    const Tensor& first_;
    const bool has_all_rows_;
    const std::optional<RowKernels> unpacked_;
    std::vector<Matmul::Output> outputs_;
    std::vector<OpenChain> chains_;  // one for each output
    size_t unit_ = kPanel;
};

}  // namespace

// ggml has a fast transform for these, which treats each row alone.
bool is_rotation(const Tensor& node) {
    constexpr int32_t kHadamardHint = 1;
    return api.kind(node) == Op::kMulMat && node.op_params[1] == kHadamardHint;
}

bool can_pack(const Tensor& weights) {
    return is_weight(weights) && api.type(weights) && weights.size(0) % kBlock == 0 && !weights.view_src;
}

WeightSource source_of(const Tensor& weights) {
    return {*api.type(weights), weights.data, weights.size(0), weights.size(1), weights.size(2), is_mapped(weights)};
}

bool is_known_matmul(const Planner& planner, const Tensor& node) {
    if (!is_matmul(node) || is_rotation(node) || !has_known_shape(node)) return false;
    const Tensor& weights = *node.src[0];
    // Some models, such as Gemma 3n, compute a small matrix for each token.
    const bool of_one_token = api.kind(node) == Op::kMulMat && weights.type == ggml::kF32 &&
                              weights.size(2) == planner.plan.tokens && node.size(2) == planner.plan.tokens;
    return can_pack(weights) || ((is_weight(weights) || of_one_token) && ggml_row_kernels(weights));
}

bool plan_matmul(Planner& planner) {
    if (!is_known_matmul(planner, planner.next())) return false;
    MatmulBuilder(planner).build();
    return true;
}

void gather_matmuls(std::span<Tensor*> nodes) {
    for (size_t at = 0; at < nodes.size(); ++at) {
        const Tensor& first = *nodes[at];
        if (!is_matmul(first) || !is_weight(*first.src[0])) continue;
        for (size_t later = at + 1; later < std::min(nodes.size(), at + kLookAhead); ++later) {
            const Tensor& node = *nodes[later];
            if (api.kind(node) != Op::kView && node.view_src == first.src[1]->root()) break;  // writes to the input
            if (!same_rows(first, node) || node.src[0]->view_src || !is_weight(*node.src[0])) continue;
            ++at;
            std::rotate(&nodes[at], &nodes[later], &nodes[later] + 1);
        }
    }
}

}  // namespace echodraft::kernels
