#include "ggml/graph.h"

#include <bit>
#include <ranges>
#include <string_view>

namespace echodraft::kernels {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;

constexpr size_t kLookAhead = 24;  // nodes between the first and the last matmul of a layer's input
constexpr int32_t kHadamardHint = 1;

bool is_matmul(const Tensor& node) { return api.kind(node) == Op::kMulMat || api.kind(node) == Op::kMulMatId; }

// llama.cpp does not mark a LoRA adapter's matrices as weights.
bool is_adapter(const Tensor& tensor) { return std::string_view(tensor.name).find(".lora_") != std::string_view::npos; }

bool is_weight(const Tensor& tensor) {
    return tensor.buffer && api.backend_buffer_is_host(tensor.buffer) &&
           (api.backend_buffer_get_usage(tensor.buffer) == ggml::kWeightsUsage || is_adapter(tensor));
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
    if (!has_plain_rows(weights) || weights.ne[3] != 1) return false;
    if (input.type != ggml::kF32 || !has_plain_rows(input) || node.type != ggml::kF32) return false;
    if (!api.is_contiguous(&node)) return false;
    if (api.kind(node) == Op::kMulMat) return true;
    const Tensor& choices = *node.src[2];
    return choices.type == ggml::kI32 && has_plain_rows(choices) && (input.ne[1] == 1 || input.ne[1] == choices.ne[0]);
}

bool can_pack(const Tensor& weights) {
    return is_weight(weights) && api.type(weights) && weights.size(0) % kBlock == 0 && !weights.view_src;
}

bool is_mapped(const Tensor& weights) {
    return std::string_view(api.backend_buffer_name(weights.buffer)) == "CPU_Mapped";
}

Source source_of(const Tensor& weights) {
    return {*api.type(weights), weights.data, weights.size(0), weights.size(1), weights.size(2), is_mapped(weights)};
}

std::unique_ptr<Matmul> new_matmul(const Kernels& kernels, const Tensor& node, size_t workers,
                                   std::optional<RowKernels> unpacked, std::span<const uint8_t> padding) {
    const Tensor& input = *node.src[1];
    Rows rows{
        input.data, input.size(0), {node.size(1), node.size(2), node.size(3)}, {input.nb[1], input.nb[2], input.nb[3]}};
    Routing routing{node.src[0]->size(2)};
    if (api.kind(node) == Op::kMulMatId) {
        routing.choices = node.src[2]->data;
        routing.stride = node.src[2]->nb[1];
        if (input.ne[1] == 1) rows.strides[0] = 0;  // all of a token's experts take the same row
    }
    const size_t tokens = routing.choices ? rows.count() / rows.counts[0] : routing.experts == 1 ? rows.count() : 0;
    if (tokens && tokens == padding.size()) routing.padding = padding.data();
    return std::make_unique<Matmul>(kernels, rows, routing, workers, unpacked);
}

std::optional<RowKernels> ggml_row_kernels(const Tensor& weights) {
    const ggml::CpuTraits* traits = api.get_type_traits_cpu(weights.type);
    const auto convert = api.get_type_traits_cpu(traits->input_type)->from_float;
    if (!traits->dot || !convert || weights.ne[0] % api.get_type_traits(traits->input_type)->block_size) return {};
    return RowKernels{convert, traits->dot, api.row_size(traits->input_type, weights.ne[0])};
}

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

std::string type_name(const Tensor& tensor) { return api.get_type_traits(tensor.type)->name; }

std::string describe(const Tensor& node) {
    if (is_matmul(node)) return is_weight(*node.src[0]) ? type_name(*node.src[0]) + " weights" : "other matmuls";
    if (api.kind(node) != Op::kAttention) return api.op_desc(&node);
    return "attention with heads of " + std::to_string(node.src[1]->ne[0]) + " over " + type_name(*node.src[1]) +
           " and " + type_name(*node.src[2]);
}

// Returns the nodes that the writes to a cache depend on.
std::vector<Tensor*> cache_writers(std::span<Tensor* const> nodes) {
    std::unordered_set<const Tensor*> needed;
    std::vector<Tensor*> kept;
    for (Tensor* node : nodes | std::views::reverse) {
        const bool writes = api.computes(*node) && std::string_view(node->root()->name).starts_with("cache_");
        if (!writes && !needed.contains(node)) continue;
        needed.insert(std::begin(node->src), std::end(node->src));
        kept.push_back(node);
    }
    std::ranges::reverse(kept);
    return kept;
}

}  // namespace

