// What the extension knows of torch. It links nothing of it, so all is looked up at run time.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <tuple>

#include "bindings/dlpack.h"

namespace fastcollate {

namespace py = pybind11;

// Where a tensor's dispatch keys are, and their values for plain CPU data. See _compat/tensors.py.
struct KeyProbe {
  size_t impl_offset, keys_offset;
  std::array<uint64_t, 2> plain;
};

// Where a tensor's storage has the two fields that let it grow. See _compat/storages.py.
struct StorageProbe {
  size_t impl_offset;                         // in the Python object
  size_t storage_offset;                      // in the TensorImpl
  size_t allocator_offset, resizable_offset;  // in the StorageImpl
  uintptr_t allocator;                        // torch's own for the CPU
};

// The handles are never given up. Written at import, and read by any thread without a lock.
struct TorchApi {
  PyTypeObject* tensor_type = nullptr;
  PyTypeObject* ndarray_type = nullptr;
  PyTypeObject* memmap_type = nullptr;
  py::handle describe;     // Python: (address, dtype, shape, strides) of a plain tensor, else None
  py::handle has_room;     // Python: whether this many more bytes of memory can be had
  py::handle from_dlpack;  // torch's, for when there is no exchange API
  py::handle dtype, requires_grad, storage_offset;  // torch.Tensor's descriptors
  const dlpack::ExchangeApi* exchange = nullptr;
  std::optional<KeyProbe> keys;
  std::optional<StorageProbe> storage;

  // Whether tensors can be read without calling `describe`.
  bool direct() const { return exchange && keys; }
};

const TorchApi& torch_api();

// `exchange` is torch's exchange API capsule, or None. Returns TorchApi::direct(). No other thread
// may be using the extension.
bool bind_torch(py::object describe, py::object has_room, py::object exchange,
                std::optional<std::tuple<size_t, size_t, std::array<uint64_t, 2>>> keys);

// Takes a StorageProbe's fields. No other thread may be using the extension.
void bind_storage_fields(
    std::optional<std::tuple<size_t, size_t, size_t, size_t, uintptr_t>> fields);

}  // namespace fastcollate
