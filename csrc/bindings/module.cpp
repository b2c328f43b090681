// fastcollate._core. Keep _core.pyi in step.
//
// The module does not need the GIL. Code that borrows from a user's list or dict locks it with a
// py::scoped_critical_section, which compiles to nothing where there is a GIL. Globals are set at
// import, and bound objects do not change once made, unless their class says otherwise.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "bindings/array.h"
#include "bindings/images.h"
#include "bindings/join.h"
#include "bindings/lists.h"
#include "bindings/memory.h"
#include "bindings/memory_format.h"
#include "bindings/numbers.h"
#include "bindings/rows.h"
#include "bindings/segments.h"
#include "bindings/shared_store.h"
#include "bindings/sources.h"
#include "bindings/storage.h"
#include "bindings/torch_api.h"
#include "bindings/walker.h"
#include "core/kernels/dispatch.h"

PYBIND11_MODULE(_core, module, pybind11::mod_gil_not_used()) {
  using namespace fastcollate;

  module.def("bind_torch", &bind_torch);
  module.def("bind_storage_fields", &bind_storage_fields);
  module.def("allow_growth", &allow_growth);
  module.def("handles_dtype",
             [](py::handle dtype) { return dtype_from_torch(dtype.ptr()) != nullptr; });

  module.def("kernel", [] { return active_kernels().name; });
  module.def("use_kernel", &use_kernels);
  module.def("supported_kernels", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });

  bind_memory(module);
  bind_images(module);
  bind_rows(module);
  bind_segments(module);
  bind_shared_store(module);
  bind_sources(module);
  bind_storage(module);

  module.attr("MAX_DEPTH") = kMaxDepth;
  module.def("collate", &collate);
  module.def("stack_arrays", &stack_arrays);
  module.def("copy_array", &copy_array);
  module.def("touch", [](py::handle item) {
    if (Array array; array.read(item.ptr())) array.touch();
  });
  module.def("is_channels_last", [](py::handle item) {
    Array array;
    return array.read(item.ptr()) && is_channels_last(array);
  });
  module.def("stack_scalars", &stack_scalars);
  module.def("read_numbers", &read_numbers);
}
