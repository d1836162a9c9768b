// Flash attention over a KV cache or, in an encoder, over the keys and values of the pass itself.
#include "ops/attention.h"

#include <numeric>

#include "ggml/patterns/patterns.h"
#include "ops/rows/copying.h"

namespace echodraft::kernels {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;

bool is_cast(const Tensor& tensor) {
    return api.kind(tensor) == Op::kCopy && !tensor.view_src && tensor.src[0]->type == ggml::kF32;
}

// llama.cpp casts a cache of 32-bit floats to 16 bits before its attention. We read the cache itself. Keys that are in
// no cache must be read from their cast, since their own memory may have gone to another tensor by then.
const Tensor& uncast(const Tensor& tensor) {
    return is_cast(tensor) && is_cache(*tensor.src[0]) ? *tensor.src[0] : tensor;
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
// Returns null if the mask holds biases.
const Visibility* visibility_of(Binding& binding, const Tensor& node, bool has_distances, const WriteOrder& order) {
    const Tensor &q = *node.src[0], &k = uncast(*node.src[1]), &mask = *node.src[3], *cells = node.src[5];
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
                                        order);
    }
    return entry->second ? &*entry->second : nullptr;
}

// Also returns null if the cache's writes were not seen.
const Visibility* visibility_in_cache(Binding& binding, const Tensor& node, bool has_distances) {
    const auto& write_orders = binding.context.memory->write_order;
    const auto found = write_orders.find(uncast(*node.src[1]).root());
    return found == write_orders.end() ? nullptr : visibility_of(binding, node, has_distances, found->second);
}

// Returns the casts of the node's caches, and removes their steps.
std::vector<Tensor*> withdraw_casts(Plan& plan, const Tensor& node) {
    std::vector<Tensor*> casts;
    for (Tensor* cache : {node.src[1], node.src[2]}) {
        if (&uncast(*cache) == cache) continue;
        const auto makes_it = [&](const Plan::Step& step) { return std::ranges::count(step.covered.own, cache) > 0; };
        if (std::erase_if(plan.steps, makes_it)) casts.push_back(cache);
    }
    return casts;
}

// Whether `cast` is the rows of `pad`'s source, [token][head][number], with rows of zeros after them and in 16 bits.
bool casts_padded_rows(const GraphView& graph, const Tensor& pad, const Tensor& cast, size_t tokens) {
    if (std::string_view(api.op_desc(&pad)) != "PAD" || !is_cast(cast) || cast.type != ggml::kF16) return false;
    const Tensor &rows = *pad.src[0], &by_head = *cast.src[0];
    const bool pads_in_front = pad.op_params[0] || pad.op_params[2] || pad.op_params[4] || pad.op_params[6];
    const bool adds_tokens = rows.ne[0] == pad.ne[0] && rows.ne[1] == pad.ne[1] && pad.ne[3] == 1 && !pads_in_front;
    const bool swaps_axes =
        by_head.src[0] == &pad && by_head.data == pad.data && by_head.nb[1] == pad.nb[2] && by_head.nb[2] == pad.nb[1];
    const bool is_private = graph.uses(pad) == 1 && graph.uses(by_head) == 1;
    return adds_tokens && swaps_axes && is_private && rows.size(2) == tokens && has_float_rows(&rows);
}

// Takes a padding and its cast, and converts only the pass's own rows, into the plan's memory. Returns the first head.
CacheHead convert_rows(Planner& planner, size_t role) {
    const Tensor& rows = *planner.take().src[0];
    planner.take();
    const size_t tokens = rows.size(2), width = rows.size(0) * rows.size(1);
    std::vector<uint16_t>& halves = planner.plan.encoder_rows[{role, rows.count()}];
    halves.resize(rows.count());
    const Rows target = Rows::matrix(halves.data(), tokens, width * sizeof(uint16_t));
    const auto cells = std::make_shared<std::vector<int64_t>>(tokens);
    std::iota(cells->begin(), cells->end(), 0);
    Chain chain;
    const bool heads_adjoin = rows.nb[1] == rows.size(0) * sizeof(float);
    chain.add(heads_adjoin ? std::make_unique<Load>(width, Rows::matrix(rows.data, tokens, rows.nb[2]))
                           : std::make_unique<Load>(rows.size(0), rows_of(rows)));
    chain.add(std::make_unique<CacheWrite>(width, target, cells->data()));
    const RowMath& math = planner.context.control->kernels.rows;
    const auto job = std::make_shared<ChainJob>(math, std::move(chain), rows.count(), planner.workers);
    planner.add_step([job, cells](Binding& binding) {
        job->reset();
        binding.schedule.add(*job);
    });
    return {Type::F16, target.data, target.strides[0], rows.size(0)};
}

}  // namespace

// An encoder's keys are padded and cast, then its values are, and then comes the attention.
bool plan_encoder_attention(Planner& planner) {
    const std::span<Tensor* const> nodes = planner.rest();
    if (nodes.size() < 5 || api.kind(*nodes[4]) != Op::kAttention) return false;
    const Tensor& node = *nodes[4];
    const size_t tokens = node.src[0]->size(1);
    if (node.src[1] != nodes[1] || node.src[2] != nodes[3] || node.src[5]) return false;
    if (!casts_padded_rows(planner.graph, *nodes[0], *nodes[1], tokens)) return false;
    if (!casts_padded_rows(planner.graph, *nodes[2], *nodes[3], tokens)) return false;
    std::optional<AttentionLayer> layer = layer_of(node);
    if (!layer || layer->alibi != 0) return false;  // our ALiBi counts distances only backwards
    layer->keys = convert_rows(planner, 0);
    layer->values = convert_rows(planner, 1);
    layer->key_head_stride = layer->keys.size * sizeof(uint16_t);
    layer->value_head_stride = layer->values.size * sizeof(uint16_t);
    planner.take();
    planner.add_step([&node, layer = *layer, workers = planner.workers](Binding& binding) {
        // Its cells are in the order of the rows. Its mask has no biases, and allowing them means that this is not
        // null.
        const Visibility* visibility = visibility_of(binding, node, true, WriteOrder{});
        binding.schedule.add(
            std::make_unique<Attention>(binding.context.control->kernels, layer, *visibility, workers));
    });
    return true;
}

bool plan_attention(Planner& planner) {
    if (api.kind(planner.next()) != Op::kAttention) return false;
    const std::optional<AttentionLayer> layer = layer_of(planner.next());
    if (!layer) return false;
    Tensor& node = planner.take();
    const std::vector<Tensor*> casts = withdraw_casts(planner.plan, node);
    planner.add_step([&node, layer = *layer, casts, workers = planner.workers](Binding& binding) {
        if (const Visibility* visibility = visibility_in_cache(binding, node, layer.alibi != 0)) {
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