void gather_matmuls(std::span<Tensor*> nodes) {
    for (size_t at = 0; at < nodes.size(); ++at) {
        const Tensor& first = *nodes[at];
        if (!is_matmul(first) || !is_weight(*first.src[0])) continue;
        for (size_t later = at + 1; later < std::min(nodes.size(), at + kLookAhead); ++later) {
            const Tensor& node = *nodes[later];
            if (api.kind(node) != Op::kView && node.view_src == first.src[1]->root()) break;  // writes to the input
            if (!same_rows(first, node) || node.src[0]->view_src || !is_weight(*node.src[0])) continue;
            std::rotate(&nodes[++at], &nodes[later], &nodes[later] + 1);
        }
    }
}

Rewriter::Rewriter(std::shared_ptr<Request> request)
    : request_(std::move(request)),
      weights_(request_->weights ? request_->weights : std::make_shared<PackedWeights>()),
      memory_(request_->memory = std::make_shared<ContextMemory>()) {}

bool Rewriter::rewrite(std::span<Tensor* const> nodes, size_t workers) {
    steps_.clear(), packing_nodes_.clear(), nodes_.clear(), visibilities_.clear();
    open_matmul_ = nullptr, tokens_ = 0;
    const Pass& pass = request_->pass;
    RecurrentGraph& recurrent = memory_->recurrent;
    if (!recurrent.match(nodes, pass.entries) && recurrent.holds_state()) return false;
    find_padding();
    const std::vector<Tensor*> writers = pass.fills_cache_only ? cache_writers(nodes) : std::vector<Tensor*>();
    for (Tensor* node : pass.fills_cache_only ? std::span(writers) : nodes) {
        const Op kind = api.kind(*node);
        if (!api.computes(*node) || recurrent.drops(*node)) continue;
        const bool rotates = kind == Op::kMulMat && node->op_params[1] == kHadamardHint;
        if (is_matmul(*node) && !rotates &&
            ((node == nodes.back() && take_short_list(*node)) || take_matmul(*node, workers)))
            continue;
        open_matmul_ = nullptr;
        if (kind == Op::kAttention && take_attention(*node, workers)) continue;
        if (std::unique_ptr<Job> job = recurrent.job_for(*node, request_->kernels, workers)) {
            nodes_.push_back(add_step(std::move(job)));
            continue;
        }
        if (kind == Op::kSetRows) note_writes(*node);
        if (kind == Op::kGetRows && is_weight(*node->src[0])) note_lookup(*node);
        if (kind == Op::kGetRows && is_input(node->src[1], ggml::kI32) && !is_weight(*node->src[0]->root()))
            has_all_rows_ = false;
        if (kind < Op::kRowWise && !rotates) note_fallback_ops(describe(*node));
        nodes_.push_back(node);
    }
    size_t bytes = 0;
    for (const Step& step : steps_) bytes = std::max(bytes, step.job->scratch_bytes());
    if (bytes > scratch_.size()) scratch_ = Pages(bytes);
    return true;
}

