#include "graph.h"

#include <bit>
#include <string_view>

namespace echodraft::kernels {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;

constexpr size_t kLookAhead = 24;  // nodes between the first and the last product of a layer's input
constexpr int32_t kHadamardHint = 1;

bool is_product(const Tensor& node) { return api.kind(node) == Op::kMulMat || api.kind(node) == Op::kMulMatId; }

bool is_weight(const Tensor& tensor) {
    return tensor.buffer && api.backend_buffer_get_usage(tensor.buffer) == ggml::kWeightsUsage &&
           api.backend_buffer_is_host(tensor.buffer);
}

bool same_rows(const Tensor& a, const Tensor& b) {
    return a.op == b.op && a.src[1] == b.src[1] && a.src[2] == b.src[2] && a.src[0]->ne[2] == b.src[0]->ne[2];
}

bool is_input(const Tensor* tensor, int type) {
    return tensor && tensor->flags & ggml::kInputFlag && tensor->type == type && api.is_contiguous(tensor);
}

bool has_plain_rows(const Tensor& tensor) { return tensor.nb[0] == api.get_type_traits(tensor.type)->block_bytes; }

bool has_known_shape(const Tensor& node) {
    const Tensor &weights = *node.src[0], &input = *node.src[1];
    if (!is_weight(weights) || !has_plain_rows(weights) || weights.ne[3] != 1) return false;
    if (input.type != ggml::kF32 || !has_plain_rows(input) || node.type != ggml::kF32) return false;
    if (!api.is_contiguous(&node)) return false;
    if (api.kind(node) == Op::kMulMat) return weights.ne[2] == 1 || input.ne[3] == 1;
    const Tensor& choices = *node.src[2];
    return choices.type == ggml::kI32 && has_plain_rows(choices) && (input.ne[1] == 1 || input.ne[1] == choices.ne[0]);
}

bool can_pack(const Tensor& weights) {
    // An adapter's matrices can be freed while the context lives, and others put at the same address.
    const bool adapter = std::string_view(weights.name).find(".lora_") != std::string_view::npos;
    return api.type(weights) && weights.size(0) % kBlock == 0 && !weights.view_src && !adapter;
}

std::unique_ptr<Product> new_product(const Kernels& kernels, const Tensor& node, std::optional<RowKernels> unpacked) {
    const Tensor& input = *node.src[1];
    Rows rows{
        input.data, input.size(0), {node.size(1), node.size(2), node.size(3)}, {input.nb[1], input.nb[2], input.nb[3]}};
    Routing routing{node.src[0]->size(2)};
    if (api.kind(node) == Op::kMulMatId) {
        routing.choices = node.src[2]->data;
        routing.stride = node.src[2]->nb[1];
        if (input.ne[1] == 1) rows.strides[0] = 0;  // all of a token's experts take the same row
    }
    return std::make_unique<Product>(kernels, rows, routing, unpacked);
}

std::optional<RowKernels> ggml_row_kernels(const Tensor& weights) {
    const ggml::CpuTraits* traits = api.get_type_traits_cpu(weights.type);
    const auto convert = api.get_type_traits_cpu(traits->input_type)->from_float;
    if (!traits->dot || !convert || weights.ne[0] % api.get_type_traits(traits->input_type)->block_size) return {};
    return RowKernels{convert, traits->dot, api.row_size(traits->input_type, weights.ne[0])};
}

std::optional<CacheHead> cache_head(const Tensor& cache) {
    if (!api.type(cache) || !has_plain_rows(cache)) return {};
    const CacheHead head{*api.type(cache), cache.data, cache.nb[1], cache.size(0)};
    return can_attend(head) ? std::optional(head) : std::nullopt;
}

std::string type_name(const Tensor& tensor) { return api.get_type_traits(tensor.type)->name; }

std::string describe(const Tensor& node) {
    if (is_product(node)) return is_weight(*node.src[0]) ? type_name(*node.src[0]) + " weights" : "other products";
    if (api.kind(node) != Op::kAttention) return api.op_desc(&node);
    return "attention with heads of " + std::to_string(node.src[1]->ne[0]) + " over " + type_name(*node.src[1]) +
           " and " + type_name(*node.src[2]);
}

}  // namespace

