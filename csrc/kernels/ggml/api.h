// The part of ggml's public interface that we use. It is found at run time, so that this module builds without
// llama.cpp and loads beside any version of it. `connect` refuses one that differs. Private structs are in hook.cpp.
#pragma once

#include <optional>
#include <string>

#include "kernels.h"

namespace echodraft::kernels::ggml {

struct Buffer;
struct BufferType;
struct Backend;
struct Device;
struct Graph;
struct Arena;  // ggml_context

struct Tensor {
    int type;
    Buffer* buffer;
    int64_t ne[4];  // numbers along each axis
    size_t nb[4];   // strides in bytes
    int op;
    int32_t op_params[16];
    int32_t flags;
    Tensor* src[10];
    Tensor* view_src;
    size_t view_offs;
    uint8_t* data;
    char name[64];
    void* extra;
    char padding[8];

    size_t size(int axis) const { return static_cast<size_t>(ne[axis]); }
    size_t count() const { return size(0) * size(1) * size(2) * size(3); }
    bool empty() const { return !ne[0] || !ne[1] || !ne[2] || !ne[3]; }
    const Tensor* root() const { return view_src ? view_src : this; }
};

constexpr int kF32 = 0, kF16 = 1, kI32 = 26, kI64 = 27, kTypeCount = 44;
constexpr int kCustomOp = 93, kOpCount = 101;
constexpr int32_t kInputFlag = 1, kOutputFlag = 2, kComputeFlag = 16;
constexpr int kWeightsUsage = 1;
constexpr int kSuccess = 0, kFailed = -1, kAllocationFailed = -2;

using CustomOp = void (*)(Tensor*, int index, int count, void* argument);

struct TypeTraits {
    const char* name;
    int64_t block_size, interleave;
    size_t block_bytes;
    bool quantised;
    void (*to_float)(const void*, float*, int64_t);
};

struct CpuTraits {
    decltype(RowKernels::convert) from_float;
    decltype(RowKernels::dot) dot;
    int input_type;
};

struct InitParams {
    size_t bytes;
    void* memory;
    bool no_alloc;
};

// clang-format off
#define ECHODRAFT_GGML_FUNCTIONS(F)                                                                                   \
    F(const char*, version, ())                                                                                       \
    F(const char*, op_name, (int))                                                                                    \
    F(const char*, op_desc, (const Tensor*))                                                                          \
    F(const TypeTraits*, get_type_traits, (int))                                                                      \
    F(const CpuTraits*, get_type_traits_cpu, (int))                                                                   \
    F(size_t, row_size, (int, int64_t))                                                                               \
    F(size_t, nbytes, (const Tensor*))                                                                                \
    F(bool, is_contiguous, (const Tensor*))                                                                           \
    F(Arena*, init, (InitParams))                                                                                     \
    F(void, free, (Arena*))                                                                                           \
    F(Tensor*, new_tensor_2d, (Arena*, int, int64_t, int64_t))                                                        \
    F(Tensor*, view_1d, (Arena*, Tensor*, int64_t, size_t))                                                           \
    F(Tensor*, custom_4d, (Arena*, int, int64_t, int64_t, int64_t, int64_t, Tensor**, int, CustomOp, int, void*))     \
    F(void, set_input, (Tensor*))                                                                                     \
    F(void*, get_data, (const Tensor*))                                                                               \
    F(const char*, get_name, (const Tensor*))                                                                         \
    F(Graph*, new_graph_custom, (Arena*, size_t, bool))                                                               \
    F(void, build_forward_expand, (Graph*, Tensor*))                                                                  \
    F(Tensor**, graph_nodes, (Graph*))                                                                                \
    F(size_t, backend_dev_count, ())                                                                                  \
    F(Device*, backend_dev_get, (size_t))                                                                             \
    F(int, backend_dev_type, (Device*))                                                                               \
    F(Device*, backend_dev_by_type, (int))                                                                            \
    F(Backend*, backend_dev_init, (Device*, const char*))                                                             \
    F(void*, backend_dev_backend_reg, (Device*))                                                                      \
    F(void, backend_free, (Backend*))                                                                                 \
    F(void, backend_cpu_set_n_threads, (Backend*, int))                                                               \
    F(const char*, backend_buffer_name, (Buffer*))                                                                    \
    F(BufferType*, backend_cpu_buffer_type, ())                                                                       \
    F(const char*, backend_buft_name, (BufferType*))                                                                  \
    F(void, backend_buffer_free, (Buffer*))                                                                           \
    F(void, backend_tensor_get, (const Tensor*, void*, size_t, size_t))                                               \
    F(void*, backend_buffer_get_base, (Buffer*))                                                                      \
    F(size_t, backend_buffer_get_size, (Buffer*))                                                                     \
    F(int, backend_buffer_get_usage, (Buffer*))                                                                       \
    F(bool, backend_buffer_is_host, (Buffer*))
// clang-format on

// clang-format off
enum class Op {
    kOther, kView, kMulMat, kMulMatId, kAttention,
    // ggml's ops from here on are batch-invariant.
    kRowWise, kSetRows, kGetRows, kCopy, kFill, kConcat, kConvolution, kDeltaRule, kScan, kAdd, kSub, kMul, kDiv,
    kScale, kClamp, kRmsNorm, kLayerNorm, kL2Norm, kUnary, kGlu, kRope, kSoftmax, kArgsort, kSumRows, kAddId, kCont
};
// clang-format on

struct Api {
#define ECHODRAFT_DECLARE(result, name, parameters) result(*name) parameters;
    ECHODRAFT_GGML_FUNCTIONS(ECHODRAFT_DECLARE)
#undef ECHODRAFT_DECLARE

    Op kind(const Tensor& tensor) const;
    bool computes(const Tensor& node) const;
    std::optional<Type> type(const Tensor& tensor) const;
    // A node that calls `function` on every thread.
    Tensor custom_node(CustomOp function, void* argument) const;

    Op ops[kOpCount];
    std::optional<Type> types[kTypeCount];
};

extern Api api;

// Fills `api` from a handle that dlopen gave for libllama. Throws std::runtime_error if anything is not as expected.
void connect(void* library);

void require(bool holds, const std::string& what);

}  // namespace echodraft::kernels::ggml
