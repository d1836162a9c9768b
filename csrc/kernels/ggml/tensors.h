// Questions about ggml's tensors that several patterns ask.
#pragma once

#include <bit>
#include <string_view>

#include "ggml/api.h"
#include "ops/chain.h"

namespace echodraft::kernels::ggml {

inline bool is_matmul(const Tensor& node) { return api.kind(node) == Op::kMulMat || api.kind(node) == Op::kMulMatId; }

// llama.cpp does not mark a LoRA adapter's matrices as weights.
inline bool is_adapter(const Tensor& tensor) {
    return std::string_view(tensor.name).find(".lora_") != std::string_view::npos;
}

inline bool is_weight(const Tensor& tensor) {
    return tensor.buffer && api.backend_buffer_is_host(tensor.buffer) &&
           (api.backend_buffer_get_usage(tensor.buffer) == kWeightsUsage || is_adapter(tensor));
}

inline bool is_cache(const Tensor& tensor) { return std::string_view(tensor.root()->name).starts_with("cache_"); }

inline bool is_mapped(const Tensor& weights) {
    return std::string_view(api.backend_buffer_name(weights.buffer)) == "CPU_Mapped";
}

// An input is set before the pass starts, and so can be read while the plan is bound.
inline bool is_input(const Tensor* tensor, int type) {
    return tensor && (tensor->flags & kInputFlag) && tensor->type == type && api.is_contiguous(tensor);
}

inline bool has_plain_rows(const Tensor& tensor) {
    return tensor.nb[0] == api.get_type_traits(tensor.type)->block_bytes;
}

inline bool has_float_rows(const Tensor* tensor) { return tensor->type == kF32 && tensor->nb[0] == sizeof(float); }

inline bool same_shape(const Tensor& a, const Tensor& b) { return std::ranges::equal(a.ne, b.ne); }

inline bool overlap(const Tensor& a, const Tensor& b) {
    return a.data < b.data + api.nbytes(&b) && b.data < a.data + api.nbytes(&a);
}

inline float float_parameter(const Tensor& node, int index) { return std::bit_cast<float>(node.op_params[index]); }

inline std::string type_name(const Tensor& tensor) { return api.get_type_traits(tensor.type)->name; }

inline Rows rows_of(const Tensor& tensor) {
    return {tensor.data, {tensor.size(1), tensor.size(2), tensor.size(3)}, {tensor.nb[1], tensor.nb[2], tensor.nb[3]}};
}

// Takes each number of a tensor of up to three axes as a row.
inline Rows numbers_of(const Tensor& tensor) {
    return {tensor.data, {tensor.size(0), tensor.size(1), tensor.size(2)}, {tensor.nb[0], tensor.nb[1], tensor.nb[2]}};
}

}  // namespace echodraft::kernels::ggml
