#include "bindings/rows.h"

#include <pybind11/critical_section.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "bindings/column.h"
#include "bindings/memory_format.h"
#include "bindings/output.h"

namespace fastcollate {
namespace {

// A sample up to this size is still in the cache of the core that loaded it. Fetching part of it
// to a helper's core costs more than the helper saves.
constexpr size_t kWarmRowBytes = size_t{1} << 20;

// An uninitialised batch. Several threads may write to it at once, each to its own rows.
//
// Its block is anchored, so that `write` stays safe if a user's code resizes a view of a row.
class Rows {
 public:
  // With `channels_last`, the rows take only items for which that is true or false, and have their
  // format. Without it they are row-major, and take any.
  Rows(size_t count, Shape row_shape, py::handle dtype, const Target& target,
       std::optional<bool> channels_last)
      : count_(count),
        row_shape_(std::move(row_shape)),
        dtype_(require_dtype(dtype)),
        target_(target),
        output_(make_output(target, dtype_, with_rows(count, row_shape_), true)),
        channels_last_(channels_last) {
    if (!channels_last.value_or(false)) return;
    if (row_shape_.size() < 4) throw py::value_error("expected rows of rank 4 or 5");
    stride_as_channels_last(output_.tensor, with_rows(count, row_shape_));
  }

  // Over a contiguous tensor that exists already.
  static Rows over(const py::object& tensor, const Target& target) {
    Array array;
    if (!array.read(tensor.ptr()) || array.dims.empty() || !array.contiguous()) {
      throw py::value_error("expected a plain, contiguous tensor with rows");
    }
    return Rows(array, tensor, target);
  }

  py::object tensor() const { return output_.tensor; }

  // Returns the address that the item was read from. Writes nothing unless it is an Array of the
  // rows' shape, dtype and format.
  std::optional<uintptr_t> write(size_t row, py::handle item) const {
    if (row >= count_) throw py::index_error("no such row");
    Array array;
    if (!array.read(item.ptr()) || array.dtype != &dtype_ || !array.has_shape(row_shape_)) {
      return std::nullopt;
    }
    if (channels_last_ && *channels_last_ != is_channels_last(array)) return std::nullopt;
    if (channels_last_.value_or(false)) move_channels_last(array);
    Plan plan;
    array.add_to(plan, row * array.bytes());
    Target target = target_;
    if (array.bytes() <= kWarmRowBytes) target.threads = 1;
    fill(output_, plan, target);
    return reinterpret_cast<uintptr_t>(array.data);
  }

 private:
  Rows(const Array& array, const py::object& tensor, const Target& target)
      : count_(static_cast<size_t>(array.dims[0].size)),
        row_shape_(without_rows(array.shape())),
        dtype_(*array.dtype),
        target_(target),
        output_{tensor, const_cast<char*>(array.data), array.bytes()} {}

  static Shape without_rows(const Shape& shape) { return Shape(shape.begin() + 1, shape.end()); }

  const size_t count_;
  const Shape row_shape_;
  const DType& dtype_;
  const Target target_;
  const Output output_;
  const std::optional<bool> channels_last_{};
};

py::object layout_of(py::handle item) {
  Array array;
  if (!array.read(item.ptr())) return py::none();
  return py::make_tuple(py::tuple(py::cast(array.shape())), py::handle(array.dtype->torch));
}

// The addresses between which an Array's elements lie.
std::optional<std::pair<uintptr_t, uintptr_t>> span_of(py::handle item) {
  Array array;
  if (!array.read(item.ptr()) || !array.bytes()) return std::nullopt;
  return array.span();
}

// With negative ones counted from the end. None unless all are within range.
template <class Read>
py::object checked_indices(size_t count, int64_t length, const Read& read) {
  Indices indices(static_cast<py::ssize_t>(count));
  int64_t* out = indices.mutable_data();
  for (size_t i = 0; i < count; ++i) {
    const int64_t index = read(i);
    if (index < -length || index >= length) return py::none();
    out[i] = index < 0 ? index + length : index;
  }
  return std::move(indices);
}

// From a list of exact ints, or a one-dimensional Array of int64. None for anything else.
py::object read_indices(py::handle items, int64_t length) {
  if (PyList_CheckExact(items.ptr())) {
    const py::scoped_critical_section lock(items);
    return checked_indices(py::len(items), length, [&](size_t i) -> int64_t {
      if (static_cast<Py_ssize_t>(i) >= PyList_GET_SIZE(items.ptr())) return length;
      PyObject* item = PyList_GET_ITEM(items.ptr(), i);
      int overflow = 1;
      const int64_t index =
          PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : 0;
      return overflow ? length : index;
    });
  }
  Array array;
  if (!array.read(items.ptr()) || array.dtype != &int64_dtype() || array.swapped ||
      array.dims.size() != 1) {
    return py::none();
  }
  return checked_indices(array.dims[0].size, length, [&](size_t i) {
    int64_t index;
    std::memcpy(&index, array.data + static_cast<int64_t>(i) * array.dims[0].src_stride,
                sizeof index);
    return index;
  });
}

}  // namespace

void bind_rows(py::module_& module) {
  py::class_<Rows>(module, "Rows")
      .def(py::init<size_t, Shape, py::handle, const Target&, std::optional<bool>>(), py::arg(),
           py::arg(), py::arg(), py::arg(), py::arg("channels_last") = py::none())
      .def_static("over", &Rows::over)
      .def_property_readonly("tensor", &Rows::tensor)
      .def("write", &Rows::write);
  module.def("layout_of", &layout_of);
  module.def("read_indices", &read_indices);
  module.def("span_of", &span_of);
}

}  // namespace fastcollate
