// The kernels as Python sees them. src/echodraft/_kernels.pyi has the types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cases.h"
#include "hook.h"

namespace nb = nanobind;
using namespace echodraft::kernels;

namespace {

const Kernels& named(const std::string& name) {
    for (const Kernels* kernels : supported_kernels()) {
        if (name == kernels->name) return *kernels;
    }
    throw nb::value_error("This processor has no such instruction set.");
}

// Contexts share the request, and may outlive both this and the interpreter.
struct RequestHandle {
    RequestHandle(const std::string& instruction_set, bool packs, bool insists)
        : request(new Request{named(instruction_set), packs, insists}) {}
    const std::shared_ptr<Request> request;
};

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
    nb::class_<RequestHandle>(module, "Request")
        .def(nb::init<const std::string&, bool, bool>(), nb::arg("instruction_set"), nb::arg("packs"),
             nb::arg("insists"))
        .def("save_ages",
             [](const RequestHandle& handle, const nb::callable& copy) {
                 const std::vector<uint64_t> ages = save_ages(*handle.request, [&] { copy(); });
                 return nb::bytes(ages.data(), ages.size() * sizeof(uint64_t));
             })
        .def("restore_ages",
             [](const RequestHandle& handle, const nb::bytes& saved, const nb::callable& copy) {
                 std::vector<uint64_t> ages(saved.size() / sizeof(uint64_t));
                 std::copy_n(saved.c_str(), ages.size() * sizeof(uint64_t), reinterpret_cast<char*>(ages.data()));
                 return restore_ages(*handle.request, std::move(ages), [&] { copy(); });
             })
        .def_prop_ro("uncovered", [](const RequestHandle& handle) {
            const std::lock_guard lock(handle.request->mutex);
            return handle.request->uncovered;
        });
}