void gather_products(std::span<Tensor*> nodes) {
    for (size_t at = 0; at < nodes.size(); ++at) {
        const Tensor& first = *nodes[at];
        if (!is_product(first) || !is_weight(*first.src[0])) continue;
        for (size_t later = at + 1; later < std::min(nodes.size(), at + kLookAhead); ++later) {
            const Tensor& node = *nodes[later];
            if (api.kind(node) != Op::kView && node.view_src == first.src[1]->root()) break;  // writes to the input
            if (!same_rows(first, node) || node.src[0]->view_src || !is_weight(*node.src[0])) continue;
            std::rotate(&nodes[++at], &nodes[later], &nodes[later] + 1);
        }
    }
}

void Rewriter::rewrite(std::span<Tensor* const> nodes, size_t workers) {
    steps_.clear(), packing_nodes_.clear(), nodes_.clear(), visibilities_.clear();
    open_product_ = nullptr;
    for (Tensor* node : nodes) {
        const Op kind = api.kind(*node);
        if (kind == Op::kView || node->empty() || !(node->flags & ggml::kComputeFlag)) continue;
        const bool rotates = kind == Op::kMulMat && node->op_params[1] == kHadamardHint;
        if (is_product(*node) && !rotates && take_product(*node)) continue;
        open_product_ = nullptr;
        if (kind == Op::kAttention && take_attention(*node, workers)) continue;
        if (kind == Op::kSetRows) note_writes(*node);
        if (kind != Op::kRowWise && kind != Op::kSetRows && !rotates) note_uncovered(describe(*node));
        nodes_.push_back(node);
    }
    size_t bytes = 0;
    for (const Step& step : steps_) bytes = std::max(bytes, step.job->scratch_bytes());
    if (bytes > scratch_.size()) scratch_ = Pages(bytes);
}

Tensor* Rewriter::add_step(std::unique_ptr<Job> job) {
    const auto run = [](Tensor*, int index, int count, void* argument) {
        const Step& step = *static_cast<Step*>(argument);
        step.job->run({static_cast<size_t>(index), static_cast<size_t>(count)}, step.scratch->data());
    };
    Step& step = steps_.emplace_back(Step{std::move(job), &scratch_, {}});
    step.node = api.custom_node(run, &step);
    return &step.node;
}

bool Rewriter::take_product(const Tensor& node) {
    if (!has_known_shape(node)) return false;
    const Tensor& weights = *node.src[0];
    const Kernels& kernels = request_->kernels;
    Matrix matrix{weights.data, Type::F32, weights.size(1), weights.nb[1], weights.nb[2], nullptr};
    std::optional<RowKernels> unpacked;
    if (can_pack(weights) && !kernels.multiply) {
        unpacked = scalar::row_kernels(*api.type(weights), weights.size(0));
    } else if (can_pack(weights) && request_->packs) {
        const bool mapped = std::string_view(api.backend_buffer_name(weights.buffer)) == "CPU_Mapped";
        std::vector<std::unique_ptr<Job>> jobs;
        matrix = weights_.find(
            {*api.type(weights), weights.data, weights.size(0), weights.size(1), weights.size(2), mapped}, jobs);
        for (auto& job : jobs) packing_nodes_.push_back(add_step(std::move(job)));
    } else {
        // A row at a time is what ggml does for odd widths and rare types. For the rest it reads prompts much faster.
        const bool costly = can_pack(weights) || type_name(weights).starts_with("iq");
        unpacked = ggml_row_kernels(weights);
        if (!unpacked || (costly && !request_->insists)) return false;
    }
    matrix.result = reinterpret_cast<float*>(node.data);
    if (unpacked || !open_product_ || !same_rows(*open_node_, node) ||
        !same_input(*api.type(*open_node_->src[0]), matrix.type)) {
        std::unique_ptr<Product> product = new_product(kernels, node, unpacked);
        open_product_ = product.get(), open_node_ = &node;
        nodes_.push_back(add_step(std::move(product)));
    }
    open_product_->add(matrix);
    if (unpacked) open_product_ = nullptr;
    return true;
}

