#include "bindings/torch_api.h"

#include "bindings/dtypes.h"

namespace fastcollate {
namespace {

TorchApi api;

py::handle keep(py::object object) { return object.release(); }

const dlpack::ExchangeApi* find_exchange(py::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  auto* table = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (table && table->version.major != dlpack::kMajorVersion) table = table->older;
  return table && table->view && table->import_managed ? table : nullptr;
}

}  // namespace

const TorchApi& torch_api() { return api; }

bool bind_torch(py::object describe, py::object has_room, py::object exchange,
                std::optional<std::tuple<size_t, size_t, std::array<uint64_t, 2>>> keys) {
  if (!api.tensor_type) {
    load_dtypes();
    const py::handle tensor = keep(py::module_::import("torch").attr("Tensor"));
    const py::handle ndarray = keep(py::module_::import("numpy").attr("ndarray"));
    api.from_dlpack = keep(py::module_::import("torch.utils.dlpack").attr("from_dlpack"));
    api.dtype = keep(tensor.attr("dtype"));
    api.requires_grad = keep(tensor.attr("requires_grad"));
    api.storage_offset = keep(tensor.attr("storage_offset"));
    api.ndarray_type = reinterpret_cast<PyTypeObject*>(ndarray.ptr());
    const py::handle memmap = keep(py::module_::import("numpy").attr("memmap"));
    api.memmap_type = reinterpret_cast<PyTypeObject*>(memmap.ptr());
    api.tensor_type = reinterpret_cast<PyTypeObject*>(tensor.ptr());
  }
  api.describe = keep(std::move(describe));
  api.has_room = keep(std::move(has_room));
  api.exchange = find_exchange(exchange);
  api.keys.reset();
  if (keys) api.keys = KeyProbe{std::get<0>(*keys), std::get<1>(*keys), std::get<2>(*keys)};
  return api.direct();
}

void bind_storage_fields(
    std::optional<std::tuple<size_t, size_t, size_t, size_t, uintptr_t>> fields) {
  api.storage.reset();
  if (!fields) return;
  const auto [impl, storage, allocator, resizable, cpu_allocator] = *fields;
  api.storage = StorageProbe{impl, storage, allocator, resizable, cpu_allocator};
}

}  // namespace fastcollate
