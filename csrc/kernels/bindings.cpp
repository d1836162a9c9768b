// The kernels as Python sees them. src/echodraft/_kernels.pyi has the types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cases.h"
#include "ggml/hook.h"
#include "ggml/hybrid_memory.h"
#include "ggml/trees.h"
#include "mapped_files.h"

namespace nb = nanobind;
using namespace echodraft::kernels;

namespace {

const Kernels& kernels_named(const std::string& name) {
    for (const Kernels* kernels : supported_kernels()) {
        if (name == kernels->name) return *kernels;
    }
    throw nb::value_error("This processor has no such instruction set.");
}

struct WeightsHandle {
    const std::shared_ptr<PackedWeights> packed = std::make_shared<PackedWeights>();
};

// Contexts share the control, and may outlive both this and the interpreter.
struct ControlHandle {
    ControlHandle(const std::string& instruction_set, bool keeps_packed, const WeightsHandle* weights)
        : control(
              new KernelControl{kernels_named(instruction_set), keeps_packed, weights ? weights->packed : nullptr}) {}
    const std::shared_ptr<KernelControl> control;
};

using SequenceTuple = std::tuple<size_t, size_t, size_t, size_t, bool>;
using TreeTuple = std::tuple<size_t, size_t, std::vector<size_t>>;

void describe_pass(const ControlHandle& handle, const std::vector<SequenceTuple>& entries,
                   std::vector<size_t> output_slots, bool fills_cache_only, size_t unwanted_outputs,
                   const std::vector<TreeTuple>& trees, size_t all_rows) {
    Pass& pass = handle.control->pass;
    pass = {{}, std::move(output_slots), fills_cache_only, unwanted_outputs, {}, all_rows};
    for (const auto& [slot, first_row, parents] : trees) {
        if (first_row + parents.size() >= all_rows) throw nb::value_error("The tree is not within the pass.");
        pass.trees.emplace_back(slot, first_row, parents);
    }
    for (const auto& [slot, rows, drafted, pending, fresh] : entries) {
        const auto tree = std::ranges::find(pass.trees, slot, &Tree::slot);
        if (tree != pass.trees.end() && tree->rows() != rows) throw nb::value_error("Each row needs a parent.");
        pass.entries.push_back({slot, rows, drafted, pending, fresh, tree == pass.trees.end() ? nullptr : &*tree});
    }
    handle.control->used_short_lists = handle.control->split_trees = false;
}

// The tensor is forgotten, since llama.cpp frees it with its graph.
bool take_output_states(const ControlHandle& handle, nb::ndarray<float, nb::ndim<2>, nb::c_contig> states) {
    const ggml::Tensor* tensor = std::exchange(handle.control->output_states, nullptr);
    if (!tensor || tensor->type != ggml::kF32 || !ggml::api.is_contiguous(tensor)) return false;
    if (tensor->size(0) != states.shape(1) || tensor->count() != states.size()) return false;
    ggml::api.backend_tensor_get(tensor, states.data(), 0, states.nbytes());
    return true;
}

// Each is streams, distance and level.
using PrefetchChoice = std::tuple<size_t, size_t, size_t>;
using TuningChoice = std::tuple<PrefetchChoice, PrefetchChoice, size_t, size_t>;

Prefetch prefetch_of(const PrefetchChoice& choice) {
    const auto& [streams, distance, level] = choice;
    if (streams < 1 || streams > kMostStreams || level > static_cast<size_t>(CacheLevel::kSecond)) {
        throw nb::value_error("The kernels have no such way to prefetch.");
    }
    return {streams, distance, static_cast<CacheLevel>(level)};
}

Tuning tuning_of(const TuningChoice& choice) {
    const auto& [few_rows, many_rows, batch_bytes, private_inputs] = choice;
    return {prefetch_of(few_rows), prefetch_of(many_rows), batch_bytes, private_inputs};
}

TuningChoice choice_of(const Tuning& tuning) {
    const auto choice = [](const Prefetch& prefetch) {
        return PrefetchChoice{prefetch.streams, prefetch.distance, static_cast<size_t>(prefetch.level)};
    };
    return {choice(tuning.few_rows), choice(tuning.many_rows), tuning.batch_bytes, tuning.private_inputs};
}

void start_timing(const ControlHandle& handle, const std::vector<TuningChoice>& trials) {
    std::vector<Tuning> tunings;
    for (const TuningChoice& trial : trials) tunings.push_back(tuning_of(trial));
    handle.control->trials = std::move(tunings);
    handle.control->profiling = true;
}

auto stop_timing(const ControlHandle& handle) {
    KernelControl& control = *handle.control;
    std::vector<std::tuple<std::string, size_t, std::optional<size_t>, double>> times;
    for (const StepTime& step : control.step_times) {
        times.emplace_back(step.ops, step.barriers, step.trial, step.seconds);
    }
    control.trials.clear();
    control.step_times.clear();
    control.profiling = false;
    return times;
}

}  // namespace

