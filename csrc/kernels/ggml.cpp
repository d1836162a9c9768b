#include "ggml.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string_view>

#include "cases.h"

namespace echodraft::kernels::ggml {

Api api;

namespace {

constexpr std::string_view kVersion = "1.0.0";

constexpr std::string_view kViews[] = {"NONE", "RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE"};
// ggml gives each row of these to one thread, whole, so they round alike in any batch.
constexpr std::string_view kRowWise[] = {
    "ADD",   "ADD_ID",   "ARANGE", "ARGSORT", "CLAMP",    "CONCAT", "CONT",     "CPY",    "DIV",      "DUP",
    "FILL",  "GET_ROWS", "GLU",    "L2_NORM", "MUL",      "NORM",   "PAD",      "REPEAT", "RMS_NORM", "ROPE",
    "SCALE", "SOFT_MAX", "SQR",    "SQRT",    "SSM_CONV", "SUB",    "SUM_ROWS", "TOP_K",  "UNARY"};

struct CustomParams {
    CustomOp function;
    int threads;
    void* argument;
};
constexpr int kAllThreads = -1;

Op classify(std::string_view name) {
    if (std::ranges::count(kViews, name)) return Op::kView;
    if (std::ranges::count(kRowWise, name)) return Op::kRowWise;
    if (name == "SET_ROWS") return Op::kSetRows;
    if (name == "MUL_MAT") return Op::kMulMat;
    if (name == "MUL_MAT_ID") return Op::kMulMatId;
    return name == "FLASH_ATTN_EXT" ? Op::kAttention : Op::kOther;
}

void do_nothing(Tensor*, int, int, void*) {}

// Has ggml build a few tensors, and reads them back through our struct.
void check_tensors() {
    Context* context = api.init({1 << 16, nullptr, false});
    require(context, "a context cannot be made");
    Tensor* matrix = api.new_tensor_2d(context, kI32, 3, 5);
    Tensor* view = api.view_1d(context, matrix, 2, 8);
    Tensor* custom = api.custom_4d(context, kF32, 1, 1, 1, 1, &view, 1, do_nothing, kAllThreads, matrix);
    api.set_input(matrix);
    CustomParams params;
    std::memcpy(&params, custom->op_params, sizeof params);
    const bool matches = matrix->type == kI32 && matrix->ne[1] == 5 && matrix->nb[1] == 12 &&
                         matrix->flags == kInputFlag && matrix->data == api.get_data(matrix) &&
                         matrix->name == api.get_name(matrix) && view->view_src == matrix && view->view_offs == 8 &&
                         custom->op == kCustomOp && custom->src[0] == view && params.function == do_nothing &&
                         params.argument == matrix && params.threads == kAllThreads;
    api.free(context);
    require(matches, "its tensors or its operations differ");
}

// Finds ggml's number for each of our types, and checks that both read random blocks as the same weights.
void find_types() {
    constexpr size_t kColumns = 256;
    Random random(0);
    for (int number = 0; number < kTypeCount; ++number) {
        const TypeTraits* theirs = api.get_type_traits(number);
        const auto named = [&](const Format& ours) { return theirs->name && !std::strcmp(theirs->name, ours.name); };
        const Format* ours = std::ranges::find_if(kFormats, named);
        if (ours == std::end(kFormats)) continue;
        const Type type = *(api.types[number] = static_cast<Type>(ours - kFormats));
        const std::string fault = std::string("its ") + ours->name + " is another format";
        require(api.row_size(number, kColumns) == ours->row_bytes(kColumns), fault);
        if (type == Type::F32) continue;
        const std::vector<uint8_t> row = random_weights(random, type, kColumns);
        float numbers[kColumns];
        theirs->to_float(row.data(), numbers, kColumns);
        for (size_t i = 0; i < kColumns; ++i) {
            require(std::fabs(numbers[i] - scalar::weight(type, row.data(), i)) <= 1e-5f * (1 + std::fabs(numbers[i])),
                    fault);
        }
    }
    require(api.types[kF32] == Type::F32 && api.types[kF16] == Type::F16, "its types are numbered differently");
}

}  // namespace

Op Api::kind(const Tensor& tensor) const { return tensor.op < kOpCount ? ops[tensor.op] : Op::kOther; }

std::optional<Type> Api::type(const Tensor& tensor) const {
    return tensor.type < kTypeCount ? types[tensor.type] : std::nullopt;
}

Tensor Api::custom_node(CustomOp function, void* argument) const {
    Tensor node{};
    std::ranges::fill(node.ne, 1);
    node.op = kCustomOp;
    node.flags = kComputeFlag;
    const CustomParams params{function, kAllThreads, argument};
    std::memcpy(node.op_params, &params, sizeof params);
    return node;
}

void require(bool holds, const std::string& what) {
    if (!holds) throw std::runtime_error("this llama.cpp is not the build that they were made for: " + what);
}

void connect(void* library) {
#define ECHODRAFT_FIND(result, name, parameters)                                    \
    api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, "ggml_" #name)); \
    require(api.name, "it lacks ggml_" #name);
    ECHODRAFT_GGML_FUNCTIONS(ECHODRAFT_FIND)
#undef ECHODRAFT_FIND
    require(api.version() == kVersion, std::string("its ggml is version ") + api.version());
    check_tensors();
    for (int op = 0; op < kOpCount; ++op) api.ops[op] = classify(api.op_name(op));
    find_types();
}

}  // namespace echodraft::kernels::ggml
