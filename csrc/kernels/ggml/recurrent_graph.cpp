#include "ggml/recurrent_graph.h"

#include "ggml/tensors.h"

namespace echodraft::kernels {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;

bool is_recurrent_cache(const Tensor& tensor) {
    const std::string_view name = tensor.name;
    return name.starts_with("cache_r_l") || name.starts_with("cache_s_l") || name.starts_with("cache_ple_r_l");
}

Strided by_head(const Tensor* tensor) { return {tensor->data, tensor->nb[1], tensor->nb[2], tensor->nb[3]}; }

float* floats_of(const Tensor& tensor) { return reinterpret_cast<float*>(tensor.data); }

RecurrentLayer delta_rule(const Tensor& node) {
    const auto& [q, k, v, gate, beta] = std::tie(node.src[0], node.src[1], node.src[2], node.src[3], node.src[4]);
    return {by_head(q),    by_head(k), by_head(v), k->size(1),     by_head(gate),
            by_head(beta), true,       v->size(2), floats_of(node)};
}

RecurrentLayer scan(const Tensor& node) {
    const auto& [x, dt, a, b, c] = std::tie(node.src[1], node.src[2], node.src[3], node.src[4], node.src[5]);
    const Strided steps{dt->data, dt->nb[0], dt->nb[1], dt->nb[2]}, rates{a->data, a->nb[1], 0, 0};
    return {by_head(c), by_head(b), by_head(x), b->size(1), steps, rates, false, x->size(2), floats_of(node)};
}

}  // namespace

bool RecurrentGraph::match(std::span<Tensor* const> nodes, std::span<const SequenceRows> entries) {
    dropped_.clear();
    used_caches_.clear();
    layers_.clear();
    rows_ = 0;
    sequences_ = entries.size();
    slots_ = SIZE_MAX;
    const auto taken = [&](const Tensor* node) { return !api.computes(*node) || take(*node); };
    if (entries.empty() || !std::ranges::all_of(nodes, taken) || layers_.empty() || !fits(entries)) {
        dropped_.clear();
        layers_.clear();
        return false;
    }
    for (const auto& [node, layer] : layers_) {
        const Tensor& cache = *layer.cache;
        if (states_.try_emplace(&cache, layer.shape, cache.size(1)).second) {
            release_pages(cache.data, cache.size(1) * cache.nb[1]);
        }
    }
    return true;
}

// Returns the cache that a tensor is a view of, or was gathered from.
const Tensor* RecurrentGraph::cache_behind(const Tensor* tensor) const {
    const Tensor* root = tensor->root();
    if (api.kind(*root) == Op::kGetRows) root = root->src[0]->root();
    return is_recurrent_cache(*root) ? root : nullptr;
}

// Returns false if the node uses a state in a way that we do not know.
bool RecurrentGraph::take(const Tensor& node) {
    Tensor* const* src = node.src;
    const auto is_window = [&](const Tensor* tensor) {
        return api.kind(*tensor->root()) == Op::kConcat && layers_.contains(tensor->root());
    };
    const auto reads_state = [&](const Tensor* tensor) {
        return tensor && (cache_behind(tensor) || is_window(tensor));
    };
    if (std::ranges::none_of(node.src, reads_state)) return true;
    switch (api.kind(node)) {
        case Op::kFill:
        case Op::kGetRows:
            dropped_.insert(&node);
            return is_recurrent_cache(*src[0]->root());
        case Op::kCopy:
            dropped_.insert(&node);
            return is_recurrent_cache(*src[1]->root()) && (cache_behind(src[0]) || layers_.contains(src[0]->root()));
        case Op::kConcat:
            return node.op_params[0] == 0 && !reads_state(src[1]) && src[1]->type == ggml::kF32 &&
                   src[1]->nb[1] == sizeof(float) && node.ne[3] == 1 &&
                   take_layer(node, cache_behind(src[0]), {src[0]->size(0), 0, node.size(1)}, src[1]->size(0),
                              node.size(2));
        case Op::kConvolution:
            return layers_.contains(src[0]) && has_float_rows(src[1]) && api.is_contiguous(src[1]) &&
                   src[1]->size(0) <= kMostTaps && node.size(1) == rows_;
        case Op::kDeltaRule:
            return std::all_of(src, src + 5, ggml::has_float_rows) && src[3]->ne[0] == 1 &&
                   src[0]->ne[1] == src[1]->ne[1] && src[0]->ne[3] == src[2]->ne[3] && src[1]->ne[3] == src[2]->ne[3] &&
                   take_layer(node, cache_behind(src[5]), {src[2]->size(1), src[1]->size(0), src[2]->size(0)},
                              src[2]->size(2), src[2]->size(3));
        case Op::kScan:
            return std::all_of(src, src + 6, ggml::has_float_rows) && src[3]->ne[0] == 1 &&
                   take_layer(node, cache_behind(src[0]), {src[1]->size(1), src[4]->size(0), src[1]->size(0)},
                              src[1]->size(2), src[1]->size(3));
        default:
            return false;
    }
}

