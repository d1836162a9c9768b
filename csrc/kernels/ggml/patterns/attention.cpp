// Flash attention over a KV cache.
#include "ops/attention.h"

#include "ggml/patterns/patterns.h"

namespace echodraft::kernels {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;

// llama.cpp casts a cache of 32-bit floats to 16 bits before its attention. We read the cache itself.
const Tensor& uncast(const Tensor& tensor) {
    const bool casts = api.kind(tensor) == Op::kCopy && !tensor.view_src && tensor.src[0]->type == ggml::kF32;
    return casts ? *tensor.src[0] : tensor;
}

std::optional<CacheHead> cache_head(const Tensor& cache) {
    if (!api.type(cache) || !has_plain_rows(cache)) return {};
    const CacheHead head{*api.type(cache), cache.data, cache.nb[1], cache.size(0)};
    return can_attend(head) ? std::optional(head) : std::nullopt;
}

// The mask is read before the pass starts, so it must be one of the graph's inputs.
bool has_known_mask(const Tensor& node) {
    const Tensor &q = *node.src[0], &k = uncast(*node.src[1]), &v = uncast(*node.src[2]);
    const Tensor *mask = node.src[3], *cells = node.src[5];
    if (!is_input(mask, ggml::kF16) || (cells && !is_input(cells, ggml::kI32))) return false;
    if (mask->ne[1] < q.ne[1] || mask->ne[2] != 1 || mask->ne[3] != q.ne[3]) return false;
    if (!cells && (mask->ne[0] != k.ne[1] || k.ne[3] != q.ne[3])) return false;
    const size_t slice_cells = k.nb[3] / k.nb[1];
    return k.ne[3] == 1 || (k.nb[3] == slice_cells * k.nb[1] && v.nb[3] == slice_cells * v.nb[1]);
}

std::optional<AttentionLayer> layer_of(const Tensor& node) {
    const Tensor &q = *node.src[0], &k = uncast(*node.src[1]), &v = uncast(*node.src[2]), *sinks = node.src[4];
    const float alibi = float_parameter(node, 1), soft_cap = float_parameter(node, 2);
    const std::optional<CacheHead> keys = cache_head(k), values = cache_head(v);
    if (!keys || !values || alibi < 0 || soft_cap < 0 || k.ne[2] != v.ne[2] || q.ne[2] % k.ne[2]) return {};
    if (!has_float_rows(&q) || node.type != ggml::kF32 || !api.is_contiguous(&node) || !has_known_mask(node)) return {};
    return AttentionLayer{.queries = q.data,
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
                          .scale = float_parameter(node, 0),
                          .soft_cap = soft_cap,
                          .alibi = alibi,
                          .sinks = sinks ? reinterpret_cast<const float*>(sinks->data) : nullptr,
                          .output = reinterpret_cast<float*>(node.data)};
}

// Layers that share a mask share its visibility.
// Returns null if the mask holds biases, or the cache's writes were not seen.
const Visibility* visibility_of(Binding& binding, const Tensor& node, bool has_distances) {
    const Tensor &q = *node.src[0], &k = uncast(*node.src[1]), &mask = *node.src[3], *cells = node.src[5];
    const auto& write_orders = binding.context.memory->write_order;
    const auto write_order = write_orders.find(k.root());
    if (write_order == write_orders.end()) return nullptr;
    const auto [entry, fresh] = binding.visibilities.try_emplace(&mask);
    if (fresh) {
        entry->second = find_visibility({.data = mask.data,
                                         .columns = mask.size(0),
                                         .rows = q.size(1),
                                         .slices = q.size(3),
                                         .row_stride = mask.nb[1],
                                         .slice_stride = mask.nb[3],
                                         .cells = cells ? reinterpret_cast<const int32_t*>(cells->data) : nullptr,
                                         .slice_cells = k.nb[3] / k.nb[1],
                                         .first_cell = k.view_offs / k.nb[1],
                                         .padding = binding.padding_of(q.size(1) * q.size(3)),
                                         .has_distances = has_distances,
                                         .trees = binding.context.control->pass.trees},
                                        write_order->second);
    }
    return entry->second ? &*entry->second : nullptr;
}

// Returns the casts of the node's caches, and removes their steps.
std::vector<Tensor*> withdraw_casts(Plan& plan, const Tensor& node) {
    std::vector<Tensor*> casts;
    for (Tensor* cache : {node.src[1], node.src[2]}) {
        if (&uncast(*cache) == cache) continue;
        const auto is_cast = [&](const Plan::Step& step) { return std::ranges::count(step.covered.own, cache) > 0; };
        if (std::erase_if(plan.steps, is_cast)) casts.push_back(cache);
    }
    return casts;
}

}  // namespace

bool plan_attention(Planner& planner) {
    if (api.kind(planner.next()) != Op::kAttention) return false;
    const std::optional<AttentionLayer> layer = layer_of(planner.next());
    if (!layer) return false;
    Tensor& node = planner.take();
    const std::vector<Tensor*> casts = withdraw_casts(planner.plan, node);
    planner.add_step([&node, layer = *layer, casts, workers = planner.workers](Binding& binding) {
        if (const Visibility* visibility = visibility_of(binding, node, layer.alibi != 0)) {
            const Kernels& kernels = binding.context.control->kernels;
            binding.schedule.add(std::make_unique<Attention>(kernels, layer, *visibility, workers));
            return;
        }
        binding.context.note_fallback(node);
        for (Tensor* cast : casts) binding.schedule.leave_to_ggml(cast);
        binding.schedule.leave_to_ggml(&node);
    });
    return true;
}

}  // namespace echodraft::kernels
