#include "ggml/api.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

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
constexpr size_t kColumns = 256;  // a whole number of blocks in any type

constexpr std::string_view kViews[] = {"NONE", "RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE"};
// ggml gives each row of these to one thread, whole, so they are batch-invariant.
// clang-format off
constexpr std::string_view kRowWise[] = {
    "ARANGE", "ARGMAX", "DSV4_HC_COMB", "DSV4_HC_POST", "DSV4_HC_PRE", "DUP", "GATED_LINEAR_ATTN", "LOG", "MEAN", "PAD",
    "POOL_1D", "REPEAT", "ROPE_BACK", "RWKV_WKV6", "RWKV_WKV7", "SET", "SQR", "SQRT", "TOP_K"};
constexpr std::pair<std::string_view, Op> kNamedOps[] = {
    {"MUL_MAT", Op::kMulMat}, {"MUL_MAT_ID", Op::kMulMatId}, {"FLASH_ATTN_EXT", Op::kAttention},
    {"SET_ROWS", Op::kSetRows}, {"GET_ROWS", Op::kGetRows}, {"CPY", Op::kCopy}, {"CONT", Op::kCont},
    {"FILL", Op::kFill}, {"CONCAT", Op::kConcat},
    {"SSM_CONV", Op::kConvolution}, {"GATED_DELTA_NET", Op::kDeltaRule}, {"SSM_SCAN", Op::kScan},
    {"ADD", Op::kAdd}, {"SUB", Op::kSub}, {"MUL", Op::kMul}, {"DIV", Op::kDiv}, {"SCALE", Op::kScale},
    {"CLAMP", Op::kClamp}, {"RMS_NORM", Op::kRmsNorm}, {"NORM", Op::kLayerNorm}, {"L2_NORM", Op::kL2Norm},
    {"UNARY", Op::kUnary}, {"GLU", Op::kGlu}, {"ROPE", Op::kRope},
    {"SOFT_MAX", Op::kSoftmax}, {"ARGSORT", Op::kArgsort}, {"SUM_ROWS", Op::kSumRows}, {"ADD_ID", Op::kAddId}};
// clang-format on

struct CustomParams {
    CustomOp function;
    int threads;
    void* argument;
};
constexpr int kAllThreads = -1;

Op classify(std::string_view name) {
    if (std::ranges::count(kViews, name)) return Op::kView;
    if (std::ranges::count(kRowWise, name)) return Op::kRowWise;
    for (const auto& [known, op] : kNamedOps) {
        if (name == known) return op;
    }
    return Op::kOther;
}

#ifdef _WIN32
// Windows does not search a library's dependencies, as dlsym does.
void* find_symbol(void*, const char* name) {
    for (const char* library : {"ggml-base.dll", "ggml-cpu.dll", "ggml.dll"}) {
        if (const auto found = GetProcAddress(GetModuleHandleA(library), name)) return reinterpret_cast<void*>(found);
    }
    return nullptr;
}
#else
constexpr auto find_symbol = dlsym;
#endif

void do_nothing(Tensor*, int, int, void*) {}

// Has ggml build a few tensors, and reads them back through our struct.
void check_tensors() {
    Arena* context = api.init({1 << 16, nullptr, false});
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

// Has ggml decode random blocks until every entry of the type's codebook has turned up.
void learn_codebook(Random& random, Type type, const TypeTraits& theirs) {
    const Codebook& book = codebook(type);
    std::vector<bool> known(book.entries);
    for (size_t missing = book.entries; missing > 0;) {
        const std::vector<uint8_t> block = random_weights(random, type, kColumns);
        float numbers[kColumns];
        theirs.to_float(block.data(), numbers, kColumns);
        for (size_t first = 0; first < kColumns; first += book.width) {
            const CodedGroup group = read_group(type, block.data(), first / kBlock);
            const size_t at = first % kBlock, number = group.entries[at / book.width];
            if (known[number]) continue;
            const float scale = scalar::group_scale(type, block.data(), group.scales[at / 16]);
            uint32_t levels = 0;
            for (size_t i = 0; i < book.width; ++i) {
                const bool negative = (group.signs[at / 8] >> ((at + i) % 8)) & 1;
                const uint8_t* codes = negative ? book.codes + 8 : book.codes;
                const long code = std::lrint(numbers[first + i] / scale) + format(type).zero;
                const auto level = static_cast<uint32_t>(std::find(codes, codes + book.levels, code) - codes);
                require(level < book.levels, std::string("its ") + theirs.name + " has other levels");
                levels |= level << nibble_shift(i);
            }
            set_entry(type, number, levels);
            known[number] = true;
            --missing;
        }
    }
}

// Finds ggml's number for each of our types, and checks that both read random blocks as the same weights.
void find_types() {
    Random random(0);
    for (int number = 0; number < kTypeCount; ++number) {
        const TypeTraits* theirs = api.get_type_traits(number);
        const auto named = [&](const Format& ours) { return theirs->name && !std::strcmp(theirs->name, ours.name); };
        const Format* ours = std::ranges::find_if(kFormats, named);
        if (ours == std::end(kFormats)) continue;
        const auto type = static_cast<Type>(ours - kFormats);
        api.types[number] = type;
        const std::string fault = std::string("its ") + ours->name + " is another format";
        require(api.row_size(number, kColumns) == ours->row_bytes(kColumns), fault);
        if (type == Type::F32) continue;
        if (has_codebook(type)) learn_codebook(random, type, *theirs);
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

bool Api::computes(const Tensor& node) const {
    return kind(node) != Op::kView && !node.empty() && (node.flags & kComputeFlag);
}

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
#define ECHODRAFT_FIND(result, name, parameters)                                          \
    api.name = reinterpret_cast<decltype(api.name)>(find_symbol(library, "ggml_" #name)); \
    require(api.name, "it lacks ggml_" #name);
    ECHODRAFT_GGML_FUNCTIONS(ECHODRAFT_FIND)
#undef ECHODRAFT_FIND
    require(api.version() == kVersion, std::string("its ggml is version ") + api.version());
    check_tensors();
    for (int op = 0; op < kOpCount; ++op) api.ops[op] = classify(api.op_name(op));
    find_types();
}

}  // namespace echodraft::kernels::ggml