NB_MODULE(_kernels, module) {
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
        return names;
    });
    module.def("passes_self_test", [](const std::string& name) { return passes_self_test(kernels_named(name)); });
    module.def("install", [](uintptr_t library) { install(reinterpret_cast<void*>(library)); });
    module.def("parts_of_hybrid_memory", [](uintptr_t library, uintptr_t memory) {
        const MemoryParts parts =
            parts_of_hybrid_memory(reinterpret_cast<void*>(library), reinterpret_cast<void*>(memory));
        return std::tuple{reinterpret_cast<uintptr_t>(parts.attention), reinterpret_cast<uintptr_t>(parts.recurrent)};
    });
    module.def(
        "enable_for_thread", [](const ControlHandle* handle) { enable_for_thread(handle ? handle->control : nullptr); },
        nb::arg().none());
    module.attr("MOST_TREE_ROWS") = Tree::kMostRows;
    module.def("guard_mapping", guard_mapping);
    module.def("release_mapping", release_mapping);
    nb::class_<WeightsHandle>(module, "PackedWeights").def(nb::init<>());
    nb::class_<ControlHandle>(module, "KernelControl")
        .def(nb::init<const std::string&, bool, const WeightsHandle*>(), nb::arg("instruction_set"),
             nb::arg("keeps_packed"), nb::arg("weights").none())
        .def("describe_pass", describe_pass, nb::arg("entries") = nb::tuple(), nb::arg("output_slots") = nb::tuple(),
             nb::arg("fills_cache_only") = false, nb::arg("unwanted_outputs") = 0, nb::arg("trees") = nb::tuple(),
             nb::arg("rows") = 0)
        .def("move_path_to_front",
             [](const ControlHandle& handle, size_t slot, const std::vector<size_t>& path) {
                 if (handle.control->memory) move_path_to_front(*handle.control->memory, slot, path);
             })
        .def("take_output_states", take_output_states, nb::arg().noconvert())
        .def_prop_rw(
            "tuning", [](const ControlHandle& handle) { return choice_of(handle.control->tuning); },
            [](const ControlHandle& handle, const TuningChoice& choice) { handle.control->tuning = tuning_of(choice); })
        .def("start_timing", start_timing, nb::arg("trials") = nb::tuple())
        .def("stop_timing", stop_timing)
        .def("add_short_list",
             [](const ControlHandle& handle, size_t capacity) { handle.control->short_lists.emplace_back(capacity); })
        .def("put_in_short_list",
             [](const ControlHandle& handle, size_t list, size_t first, const std::vector<uint32_t>& tokens,
                size_t size) { handle.control->short_lists.at(list).put(first, tokens, size); })
        .def("commit",
             [](const ControlHandle& handle, size_t slot, size_t pending) {
                 const KernelControl& control = *handle.control;
                 if (control.memory) control.memory->recurrent.commit(control.kernels, slot, pending);
             })
        .def("save_sequence",
             [](const ControlHandle& handle, size_t slot, const nb::callable& copy) {
                 const std::vector<uint64_t> write_order = save_sequence(*handle.control, slot, [&] { copy(); });
                 return nb::bytes(write_order.data(), write_order.size() * sizeof(uint64_t));
             })
        .def("restore_sequence",
             [](const ControlHandle& handle, size_t slot, const nb::bytes& saved, const nb::callable& copy) {
                 std::vector<uint64_t> write_order(saved.size() / sizeof(uint64_t));
                 std::copy_n(saved.c_str(), write_order.size() * sizeof(uint64_t),
                             reinterpret_cast<char*>(write_order.data()));
                 return restore_sequence(*handle.control, slot, std::move(write_order), [&] { copy(); });
             })
        .def_prop_ro("holds_recurrent_state",
                     [](const ControlHandle& handle) {
                         return handle.control->memory && handle.control->memory->recurrent.holds_state();
                     })
        .def_prop_ro("used_short_lists", [](const ControlHandle& handle) { return handle.control->used_short_lists; })
        .def_prop_ro("split_trees", [](const ControlHandle& handle) { return handle.control->split_trees; })
        .def_prop_ro("fallback_ops", [](const ControlHandle& handle) {
            const std::lock_guard lock(handle.control->mutex);
            return handle.control->fallback_ops;
        });
}
