// Everything that depends on ggml's private structs, as llama-cpp-python 0.3.38 has them.
//
// Three of the CPU device's functions are wrapped, and pass straight through unless the calling thread has enabled the
// kernels. Then llama.cpp leaves the weights as the file has them, and the context's back end has its graphs rewritten
// before ggml runs them. Our jobs are custom nodes there, so they run on ggml's own threads and the graph is not split.
#include "ggml/hook.h"

#include <cstring>

#include "ggml/patterns/patterns.h"
#include "ggml/rewriter.h"

namespace echodraft::kernels {

struct ggml::Graph {
    int capacity, node_count, leaf_count;
    Tensor** nodes;
    void *gradients, *accumulators, *leaves;
    int32_t* use_counts;  // for each place in a hash table of all its tensors
    size_t hash_size;
    uint32_t* hash_used;  // a bit for each place
    const Tensor** hash_keys;
    int order;
    uint64_t uid;
};

struct ggml::Device {
    const char* (*name)(Device*);
    void* describing[4];
    Backend* (*init_backend)(Device*, const char*);
    void* buffers[3];
    bool (*supports_op)(Device*, const Tensor*);
    void* others[5];
    void *registry, *context;
};

struct ggml::Buffer {
    void* free;
    void* (*base)(Buffer*);
    void* setting_up[2];
    void (*set)(Buffer*, Tensor*, const void*, size_t offset, size_t bytes);
    void (*get)(Buffer*, const Tensor*, void*, size_t offset, size_t bytes);
    void* copying[3];
    void (*clear)(Buffer*, uint8_t value);
};

struct ggml::BufferType {
    const char* (*name)(BufferType*);
    Buffer* (*allocate)(BufferType*, size_t);
};

struct ggml::Backend {
    struct Cpu {
        int threads;
    };

    void* guid;
    const char* (*name)(Backend*);
    void (*free)(Backend*);
    void* transfers_and_plans[10];
    int (*compute)(Backend*, Graph*);
    void* events[2];
    void (*optimise)(Backend*, Graph*, void*);
    Device* device;
    Cpu* cpu;
};

namespace {

using namespace ggml;

constexpr int kCpuDevice = 0, kAccelerator = 3, kDefaultThreads = 4;

Device stock_device;
Backend stock_backend;
BufferType stock_buffers;
Buffer stock_buffer;
thread_local std::shared_ptr<KernelControl> thread_control;

// ggml only ever holds a pointer to a back end, so ours is a copy with more behind it.
struct Hooked : Backend {
    Backend* stock;
    Rewriter rewriter;
};

std::span<Tensor*> nodes_of(Graph* graph) { return {graph->nodes, static_cast<size_t>(graph->node_count)}; }

bool is_occupied(const Graph& graph, size_t place) { return (graph.hash_used[place / 32] >> (place % 32)) & 1; }

const Tensor* find_tensor(const Graph& graph, std::string_view name, int32_t flag) {
    for (size_t word = 0; word * 32 < graph.hash_size; ++word) {
        for (uint32_t used = graph.hash_used[word]; used; used &= used - 1) {
            const Tensor* tensor = graph.hash_keys[word * 32 + static_cast<size_t>(std::countr_zero(used))];
            if ((tensor->flags & flag) && tensor->name == name) return tensor;
        }
    }
    return nullptr;
}

size_t count_uses(const Graph& graph, const Tensor& tensor) {
    size_t place = (reinterpret_cast<uintptr_t>(&tensor) >> 4) % graph.hash_size;
    for (size_t tried = 0; tried < graph.hash_size; ++tried) {
        if (!is_occupied(graph, place)) break;
        if (graph.hash_keys[place] == &tensor) return static_cast<size_t>(graph.use_counts[place]);
        ++place;
        if (place == graph.hash_size) place = 0;
    }
    return 0;
}

int compute(Backend* backend, Graph* graph) {
    // The copy keeps the use counts, which ggml consults when it fuses the nodes that we leave to it.
    const auto compute_nodes = [=](std::span<Tensor*> nodes) {
        Graph copy = *graph;
        copy.nodes = nodes.data();
        copy.node_count = static_cast<int>(nodes.size());
        return nodes.empty() ? kSuccess : stock_backend.compute(backend, &copy);
    };
    const GraphView view{nodes_of(graph), graph->uid, [=](const Tensor& tensor) { return count_uses(*graph, tensor); },
                         [=](std::string_view name, int32_t flag) { return find_tensor(*graph, name, flag); }};
    const int threads = backend->cpu->threads > 0 ? backend->cpu->threads : kDefaultThreads;
    return static_cast<Hooked*>(backend)->rewriter.run(view, static_cast<size_t>(threads), compute_nodes);
}

Backend* init_backend(Device* device, const char* parameters) {
    Backend* stock = stock_device.init_backend(device, parameters);
    if (!stock || !thread_control) return stock;
    auto* hooked = new Hooked{*stock, stock, Rewriter(thread_control)};
    hooked->compute = compute;
    hooked->optimise = [](Backend*, Graph* graph, void*) { gather_matmuls(nodes_of(graph)); };
    hooked->free = [](Backend* backend) {
        const std::unique_ptr<Hooked> owned(static_cast<Hooked*>(backend));
        stock_backend.free(owned->stock);
    };
    return hooked;
}

// The loader asks about each weight with an empty buffer of each kind. Those that are not plain memory would repack it.
bool supports_op(Device* device, const Tensor* op) {
    Buffer* buffer = thread_control && op->src[0] ? op->src[0]->buffer : nullptr;
    if (buffer && api.backend_buffer_get_size(buffer) == 0 && !api.backend_buffer_is_host(buffer)) return false;
    return stock_device.supports_op(device, op);
}

// llama.cpp gives every context the accelerators of its build, such as BLAS. They would take the products of large
// passes, and round them differently. A context on our kernels gets each with a device that declines all work.
struct Accelerator {
    Device stock, declining;
};
std::unordered_map<const Device*, Accelerator> accelerators;

Backend* init_accelerator(Device* device, const char* parameters) {
    Accelerator& accelerator = accelerators.at(device);
    Backend* backend = accelerator.stock.init_backend(device, parameters);
    if (backend && thread_control) backend->device = &accelerator.declining;
    return backend;
}

void hook_accelerators() {
    for (size_t index = 0; index < api.backend_dev_count(); ++index) {
        Device* device = api.backend_dev_get(index);
        if (api.backend_dev_type(device) != kAccelerator) continue;
        accelerators[device] = {*device, *device};
        accelerators[device].declining.supports_op = [](Device*, const Tensor*) { return false; };
        device->init_backend = init_accelerator;
    }
}

// A save or restore of one sequence that is under way on this thread.
// llama.cpp restores a sequence's cells in the order in which it saved them.
struct Transfer {
    static inline thread_local Transfer* current = nullptr;

