// Reads the layout of tensors and ndarrays.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "bindings/dtypes.h"
#include "core/copy/plan.h"

namespace fastcollate {

using Shape = std::vector<int64_t>;

inline Shape with_rows(size_t rows, Shape shape) {
  shape.insert(shape.begin(), static_cast<int64_t>(rows));
  return shape;
}

// Valid for as long as the caller holds a reference to the object that it was read from.
struct Array {
  const char* data = nullptr;
  const DType* dtype = nullptr;
  bool swapped = false;   // not in this machine's byte order
  std::vector<Dim> dims;  // with destination strides for a contiguous copy

  // False unless the object is a tensor or ndarray whose bytes are its values, with no autograd.
  // With `subclasses`, the caller must have turned their __torch_function__ off.
  bool read(PyObject* object, bool subclasses = false);

  Shape shape() const;
  bool has_shape(const Shape& shape) const;
  size_t bytes() const;
  bool contiguous() const;
  std::pair<uintptr_t, uintptr_t> span() const;  // the addresses between which the elements lie
  bool overlaps(const char* begin, size_t bytes) const;
  Element element() const;

  // Reads a byte of every page of the span.
  void touch() const;

  // Plans a contiguous copy to offset `dst`, and may use `dims` up.
  void add_to(Plan& plan, size_t dst);
};

// A tensor or an ndarray, as far as its type tells.
bool is_array(PyObject* object);

}  // namespace fastcollate