void Rewriter::find_padding() {
    padding_.clear();
    has_all_rows_ = true;
    if (!memory_->recurrent.holds_state()) return;
    for (const BatchEntry& entry : request_->pass.entries) {
        for (size_t row = 0; row < memory_->recurrent.rows(); ++row) padding_.push_back(row >= entry.rows);
    }
    if (!std::ranges::count(padding_, true)) padding_.clear();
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

bool Rewriter::take_matmul(const Tensor& node, size_t workers) {
    const Tensor& weights = *node.src[0];
    // Some models, such as Gemma 3n, compute a small matrix for each token.
    const bool of_one_token = weights.type == ggml::kF32 && weights.size(2) == tokens_ && node.size(2) == tokens_;
    if (!has_known_shape(node) || !(is_weight(weights) || (of_one_token && api.kind(node) == Op::kMulMat)))
        return false;
    const Kernels& kernels = request_->kernels;
    Matrix matrix{weights.data,  false,  api.type(weights).value_or(Type::F32), weights.size(1), weights.nb[1],
                  weights.nb[2], nullptr};
    std::optional<RowKernels> unpacked;
    if (can_pack(weights) && !kernels.multiply) {
        unpacked = scalar::row_kernels(*api.type(weights), weights.size(0));
    } else if (can_pack(weights) && request_->packs && !is_adapter(weights)) {
        // Not an adapter, whose matrices can be freed while the context lives, and others put at the same address.
        std::vector<std::unique_ptr<Job>> jobs;
        matrix = weights_->find(source_of(weights), jobs);
        for (auto& job : jobs) packing_nodes_.push_back(add_step(std::move(job)));
    } else if (!can_pack(weights)) {
        unpacked = ggml_row_kernels(weights);  // a row at a time, as ggml itself does for odd widths and rare types
        if (!unpacked) return false;
    }
    matrix.result = reinterpret_cast<float*>(node.data);
    if (unpacked || !open_matmul_ || !same_rows(*open_node_, node) ||
        !same_input(*api.type(*open_node_->src[0]), matrix.type)) {
        std::unique_ptr<Matmul> matmul = new_matmul(kernels, node, workers, unpacked,
                                                    std::span(padding_).first(has_all_rows_ ? padding_.size() : 0));
        open_matmul_ = matmul.get(), open_node_ = &node;
        nodes_.push_back(add_step(std::move(matmul)));
    }
    open_matmul_->add(matrix);
    if (unpacked) open_matmul_ = nullptr;
    return true;
}

// Takes a graph's last matmul, if its results are the logits, one for each token.
bool Rewriter::take_short_list(const Tensor& node) {
    const Tensor &weights = *node.src[0], &input = *node.src[1];
    const std::vector<size_t>& slots = request_->pass.output_slots;
    std::vector<ShortList>& lists = request_->short_lists;
    const auto fits = [&](size_t slot) {
        return slot + 1 < lists.size() && lists[0].size() + lists[slot + 1].size() <= node.size(0);
    };
    if (slots.size() != node.size(1) || !std::ranges::all_of(slots, fits) || node.ne[2] * node.ne[3] != 1) return false;
    if (std::string_view(node.name) != "result_output" || api.kind(node) != Op::kMulMat) return false;
    if (!has_known_shape(node) || !can_pack(weights) || !request_->kernels.multiply) return false;
    const auto multiply = [&](ShortList& list, size_t first, size_t rows, size_t column) {
        if (!list.size()) return;
        Matrix matrix = list.matrix(source_of(weights));
        matrix.result = reinterpret_cast<float*>(node.data) + first * node.size(0) + column;
        matrix.result_stride = node.size(0);
        const Rows inputs{input.data + first * input.nb[1], input.size(0), {rows, 1, 1}, {input.nb[1], 0, 0}};
        auto matmul = std::make_unique<Matmul>(request_->kernels, inputs, Routing{}, 0);
        matmul->add(matrix);
        nodes_.push_back(add_step(std::move(matmul)));
    };
    const size_t skipped = std::min(request_->pass.unwanted_outputs, slots.size() - 1);
    multiply(lists[0], skipped, slots.size() - skipped, 0);
    for (size_t first = skipped, end = skipped; first < slots.size(); first = end) {
        while (end < slots.size() && slots[end] == slots[first]) ++end;
        multiply(lists[slots[first] + 1], first, end - first, lists[0].size());
    }
    return request_->used_short_lists = true;
}

bool Rewriter::take_attention(const Tensor& node, size_t workers) {
    const Tensor &q = *node.src[0], &k = uncast(*node.src[1]), &v = uncast(*node.src[2]), *sinks = node.src[4];
    const auto parameter = [&](int index) { return std::bit_cast<float>(node.op_params[index]); };
    const float scale = parameter(0), alibi = parameter(1), soft_cap = parameter(2);
    const std::optional<CacheHead> keys = cache_head(k), values = cache_head(v);
    if (!keys || !values || alibi < 0 || soft_cap < 0 || k.ne[2] != v.ne[2] || q.ne[2] % k.ne[2]) return false;
    if (q.type != ggml::kF32 || !has_plain_rows(q) || node.type != ggml::kF32 || !api.is_contiguous(&node))
        return false;
    const Visibility* visible = visibility(node, alibi != 0);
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
                               .alibi = alibi,
                               .sinks = sinks ? reinterpret_cast<const float*>(sinks->data) : nullptr,
                               .output = reinterpret_cast<float*>(node.data)};
    for (const Tensor* cache : {node.src[1], node.src[2]}) {
        if (&uncast(*cache) != cache) std::erase(nodes_, cache);
    }
    nodes_.push_back(add_step(std::make_unique<Attention>(request_->kernels, layer, *visible, workers)));
    return true;
}

