// The back end as a Python module. builder.py compiles this file for the torch that is installed.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.h"

#include <pybind11/chrono.h>

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace topocomm {
namespace {

// gloo's own, where torch gives them out.
c10::intrusive_ptr<c10d::Backend::Options> options_of(c10d::Backend &gloo, std::chrono::milliseconds timeout) {
#if TORCH_MINOR >= 9
    if (c10d::debug_level() != c10d::DebugLevel::Detail) return gloo.getBackendOptions();
#endif
    return c10::make_intrusive<c10d::Backend::Options>(gloo.getBackendName(), timeout);
}

// Puts topocomm in gloo's place in a group. `number` is that of its `Served`.
void serve(c10d::ProcessGroup &group, int number, const std::string &title, std::chrono::milliseconds timeout) {
    const BackendPointer gloo = group.getBackend(c10::DeviceType::CPU);
    const auto ours = c10::make_intrusive<Backend>(gloo, number, title, options_of(*gloo, timeout));
    for (auto &[device, each] : group.deviceTypeToBackend_)
        if (each == gloo) each = ours;
    // gloo keeps the entry of its type, which torch casts to gloo's class. This one is for what goes to all the back ends.
    group.backendTypeToBackend_[c10d::ProcessGroup::BackendType(UINT8_MAX)] = ours;
}

py::object gloo_of(const Backend &backend) { return py::cast(backend.gloo()); }

} // namespace

PYBIND11_MODULE(topocomm_backend, module) {
    module.def("connect",
               [](uintptr_t interface, py::object function) { core = (c::CoreInterface *)interface, answer = function.release(); });
    module.def("serve", serve);
    // Threads may use the groups' memory to the very end, so Python must never free it.
    module.def("finish_all", [](bool is_patient, py::object groups) { groups.release(), Group::finish_all(is_patient); });
    // torch gives out the same Python object for as long as that lives.
    module.attr("completed") = Completed::shared();
    // It passes for gloo's back end, as torch up to 2.13 sets the time-out of no other, and scripts reach for its options.
    py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>> type(module, "Backend");
    const py::cpp_function class_of([](const Backend &self) { return py::type::of(gloo_of(self)); });
    // Not by setattr, which would change the class of the class.
    PyDict_SetItemString(((PyTypeObject *)type.ptr())->tp_dict, "__class__", py::handle((PyObject *)&PyProperty_Type)(class_of).ptr());
    type.def("__getattr__", [](const Backend &self, py::str name) { return py::getattr(gloo_of(self), name); })
        .def("_set_default_timeout", [](Backend &self, std::chrono::milliseconds timeout) {
            gloo_of(self).attr("_set_default_timeout")(timeout), self.set_timeout(timeout);
        });
}

} // namespace topocomm
