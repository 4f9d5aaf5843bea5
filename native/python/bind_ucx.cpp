#include <dlfcn.h>
#include <nanobind/stl/string.h>

#include "python/bridge.hpp"
#include "streams/ucx/context.hpp"
#include "streams/ucx/library.hpp"

namespace ferry::python {

void bind_ucx(nb::module_& module) {
  module.def("load_ucx", ucx::load, "path"_a);
  module.def("require_usable_ucx", [] { ucx::use(); });

  // For Python code that calls UCX itself.
  using Hold = Handle<std::shared_ptr<void>>;
  nb::class_<Hold>(module, "UcxHold")
      .def("__init__",
           [](Hold* self) {
             ucx::require_spare_descriptors();
             new (self) Hold(std::make_shared<std::shared_ptr<void>>(ucx::use()));
           })
      .def_prop_ro("inherited", &Hold::inherited)
      .def("enter", [](const Hold& self) { self.shared(); })
      .def(
          "find",
          [](const Hold&, const char* name) {
            void* symbol = dlsym(ucx::library().handle, name);
            if (symbol == nullptr) throw Error(Code::kUnavailable, dlerror());
            return reinterpret_cast<uintptr_t>(symbol);
          },
          "symbol"_a)
      .def("release", [](const Hold& self) { self->reset(); });
}

}  // namespace ferry::python