// The mask is read before the pass starts, so it must be one of the graph's inputs. Layers share it.
const Visibility* Rewriter::visibility(const Tensor& node, bool has_distances) {
    const Tensor &q = *node.src[0], &k = uncast(*node.src[1]), &v = uncast(*node.src[2]);
    const Tensor *mask = node.src[3], *cells = node.src[5];
    const auto write_order = memory_->write_order.find(k.root());
    if (write_order == memory_->write_order.end() || !is_input(mask, ggml::kF16) ||
        (cells && !is_input(cells, ggml::kI32)))
        return nullptr;
    if (mask->ne[1] < q.ne[1] || mask->ne[2] != 1 || mask->ne[3] != q.ne[3]) return nullptr;
    if (!cells && (mask->ne[0] != k.ne[1] || k.ne[3] != q.ne[3])) return nullptr;
    const size_t slice_cells = k.nb[3] / k.nb[1];
    if (k.ne[3] > 1 && (k.nb[3] != slice_cells * k.nb[1] || v.nb[3] != slice_cells * v.nb[1])) return nullptr;
    const auto [entry, fresh] = visibilities_.try_emplace(mask);
    if (fresh) {
        const auto* listed = cells ? reinterpret_cast<const int32_t*>(cells->data) : nullptr;
        const uint8_t* padding = padding_.size() == q.size(1) * q.size(3) ? padding_.data() : nullptr;
        entry->second = find_visibility({mask->data, mask->size(0), q.size(1), q.size(3), mask->nb[1], mask->nb[3],
                                         listed, slice_cells, k.view_offs / k.nb[1], padding, has_distances},
                                        write_order->second);
    }
    return entry->second ? &*entry->second : nullptr;
}

void Rewriter::note_writes(const Tensor& node) {
    const Tensor* cells = node.src[1];
    // Without flash attention, values are written a number at a time, and nothing of ours reads them.
    if (!is_input(cells, ggml::kI64) || node.ne[0] == 1) return;
    memory_->write_order[node.root()].write({reinterpret_cast<const int64_t*>(cells->data), cells->size(0)});
}

void Rewriter::note_lookup(const Tensor& node) {
    const Tensor& table = *node.src[0];
    tokens_ = tokens_ ? tokens_ : node.size(1);
    // llama.cpp maps every page of the file at first, though a pass reads only a few rows of a table of embeddings.
    if (request_->packs && is_mapped(table) && released_tables_.insert(&table).second)
        release_pages(table.data, table.size(1) * table.nb[1]);
}

void Rewriter::note_fallback_ops(const std::string& what) {
    const std::lock_guard lock(request_->mutex);
    request_->fallback_ops.insert(what);
}

}  // namespace echodraft::kernels