bool Rewriter::take_attention(const Tensor& node, size_t workers) {
    const Tensor &q = *node.src[0], &k = *node.src[1], &v = *node.src[2], *sinks = node.src[4];
    const auto parameter = [&](int index) { return std::bit_cast<float>(node.op_params[index]); };
    const float scale = parameter(0), alibi = parameter(1), soft_cap = parameter(2);
    const std::optional<CacheHead> keys = cache_head(k), values = cache_head(v);
    if (!keys || !values || alibi != 0 || soft_cap < 0 || k.ne[2] != v.ne[2] || q.ne[2] % k.ne[2]) return false;
    if (q.type != ggml::kF32 || !has_plain_rows(q) || node.type != ggml::kF32 || !api.is_contiguous(&node))
        return false;
    const Visibility* visible = visibility(node);
    if (!visible) return false;
    const AttentionLayer layer{.queries = q.data,
                               .heads = q.size(2),
                               .slice_rows = q.size(1),
                               .head_stride = q.nb[2],
                               .row_stride = q.nb[1],
                               .slice_stride = q.nb[3],
                               .keys = *keys,
                               .values = *values,
                               .cache_heads = k.size(2),
                               .key_head_stride = k.nb[2],
                               .value_head_stride = v.nb[2],
                               .scale = scale,
                               .soft_cap = soft_cap,
                               .sinks = sinks ? reinterpret_cast<const float*>(sinks->data) : nullptr,
                               .output = reinterpret_cast<float*>(node.data)};
    nodes_.push_back(add_step(std::make_unique<Attention>(request_->kernels, layer, *visible, workers)));
    return true;
}

// The mask is read before the pass starts, so it must be one of the graph's inputs. Layers share it.
const Visibility* Rewriter::visibility(const Tensor& node) {
    const Tensor &q = *node.src[0], &k = *node.src[1], &v = *node.src[2], *mask = node.src[3], *cells = node.src[5];
    const auto ages = ages_->find(k.root());
    if (ages == ages_->end() || !is_input(mask, ggml::kF16) || (cells && !is_input(cells, ggml::kI32))) return nullptr;
    if (mask->ne[1] < q.ne[1] || mask->ne[2] != 1 || mask->ne[3] != q.ne[3]) return nullptr;
    if (!cells && (mask->ne[0] != k.ne[1] || k.ne[3] != q.ne[3])) return nullptr;
    const size_t slice_cells = k.nb[3] / k.nb[1];
    if (k.ne[3] > 1 && (k.nb[3] != slice_cells * k.nb[1] || v.nb[3] != slice_cells * v.nb[1])) return nullptr;
    const auto [entry, fresh] = visibilities_.try_emplace(mask);
    if (fresh) {
        const auto* listed = cells ? reinterpret_cast<const int32_t*>(cells->data) : nullptr;
        entry->second = find_visibility({mask->data, mask->size(0), q.size(1), q.size(3), mask->nb[1], mask->nb[3],
                                         listed, slice_cells, k.view_offs / k.nb[1]},
                                        ages->second);
    }
    return entry->second ? &*entry->second : nullptr;
}

void Rewriter::note_writes(const Tensor& node) {
    const Tensor* cells = node.src[1];
    // Without flash attention, values are written a number at a time, and nothing of ours reads them.
    if (!is_input(cells, ggml::kI64) || node.ne[0] == 1) return;
    (*ages_)[node.root()].write({reinterpret_cast<const int64_t*>(cells->data), cells->size(0)});
}

void Rewriter::note_uncovered(const std::string& what) {
    const std::lock_guard lock(request_->mutex);
    request_->uncovered.insert(what);
}

}  // namespace echodraft::kernels