    Transfer(const KernelControl& control, size_t sequence_slot, std::vector<uint64_t> saved = {})
        : memory(control.memory), slot(sequence_slot), write_order(std::move(saved)) {
        current = this;
    }
    ~Transfer() { current = nullptr; }

    void each_cell(const Tensor& tensor, size_t offset, size_t bytes, auto visit) {
        if (!memory || !memory->write_order.contains(tensor.root())) return;
        WriteOrder& cache = memory->write_order.at(tensor.root());
        const size_t stride = tensor.root()->nb[1], first = (tensor.view_offs + offset) / stride;
        for (size_t cell = first; cell < first + bytes / stride; ++cell) visit(cache, cell);
    }

    // Returns where the bytes lie, if they are part of a recurrent state that we hold.
    static uint8_t* own_state(const Tensor& tensor, size_t offset, size_t bytes) {
        if (!current || !current->memory) return nullptr;
        uint8_t* state = current->memory->recurrent.state_in(tensor, current->slot);
        const size_t row_offset = offset % tensor.nb[1];
        if (!state || row_offset + bytes > tensor.nb[1]) return nullptr;
        return state + row_offset;
    }

    const std::shared_ptr<ContextMemory> memory;
    const size_t slot;
    std::vector<uint64_t> write_order;
    size_t restored = 0;
};

void get_tensor(Buffer* buffer, const Tensor* tensor, void* data, size_t offset, size_t bytes) {
    if (const uint8_t* state = Transfer::own_state(*tensor, offset, bytes)) {
        std::memcpy(data, state, bytes);
        return;
    }
    stock_buffer.get(buffer, tensor, data, offset, bytes);
    if (Transfer* transfer = Transfer::current) {
        transfer->each_cell(*tensor, offset, bytes, [&](WriteOrder& cache, size_t cell) {
            transfer->write_order.push_back(cache.written_at(cell));
        });
    }
}

void set_tensor(Buffer* buffer, Tensor* tensor, const void* data, size_t offset, size_t bytes) {
    if (uint8_t* state = Transfer::own_state(*tensor, offset, bytes)) {
        std::memcpy(state, data, bytes);
        return;
    }
    stock_buffer.set(buffer, tensor, data, offset, bytes);
    if (Transfer* transfer = Transfer::current) {
        transfer->each_cell(*tensor, offset, bytes, [&](WriteOrder& cache, size_t cell) {
            const size_t at = transfer->restored++;
            if (at < transfer->write_order.size()) cache.restore(cell, transfer->write_order[at]);
        });
    }
}

// llama.cpp clears a KV cache as it makes it, which would take all its memory at once. On Linux, pages that are given
// back read as zeros, and take room only when they are written again.
void clear(Buffer* buffer, uint8_t value) {
#ifdef __linux__
    auto* start = static_cast<uint8_t*>(api.backend_buffer_get_base(buffer));
    const size_t bytes = api.backend_buffer_get_size(buffer), edge = std::min(bytes, page_bytes());
    if (value == 0 && release_pages(start, bytes)) {
        std::memset(start, 0, edge);
        std::memset(start + bytes - edge, 0, edge);
        return;
    }
#endif
    stock_buffer.clear(buffer, value);
}

Buffer* allocate(BufferType* type, size_t bytes) {
    Buffer* buffer = stock_buffers.allocate(type, bytes);
    if (!buffer || !thread_control) return buffer;
    // Attention reads the KV cache in long strides, which on small pages would miss the TLB at nearly every cell.
    prefer_huge_pages(api.backend_buffer_get_base(buffer), bytes);
    buffer->get = get_tensor;
    buffer->set = set_tensor;
    buffer->clear = clear;
    return buffer;
}

void check_buffers(BufferType* type) {
    require(type->name(type) == api.backend_buft_name(type), "its buffer types are laid out differently");
    Buffer* buffer = type->allocate(type, 64);
    require(buffer, "a buffer cannot be made");
    stock_buffer = *buffer;
    bool matches =
        buffer->base(buffer) == api.backend_buffer_get_base(buffer) && !buffer->setting_up[0] && buffer->clear;
    if (matches) {
        buffer->clear(buffer, 7);
        matches = static_cast<uint8_t*>(buffer->base(buffer))[63] == 7;
    }
    api.backend_buffer_free(buffer);
    require(matches, "its buffers are laid out differently");
}

void check_graph() {
    Arena* context = api.init({1 << 16, nullptr, false});
    require(context, "a context cannot be made");
    Graph* graph = api.new_graph_custom(context, 7, false);
    Tensor* view = api.view_1d(context, api.new_tensor_2d(context, kF32, 2, 2), 1, 0);
    api.build_forward_expand(graph, view);
    const bool matches = graph->capacity == 7 && graph->node_count == 1 && graph->nodes == api.graph_nodes(graph) &&
                         static_cast<void*>(graph->nodes) == graph + 1 && view->flags == kComputeFlag &&
                         count_uses(*graph, *view->src[0]) == 1 && count_uses(*graph, *view) == 0;
    api.free(context);
    require(matches, "its graphs are laid out differently");
}

void check_backend(Device* device) {
    require(device && device->registry == api.backend_dev_backend_reg(device), "its devices are laid out differently");
    Backend* backend = api.backend_dev_init(device, nullptr);
    require(backend, "its CPU back end does not start");
    api.backend_cpu_set_n_threads(backend, 37);
    stock_backend = *backend;
    const bool matches = backend->device == device && backend->compute && !backend->events[0] && !backend->optimise &&
                         backend->cpu->threads == 37;
    api.backend_free(backend);
    require(matches, "its back ends are laid out differently");
}

}  // namespace

void install(void* library) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (stock_device.init_backend) return;
    connect(library);
    check_graph();
    Device* device = api.backend_dev_by_type(kCpuDevice);
    check_backend(device);
    BufferType* buffers = api.backend_cpu_buffer_type();
    check_buffers(buffers);
    stock_buffers = *buffers;
    buffers->allocate = allocate;
    stock_device = *device;
    device->init_backend = init_backend;
    device->supports_op = supports_op;
    hook_accelerators();
}

void enable_for_thread(std::shared_ptr<KernelControl> control) { thread_control = std::move(control); }

std::vector<uint64_t> save_sequence(const KernelControl& control, size_t slot, const std::function<void()>& copy) {
    Transfer transfer(control, slot);
    copy();
    return std::move(transfer.write_order);
}

bool restore_sequence(const KernelControl& control, size_t slot, std::vector<uint64_t> write_order,
                      const std::function<void()>& copy) {
    Transfer transfer(control, slot, std::move(write_order));
    copy();
    return transfer.restored == transfer.write_order.size();
}

}  // namespace echodraft::kernels
