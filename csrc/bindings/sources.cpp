#include "bindings/sources.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "bindings/column.h"
#include "bindings/output.h"
#include "core/copy/conversion.h"
#include "core/copy/padding.h"

namespace fastcollate {
namespace {

using Sizes = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;
// scale, a mean and a deviation for each channel, and the channel's axis in the result's samples
using Normalization = std::tuple<double, std::vector<double>, std::vector<double>, size_t>;

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

bool converts(const DType& from, const DType& to) {
  return from.scalar && to.scalar && can_convert(*from.scalar, *to.scalar);
}

// The way from one dtype to another, which is often no way at all.
class Cast {
 public:
  // `shape` is that of one sample in the result.
  Cast(const DType& from, const DType& to, const std::optional<Normalization>& normalization = {},
       const Shape& shape = {}) {
    if (&from == &to && !normalization) return;
    require(converts(from, to), "unsupported conversion");
    converter_.emplace(*from.scalar, *to.scalar);
    if (!normalization) return;
    const auto& [scale, mean, std, axis] = *normalization;
    require(mean.size() == 1 ||
                (axis < shape.size() && static_cast<size_t>(shape[axis]) == mean.size()),
            "expected a mean for each channel");
    size_t run = 1;
    for (size_t d = axis + 1; d < shape.size(); ++d) run *= static_cast<size_t>(shape[d]);
    converter_->normalize(scale, mean, std, run);
  }

  const Conversion* conversion() const { return converter_ ? converter_->get() : nullptr; }

  Element element(const Array& array) const {
    Element element = array.element();
    element.conversion = conversion();
    return element;
  }