bool RecurrentGraph::take_layer(const Tensor& node, const Tensor* cache, LayerState::Shape shape, size_t rows,
                                size_t sequences) {
    if (!cache || cache->type != ggml::kF32 || cache->size(0) != shape.state_floats()) return false;
    if (sequences != sequences_ || (rows_ && rows != rows_)) return false;
    slots_ = std::min(slots_, cache->size(1));
    rows_ = rows;
    layers_[&node] = {cache, shape};
    return used_caches_.insert(cache).second;
}

bool RecurrentGraph::fits(std::span<const SequenceRows> entries) const {
    return entries.size() == sequences_ && std::ranges::all_of(entries, [&](const SequenceRows& entry) {
               return entry.slot < slots_ && entry.drafted <= entry.rows && entry.rows <= rows_;
           });
}

// A convolution belongs to the layer of the window that it reads.
const Tensor* RecurrentGraph::layer_node(const Tensor& node) {
    return api.kind(node) == Op::kConvolution ? node.src[0] : &node;
}

std::unique_ptr<Job> RecurrentGraph::job_for(const Tensor& node, const Kernels& kernels,
                                             std::span<const SequenceRows> entries, size_t workers) {
    const Op kind = api.kind(node);
    LayerState& state = states_.at(layers_.at(layer_node(node)).cache);
    if (kind == Op::kDeltaRule || kind == Op::kScan) {
        const RecurrentLayer parts = kind == Op::kScan ? scan(node) : delta_rule(node);
        return std::make_unique<Recurrence>(kernels, parts, state, entries, workers);
    }
    const Tensor& second = *node.src[1];
    if (kind == Op::kConcat) {
        const Strided inputs{second.data, 0, second.nb[0], second.nb[2]};
        return std::make_unique<ConvolutionWindow>(inputs, rows_, state, entries, floats_of(node));
    }
    return std::make_unique<Convolution>(Convolution::Layer{floats_of(*node.src[0]), floats_of(second), node.size(0),
                                                            second.size(0), rows_, entries.size(), floats_of(node),
                                                            entries});
}

void RecurrentGraph::commit(const Kernels& kernels, size_t slot, size_t pending) {
    for (auto& [cache, state] : states_) {
        if (slot < cache->size(1)) state.commit(kernels, slot, pending);
    }
}

void RecurrentGraph::move_logged(const SequenceRows& entry, size_t from, size_t to) {
    for (auto& [cache, state] : states_) state.move_logged(entry, from, to);
}

uint8_t* RecurrentGraph::state_in(const Tensor& cache, size_t slot) const {
    const auto found = states_.find(&cache);
    if (found == states_.end() || slot >= cache.size(1)) return nullptr;
    return reinterpret_cast<uint8_t*>(found->second.state(slot));
}

}  // namespace echodraft::kernels
