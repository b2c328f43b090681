#include "bindings/array.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <cstring>

#include "bindings/torch_api.h"

namespace fastcollate {
namespace {

constexpr char kForeignByteOrder = PY_LITTLE_ENDIAN ? '>' : '<';

// Freed storage has a null base, so its tensors point at their own offset. Most real addresses are
// too high for that, and need no second look.
constexpr uintptr_t kLargestOffset = uintptr_t{1} << 40;

constexpr int64_t kLargestStride = int64_t{1} << 48;

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Several times faster than looking the attribute up.
py::object get(py::handle descriptor, PyObject* tensor) {
  return checked(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), tensor, nullptr));
}

template <class Int>
void set_dims(Array& array, size_t ndim, const Int* shape, const Int* strides, int64_t unit) {
  array.dims.resize(ndim);
  uint64_t dense = array.dtype->size;  // may wrap, for an expanded array too large to allocate
  for (size_t d = ndim; d-- > 0;) {
    // A dimension of size 1 may have any stride. It leads nowhere, but tells the memory format.
    const int64_t stride = shape[d] > 1 ? strides[d]
                           : shape[d] == 1 && ndim >= 4
                               ? std::clamp<int64_t>(strides[d], 0, kLargestStride)
                               : 0;
    array.dims[d] = {shape[d], stride * unit, static_cast<int64_t>(dense)};
    dense *= static_cast<uint64_t>(shape[d]);
  }
}

bool read_ndarray(PyObject* object, Array& array) {
  const auto* ndarray = py::detail::array_proxy(object);
  const auto* descr = py::detail::array_descriptor_proxy(ndarray->descr);
  array.dtype = dtype_from_numpy(descr->type_num);
  if (!array.dtype) return false;
  array.data = ndarray->data;
  array.swapped = descr->byteorder == kForeignByteOrder;
  set_dims(array, ndarray->nd, ndarray->dimensions, ndarray->strides, 1);
  return true;
}

// The bytes under a mask are not values.
bool may_be_masked(PyObject* ndarray, const TorchApi& api) {
  const PyTypeObject* type = Py_TYPE(ndarray);
  return type != api.ndarray_type && type != api.memmap_type && py::hasattr(ndarray, "mask");
}

// Rules out the conjugate and negative bits, zero tensors, wrappers, other layouts and devices.
bool has_plain_keys(PyObject* tensor, const KeyProbe& probe) {
  const char* impl;
  uint64_t keys;
  std::memcpy(&impl, reinterpret_cast<const char*>(tensor) + probe.impl_offset, sizeof impl);
  std::memcpy(&keys, impl + probe.keys_offset, sizeof keys);
  return keys == probe.plain[0] || keys == probe.plain[1];
}

// The common case, without running any Python. False means "not sure".
bool read_tensor_directly(PyObject* tensor, Array& array, const TorchApi& api) {
  if (!api.direct() || !has_plain_keys(tensor, *api.keys)) return false;
  dlpack::Tensor view;
  if (api.exchange->view(tensor, &view) != 0) {
    PyErr_Clear();
    return false;
  }
  const bool integer = view.code == dlpack::kInt || view.code == dlpack::kUInt;
  // DLPack reports torch's sub-byte integers as 8-bit ones.
  array.dtype = integer && view.bits == 8 ? dtype_from_torch(get(api.dtype, tensor).ptr())
                                          : dtype_from_dlpack(view.code, view.bits);
  if (!array.dtype || view.lanes != 1 || (view.ndim > 0 && !view.strides)) return false;
  if (!integer && get(api.requires_grad, tensor).ptr() != Py_False) return false;

  const uintptr_t address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
  if (address < kLargestOffset) {
    const py::object offset = checked(PyObject_CallOneArg(api.storage_offset.ptr(), tensor));
    if (address <= offset.cast<size_t>() * array.dtype->size) return false;
  }
  array.data = reinterpret_cast<const char*>(address);
  set_dims(array, view.ndim, view.shape, view.strides, static_cast<int64_t>(array.dtype->size));
  return true;
}