 private:
  std::optional<Converter> converter_;
};

// The new order of each sample's dimensions.
using Order = std::vector<size_t>;

Order unchanged(size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

void check(const Order& order, size_t rank) {
  const Order all = unchanged(rank);
  require(std::is_permutation(order.begin(), order.end(), all.begin(), all.end()),
          "not a permutation");
}

// A row for each item, or one for all if they have one shape.
Sizes shapes(const Column& column) {
  if (column.uniform()) return Sizes({size_t{1}, column.rank()}, column.first().shape().data());
  Sizes shapes({column.size(), column.rank()});
  int64_t* out = shapes.mutable_data();
  column.each([&](const Array& array) {
    for (const Dim& dim : array.dims) *out++ = dim.size;
  });
  return shapes;
}

// Writes the arrays end to end, each contiguous.
py::object join(const Column& column, const Shape& shape, const DType& to, const Target& target,
                const Cast& cast, const Order& order) {
  const Output output = make_output(target, to, shape);
  if (auto gather = column.as_gather(); gather && std::is_sorted(order.begin(), order.end())) {
    gather->conversion = cast.conversion();
    fill(output, *gather, target);
    return output.tensor;
  }
  Plan plan;
  plan.reserve(column.size());
  std::vector<Dim> dims;
  size_t offset = 0;
  column.each([&](const Array& array) {
    dims.resize(order.size());
    size_t bytes = to.size;
    for (size_t d = order.size(); d-- > 0;) {
      const Dim& dim = array.dims[order[d]];
      dims[d] = {dim.size, dim.src_stride, static_cast<int64_t>(bytes)};
      bytes *= static_cast<size_t>(dim.size);
    }
    plan.add(array.data, offset, dims, cast.element(array));
    offset += bytes;
  });
  fill(output, plan, target);
  return output.tensor;
}

py::object concat(const Column& column, const Target& target, py::handle result) {
  require(column.rank() > 0, "nothing to concatenate along");
  const DType& to = require_dtype(result);
  Shape shape = column.first().shape();
  int64_t rows = 0;
  column.each([&](const Array& array) {
    shape[0] = array.dims[0].size;
    require(array.has_shape(shape), "the shapes differ");
    if (shape[0] > INT64_MAX - rows) throw std::bad_alloc();
    rows += shape[0];
  });
  shape[0] = rows;
  return join(column, shape, to, target, Cast(column.dtype(), to), unchanged(column.rank()));
}

py::object stack(const Column& column, const Target& target, py::handle result, const Order& order,
                 const std::optional<Normalization>& normalization) {
  const DType& to = require_dtype(result);
  require(column.uniform(), "the shapes differ");
  check(order, column.rank());
  Shape shape;
  for (const size_t d : order) shape.push_back(column.first().dims[d].size);
  const Cast cast(column.dtype(), to, normalization, shape);
  return join(column, with_rows(column.size(), shape), to, target, cast, order);
}

// `box` is in the new order. The padding is `value` as it is, whatever happens to the elements.
py::object pad(const Column& column, const Target& target, py::handle result, const Order& order,
               const std::optional<Normalization>& normalization, const Shape& box,
               const std::string& value, bool left) {
  const DType& to = require_dtype(result);
  require(value.size() == to.size, "the value is not one element");
  check(order, column.rank());
  const Cast cast(column.dtype(), to, normalization, box);
  const Output output = make_output(target, to, with_rows(column.size(), box));
  Padding padding(box, value.data(), to.size, left);
  Plan plan;
  plan.reserve(2 * column.size());
  std::vector<Dim> dims(order.size());
  size_t offset = 0;
  column.each([&](const Array& array) {
    for (size_t d = 0; d < order.size(); ++d) dims[d] = array.dims[order[d]];
    padding.add(plan, array.data, offset, dims, cast.element(array));
    offset += padding.box_bytes();
  });
  fill(output, plan, target);
  return output.tensor;
}

// The column stacked as it is. None if there is no column, or its shapes differ.
py::object stack_unchanged(const std::optional<Column>& column, const Target& target) {
  if (!column || !column->uniform()) return py::none();
  return stack(*column, target, column->dtype().torch, unchanged(column->rank()), std::nullopt);
}

// For each row of `lengths`, a box that is True within those lengths.
py::object make_mask(const Sizes& lengths, const Shape& box, bool left, const Target& target) {
  require(lengths.ndim() == 2 && static_cast<size_t>(lengths.shape(1)) == box.size(),
          "expected a length for each dimension");
  static constexpr char kFalse = 0, kTrue = 1;
  const auto count = static_cast<size_t>(lengths.shape(0));
  const Output output = make_output(target, bool_dtype(), with_rows(count, box));
  Padding padding(box, &kFalse, 1, left);
  Plan plan;
  std::vector<Dim> dims(box.size());
  const int64_t* length = lengths.data();
  for (size_t i = 0; i < count; ++i) {
    for (Dim& dim : dims) dim.size = *length++;
    padding.add(plan, &kTrue, i * padding.box_bytes(), dims, {1});
  }
  fill(output, plan, target);
  return output.tensor;
}

}  // namespace

void bind_sources(py::module_& module) {
  py::class_<Column>(module, "Sources")
      .def_property_readonly("dtype",
                             [](const Column& self) { return py::handle(self.dtype().torch); })
      .def("shapes", &shapes)
      .def("concat", &concat)
      .def("stack", &stack)
      .def("pad", &pad);
  module.def("read_sources", &Column::read, py::arg(), py::arg("subclasses") = false);
  module.def("select_rows", &Column::select);
  module.def("gather_rows", [](const py::tuple& arrays, const std::optional<Indices>& parts,
                               const Indices& indices, const Target& target) {
    return stack_unchanged(Column::select(arrays, parts, indices), target);
  });
  module.def("stack_subclasses", [](const py::tuple& items, const Target& target) {
    return stack_unchanged(Column::read(items, true), target);
  });
  module.def("converts", [](py::handle from, py::handle to) {
    const DType *source = dtype_from_torch(from.ptr()), *result = dtype_from_torch(to.ptr());
    return source && result && converts(*source, *result);
  });
  module.def("set_rounds_once", [](bool to_float16, bool to_bfloat16) {
    set_rounds_once(Scalar::kFloat16, to_float16);
    set_rounds_once(Scalar::kBFloat16, to_bfloat16);
  });
  module.def("make_mask", &make_mask);
}

}  // namespace fastcollate
