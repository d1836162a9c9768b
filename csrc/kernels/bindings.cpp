// The kernels as Python sees them. src/echodraft/_kernels.pyi has the types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cases.h"
#include "ggml/hook.h"
#include "mapped_files.h"

namespace nb = nanobind;
using namespace echodraft::kernels;

namespace {

const Kernels& named(const std::string& name) {
    for (const Kernels* kernels : supported_kernels()) {
        if (name == kernels->name) return *kernels;
    }
    throw nb::value_error("This processor has no such instruction set.");
}

struct Weights {
    const std::shared_ptr<PackedWeights> packed = std::make_shared<PackedWeights>();
};

// Contexts share the request, and may outlive both this and the interpreter.
struct RequestHandle {
    RequestHandle(const std::string& instruction_set, bool packs, const Weights* weights)
        : request(new Request{named(instruction_set), packs, weights ? weights->packed : nullptr}) {}
    const std::shared_ptr<Request> request;
};

using Entry = std::tuple<size_t, size_t, size_t, size_t, bool>;

void describe_pass(const RequestHandle& handle, const std::vector<Entry>& entries, std::vector<size_t> output_slots,
                   bool fills_cache_only, size_t unwanted_outputs) {
    Pass& pass = handle.request->pass = {{}, std::move(output_slots), fills_cache_only, unwanted_outputs};
    for (const auto& [slot, rows, drafted, pending, fresh] : entries) {
        pass.entries.push_back({slot, rows, drafted, pending, fresh});
    }
    handle.request->used_short_lists = false;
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

void start_timing(const RequestHandle& handle, const std::vector<TuningChoice>& trials) {
    std::vector<Tuning> tunings;
    for (const TuningChoice& trial : trials) tunings.push_back(tuning_of(trial));
    handle.request->trials = std::move(tunings);
    handle.request->times_steps = true;
}

auto stop_timing(const RequestHandle& handle) {
    Request& request = *handle.request;
    std::vector<std::tuple<std::string, size_t, std::optional<size_t>, double>> times;
    for (const StepTime& step : request.step_times)
        times.emplace_back(step.ops, step.barriers, step.trial, step.seconds);
    request.trials.clear();
    request.step_times.clear();
    request.times_steps = false;
    return times;
}

}  // namespace

NB_MODULE(_kernels, module) {
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
        return names;
    });
    module.def("passes_self_test", [](const std::string& name) { return passes_self_test(named(name)); });
    module.def("install", [](uintptr_t library) { install(reinterpret_cast<void*>(library)); });
    module.def(
        "ask", [](const RequestHandle* handle) { ask(handle ? handle->request : nullptr); }, nb::arg().none());
    module.def("guard_mapping", guard_mapping);
    module.def("release_mapping", release_mapping);
    nb::class_<Weights>(module, "PackedWeights").def(nb::init<>());
    nb::class_<RequestHandle>(module, "Request")
        .def(nb::init<const std::string&, bool, const Weights*>(), nb::arg("instruction_set"), nb::arg("packs"),
             nb::arg("weights").none())
        .def("describe_pass", describe_pass, nb::arg("entries") = nb::tuple(), nb::arg("output_slots") = nb::tuple(),
             nb::arg("fills_cache_only") = false, nb::arg("unwanted_outputs") = 0)
        .def_prop_rw(
            "tuning", [](const RequestHandle& handle) { return choice_of(handle.request->tuning); },
            [](const RequestHandle& handle, const TuningChoice& choice) { handle.request->tuning = tuning_of(choice); })
        .def("start_timing", start_timing, nb::arg("trials") = nb::tuple())
        .def("stop_timing", stop_timing)
        .def("add_short_list",
             [](const RequestHandle& handle, size_t capacity) { handle.request->short_lists.emplace_back(capacity); })
        .def("put_in_short_list",
             [](const RequestHandle& handle, size_t list, size_t first, const std::vector<uint32_t>& tokens,
                size_t size) { handle.request->short_lists.at(list).put(first, tokens, size); })
        .def("commit",
             [](const RequestHandle& handle, size_t slot, size_t pending) {
                 const Request& request = *handle.request;
                 if (request.memory) request.memory->recurrent.commit(request.kernels, slot, pending);
             })
        .def("save_sequence",
             [](const RequestHandle& handle, size_t slot, const nb::callable& copy) {
                 const std::vector<uint64_t> write_order = save_sequence(*handle.request, slot, [&] { copy(); });
                 return nb::bytes(write_order.data(), write_order.size() * sizeof(uint64_t));
             })
        .def("restore_sequence",
             [](const RequestHandle& handle, size_t slot, const nb::bytes& saved, const nb::callable& copy) {
                 std::vector<uint64_t> write_order(saved.size() / sizeof(uint64_t));
                 std::copy_n(saved.c_str(), write_order.size() * sizeof(uint64_t),
                             reinterpret_cast<char*>(write_order.data()));
                 return restore_sequence(*handle.request, slot, std::move(write_order), [&] { copy(); });
             })
        .def_prop_ro("holds_recurrent_state",
                     [](const RequestHandle& handle) {
                         return handle.request->memory && handle.request->memory->recurrent.holds_state();
                     })
        .def_prop_ro("used_short_lists", [](const RequestHandle& handle) { return handle.request->used_short_lists; })
        .def_prop_ro("fallback_ops", [](const RequestHandle& handle) {
            const std::lock_guard lock(handle.request->mutex);
            return handle.request->fallback_ops;
        });
}