Shape to_shape(py::handle sequence) {
  Shape shape;
  for (const py::handle size : sequence) shape.push_back(size.cast<int64_t>());
  return shape;
}

bool read_tensor_by_attributes(PyObject* tensor, Array& array, const TorchApi& api) {
  const py::object found = api.describe(py::handle(tensor));
  if (found.is_none()) return false;
  const auto parts = found.cast<py::tuple>();
  array.dtype = dtype_from_torch(parts[1].ptr());
  if (!array.dtype) return false;
  array.data = reinterpret_cast<const char*>(parts[0].cast<uintptr_t>());
  const Shape shape = to_shape(parts[2]), strides = to_shape(parts[3]);
  set_dims(array, shape.size(), shape.data(), strides.data(),
           static_cast<int64_t>(array.dtype->size));
  return true;
}

}  // namespace

bool is_array(PyObject* object) {
  const TorchApi& api = torch_api();
  return Py_TYPE(object) == api.tensor_type || PyObject_TypeCheck(object, api.ndarray_type);
}

bool Array::read(PyObject* object, bool subclasses) {
  const TorchApi& api = torch_api();
  if (subclasses ? PyObject_TypeCheck(object, api.tensor_type)
                 : Py_TYPE(object) == api.tensor_type) {
    swapped = false;
    return read_tensor_directly(object, *this, api) ||
           read_tensor_by_attributes(object, *this, api);
  }
  return PyObject_TypeCheck(object, api.ndarray_type) && !may_be_masked(object, api) &&
         read_ndarray(object, *this);
}

Shape Array::shape() const {
  Shape shape;
  shape.reserve(dims.size() + 1);
  for (const Dim& dim : dims) shape.push_back(dim.size);
  return shape;
}

bool Array::has_shape(const Shape& shape) const {
  return std::equal(dims.begin(), dims.end(), shape.begin(), shape.end(),
                    [](const Dim& dim, int64_t size) { return dim.size == size; });
}

size_t Array::bytes() const {
  if (dims.empty()) return dtype->size;
  return static_cast<size_t>(dims[0].size) * static_cast<size_t>(dims[0].dst_stride);
}

bool Array::contiguous() const {
  return std::all_of(dims.begin(), dims.end(), [](const Dim& dim) {
    return dim.size <= 1 || dim.src_stride == dim.dst_stride;
  });
}

std::pair<uintptr_t, uintptr_t> Array::span() const {
  uintptr_t low = reinterpret_cast<uintptr_t>(data), high = low + dtype->size;
  for (const Dim& dim : dims) {
    (dim.src_stride < 0 ? low : high) += static_cast<uintptr_t>((dim.size - 1) * dim.src_stride);
  }
  return {low, high};
}

bool Array::overlaps(const char* begin, size_t count) const {
  const auto [low, high] = span();
  const auto other = reinterpret_cast<uintptr_t>(begin);
  return low < other + count && other < high;
}

void Array::touch() const {
  constexpr uintptr_t kPage = 4096;
  if (std::any_of(dims.begin(), dims.end(), [](const Dim& dim) { return dim.size == 0; })) return;
  const auto [low, high] = span();
  for (uintptr_t at = low; at < high; at += kPage - at % kPage) {
    [[maybe_unused]] const char byte = *reinterpret_cast<const volatile char*>(at);
  }
}

void Array::add_to(Plan& plan, size_t dst) {
  if (!swapped && contiguous()) return plan.add_bytes(data, dst, bytes());
  plan.add(data, dst, dims, element());
}

Element Array::element() const {
  const size_t width = dtype->code == dlpack::kComplex ? dtype->size / 2 : dtype->size;
  return {dtype->size, swapped && width > 1 ? width : 0};
}

}  // namespace fastcollate
