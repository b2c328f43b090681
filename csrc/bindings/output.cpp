#include "bindings/output.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "bindings/gil.h"
#include "bindings/torch_api.h"

namespace fastcollate {
namespace {

// Getting the GIL back from a busy thread takes milliseconds, far longer than a copy this short.
constexpr size_t kKeepGilBytes = size_t{128} << 10;

// Linux grants an allocation that it cannot back, and kills the process later. Asking first costs
// about as much as faulting in a megabyte.
constexpr size_t kAskFirstBytes = size_t{16} << 20;

constexpr const char* kAnchor = "_fastcollate_block";

// Torch calls the deleter when the storage dies: on any thread, perhaps without the GIL or after
// the interpreter has shut down. So nothing in here refers to Python.
template <class Managed>
struct Export {
  Export(std::shared_ptr<Block> owned, const DType& dtype, const Shape& shape)
      : block(std::move(owned)), extents(2 * shape.size() + 1) {
    const size_t ndim = shape.size();
    uint64_t stride = 1;
    for (size_t d = ndim; d-- > 0;) {
      extents[d] = shape[d];
      extents[ndim + d] = static_cast<int64_t>(stride);
      stride *= static_cast<uint64_t>(std::max<int64_t>(shape[d], 1));
    }
    managed.tensor.data = block->data();
    managed.tensor.device_type = dlpack::kCpu;
    managed.tensor.ndim = static_cast<int32_t>(ndim);
    managed.tensor.code = dtype.code;
    managed.tensor.bits = static_cast<uint8_t>(8 * dtype.size);
    managed.tensor.lanes = 1;
    managed.tensor.shape = extents.data();
    managed.tensor.strides = extents.data() + ndim;
    managed.context = this;
    managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->context); };
  }

  Managed managed{};
  std::shared_ptr<Block> block;
  Shape extents;  // the shape, then the strides
};

py::object wrap_in_capsule(std::shared_ptr<Block> block, const DType& dtype, const Shape& shape) {
  using Managed = dlpack::LegacyManagedTensor;
  // Every torch can import these. The rest go as integers of their size.
  const bool known = dtype.code == dlpack::kInt || dtype.code == dlpack::kFloat || dtype.size == 16;
  const DType& carrier = known ? dtype : integer_dtype(dtype.size);
  auto owner = std::make_unique<Export<Managed>>(std::move(block), carrier, shape);
  const py::capsule capsule(&owner->managed, "dltensor", [](PyObject* self) {
    if (!PyCapsule_IsValid(self, "dltensor")) return;  // torch renames it on taking it over
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(self, "dltensor"));
    managed->deleter(managed);
  });
  static_cast<void>(owner.release());
  py::object tensor = torch_api().from_dlpack(capsule);
  return &carrier == &dtype ? tensor : tensor.attr("view")(py::handle(dtype.torch));
}

py::object to_tensor(std::shared_ptr<Block> block, const DType& dtype, const Shape& shape) {
  const dlpack::ExchangeApi* exchange = torch_api().exchange;
  if (!exchange) return wrap_in_capsule(std::move(block), dtype, shape);
  auto* owner = new Export<dlpack::ManagedTensor>(std::move(block), dtype, shape);
  owner->managed.version = {dlpack::kMajorVersion, 0};
  void* tensor = nullptr;
  if (exchange->import_managed(&owner->managed, &tensor) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor));
}

size_t size_in_bytes(const DType& dtype, const Shape& shape) {
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
  size_t bytes = dtype.size;
  for (const int64_t size : shape) {
    if (static_cast<size_t>(size) > (SIZE_MAX / 4) / bytes) throw std::bad_alloc();
    bytes *= static_cast<size_t>(size);
  }
  return bytes;
}

std::unique_ptr<Block> acquire(const Target& target, size_t bytes) {
  std::unique_ptr<Block> block = Block::reuse(bytes, target.place);
  if (block) return block;
  const auto has_room = [&] { return torch_api().has_room(bytes).cast<bool>(); };
  if (bytes >= kAskFirstBytes && !has_room()) {
    without_gil(free_idle_memory);
    if (!has_room()) throw std::bad_alloc();
  }
  without_gil([&] { block = Block::allocate(bytes, target.place, target.threads); });
  start_tending();
  return block;
}

char* pointer_at(const void* object, size_t offset) {
  char* pointer;
  std::memcpy(&pointer, static_cast<const char*>(object) + offset, sizeof pointer);
  return pointer;
}

template <class Work>
void carry_out(const Work& work, const Output& output, const Target& target) {
  const auto copy = [&] { run(work, output.data, {target.threads, exceeds_cache(output.bytes)}); };
  if (work.weight() < kKeepGilBytes) return copy();
  without_gil(copy);
}

}  // namespace

py::object wrap(std::shared_ptr<Block> block, const DType& dtype, const Shape& shape,
                bool anchored) {
  py::object tensor = to_tensor(block, dtype, shape);
  if (anchored) {
    // Torch keeps a storage's Python object, and so this attribute, for as long as the storage.
    const py::capsule anchor(new std::shared_ptr<Block>(std::move(block)),
                             [](void* held) { delete static_cast<std::shared_ptr<Block>*>(held); });
    tensor.attr("untyped_storage")().attr(kAnchor) = anchor;
  }
  return tensor;
}

void allow_growth(py::handle tensor) {
  const std::optional<StorageProbe>& probe = torch_api().storage;
  if (!probe || Py_TYPE(tensor.ptr()) != torch_api().tensor_type) return;
  char* storage = pointer_at(pointer_at(tensor.ptr(), probe->impl_offset), probe->storage_offset);
  if (!storage) return;
  if (!pointer_at(storage, probe->allocator_offset)) {
    std::memcpy(storage + probe->allocator_offset, &probe->allocator, sizeof probe->allocator);
  }
  storage[probe->resizable_offset] = 1;
}

std::shared_ptr<Block> block_of(py::handle tensor) {
  const py::object storage = tensor.attr("untyped_storage")();
  const py::object anchor = py::getattr(storage, kAnchor, py::none());
  if (anchor.is_none()) return nullptr;
  const auto& block = *py::capsule(anchor).get_pointer<std::shared_ptr<Block>>();
  const auto address = storage.attr("data_ptr")().cast<uintptr_t>();
  return address == reinterpret_cast<uintptr_t>(block->data()) ? block : nullptr;  // else moved
}

Output make_output(const Target& target, const DType& dtype, const Shape& shape, bool anchored) {
  const size_t bytes = size_in_bytes(dtype, shape);
  if (!target.allocate.is_none()) {
    py::object tensor = target.allocate(shape, py::handle(dtype.torch));
    if (!tensor.is_none()) {
      Array array;
      if (!array.read(tensor.ptr()) || array.dtype != &dtype || !array.has_shape(shape) ||
          (bytes && !array.contiguous())) {
        throw py::value_error("the allocator returned a tensor other than the one asked for");
      }
      return {std::move(tensor), const_cast<char*>(array.data), bytes};
    }
  }
  std::unique_ptr<Block> block = acquire(target, bytes);
  block->pin_on_arrival = target.pin_on_arrival;
  char* data = block->data();
  anchored = anchored || bytes >= kSmallBytes || target.place == Place::kShared;
  py::object tensor = wrap(std::move(block), dtype, shape, anchored);
  allow_growth(tensor);
  return {std::move(tensor), data, bytes};
}

void fill(const Output& output, const Plan& plan, const Target& target) {
  carry_out(plan, output, target);
}
void fill(const Output& output, const Gather& gather, const Target& target) {
  carry_out(gather, output, target);
}

}  // namespace fastcollate
