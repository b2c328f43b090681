#include "bindings/sources.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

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
  Cast(const DType& from, const DType& to, bool needed = false) {
    if (&from == &to && !needed) return;
    require(converts(from, to), "unsupported conversion");
    converter.emplace(*from.scalar, *to.scalar);
  }

  Element element(const Array& array) const {
    Element element = array.element();
    if (converter) element.conversion = converter->get();
    return element;
  }

  std::optional<Converter> converter;
};

// A column of Arrays of one dtype and rank, each read once.
class Sources {
 public:
  static std::optional<Sources> read(const py::tuple& items) {
    std::vector<Array> arrays(items.size());
    for (size_t i = 0; i < arrays.size(); ++i) {
      if (!arrays[i].read(PyTuple_GET_ITEM(items.ptr(), i)) || arrays[i].dtype != arrays[0].dtype ||
          arrays[i].dims.size() != arrays[0].dims.size()) {
        return std::nullopt;
      }
    }
    if (arrays.empty()) return std::nullopt;
    return Sources{items, std::move(arrays)};
  }

  const DType& dtype() const { return *arrays_[0].dtype; }
  size_t rank() const { return arrays_[0].dims.size(); }

  Sizes shapes() const {
    Sizes shapes({arrays_.size(), rank()});
    int64_t* out = shapes.mutable_data();
    for (const Array& array : arrays_) {
      for (const Dim& dim : array.dims) *out++ = dim.size;
    }
    return shapes;
  }

  py::object concat(const Target& target, py::handle result) const {
    require(rank() > 0, "nothing to concatenate along");
    const DType& to = require_dtype(result);
    Shape shape = arrays_[0].shape();
    int64_t rows = 0;
    for (const Array& array : arrays_) {
      shape[0] = array.dims[0].size;
      require(array.has_shape(shape), "the shapes differ");
      if (shape[0] > INT64_MAX - rows) throw std::bad_alloc();
      rows += shape[0];
    }
    shape[0] = rows;
    std::vector<size_t> order(rank());
    std::iota(order.begin(), order.end(), 0);
    return join(make_output(target, to, shape), target, Cast(dtype(), to), order, to.size);
  }

  // Each sample's dimensions are written in the given order.
  py::object stack(const Target& target, py::handle result, const std::vector<size_t>& order,
                   const std::optional<Normalization>& normalization) const {
    const DType& to = require_dtype(result);
    const Shape source = arrays_[0].shape();
    for (const Array& array : arrays_) require(array.has_shape(source), "the shapes differ");
    require(order.size() == rank(), "not a permutation");
    Shape shape{static_cast<int64_t>(arrays_.size())};
    for (const size_t d : order) {
      require(d < rank() && std::count(order.begin(), order.end(), d) == 1, "not a permutation");
      shape.push_back(source[d]);
    }

    Cast cast(dtype(), to, normalization.has_value());
    if (normalization) {
      const auto& [scale, mean, std, axis] = *normalization;
      size_t run = 1;
      for (size_t d = axis + 2; d < shape.size(); ++d) run *= static_cast<size_t>(shape[d]);
      cast.converter->normalize(scale, mean, std, run);
    }
    return join(make_output(target, to, shape), target, cast, order, to.size);
  }

  py::object pad(const Target& target, py::handle result, const Shape& box,
                 const std::string& value, bool left) const {
    const DType& to = require_dtype(result);
    require(value.size() == to.size, "the value is not one element");
    const Cast cast(dtype(), to);
    const Output output = make_output(target, to, with_rows(arrays_.size(), box));
    Padding padding(box, value.data(), to.size, left);
    Plan plan;
    plan.reserve(2 * arrays_.size());
    for (size_t i = 0; i < arrays_.size(); ++i) {
      const Array& array = arrays_[i];
      padding.add(plan, array.data, i * padding.box_bytes(), array.dims, cast.element(array));
    }
    fill(output, plan, target);
    return output.tensor;
  }

 private:
  Sources(py::tuple items, std::vector<Array> arrays)
      : items_(std::move(items)), arrays_(std::move(arrays)) {}

  // End to end, each contiguous.
  py::object join(const Output& output, const Target& target, const Cast& cast,
                  const std::vector<size_t>& order, size_t item_size) const {
    Plan plan;
    plan.reserve(arrays_.size());
    std::vector<Dim> dims;
    size_t offset = 0;
    for (const Array& array : arrays_) {
      dims.resize(order.size());
      size_t bytes = item_size;
      for (size_t d = order.size(); d-- > 0;) {
        const Dim& dim = array.dims[order[d]];
        dims[d] = {dim.size, dim.src_stride, static_cast<int64_t>(bytes)};
        bytes *= static_cast<size_t>(dim.size);
      }
      plan.add(array.data, offset, dims, cast.element(array));
      offset += bytes;
    }
    fill(output, plan, target);
    return output.tensor;
  }

  py::tuple items_;  // keeps the arrays valid
  std::vector<Array> arrays_;
};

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
  py::class_<Sources>(module, "Sources")
      .def_property_readonly("dtype",
                             [](const Sources& self) { return py::handle(self.dtype().torch); })
      .def("shapes", &Sources::shapes)
      .def("concat", &Sources::concat)
      .def("stack", &Sources::stack)
      .def("pad", &Sources::pad);
  module.def("read_sources", &Sources::read);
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
