#include "bindings/sources.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "bindings/column.h"
#include "bindings/gil.h"
#include "bindings/memory_format.h"
#include "bindings/output.h"
#include "bindings/storage.h"
#include "core/copy/conversion.h"
#include "core/copy/padding.h"
#include "core/copy/thread_pool.h"

namespace fastcollate {
namespace {

using Sizes = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;
// scale, a mean and a deviation for each channel, and the channel's axis in the result's samples
using Normalization = std::tuple<double, std::vector<double>, std::vector<double>, size_t>;

// Gathering fewer takes less time than a helper needs to wake up.
constexpr size_t kNumbersForThreads = 8192;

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

// Returns each item's size in that dimension.
Sizes lengths(const Column& column, size_t dim) {
  require(dim < column.rank(), "no such dimension");
  Sizes sizes(static_cast<py::ssize_t>(column.size()));
  int64_t* out = sizes.mutable_data();
  column.each([&](const Array& array) { *out++ = array.dims[dim].size; });
  return sizes;
}

// Returns the greatest size of any item's first dimension.
int64_t longest(const Column& column) {
  require(column.rank() > 0, "no such dimension");
  int64_t most = 0;
  column.each([&](const Array& array) { most = std::max(most, array.dims[0].size); });
  return most;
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

// Joins the items along `axis`, which counts in the new order.
py::object concat(const Column& column, const Target& target, py::handle result, const Order& order,
                  size_t axis) {
  require(axis < column.rank(), "nothing to concatenate along");
  check(order, column.rank());
  const DType& to = require_dtype(result);
  const size_t source_axis = order[axis];
  Shape sizes = column.first().shape();
  int64_t total = 0;
  column.each([&](const Array& array) {
    sizes[source_axis] = array.dims[source_axis].size;
    require(array.has_shape(sizes), "the shapes differ");
    if (sizes[source_axis] > INT64_MAX - total) throw std::bad_alloc();
    total += sizes[source_axis];
  });
  sizes[source_axis] = total;
  Shape shape;
  for (const size_t d : order) shape.push_back(sizes[d]);
  const Cast cast(column.dtype(), to);
  if (axis == 0) return join(column, shape, to, target, cast, order);

  const Output output = make_output(target, to, shape);
  if (output.bytes == 0) return output.tensor;
  Shape strides(shape.size(), static_cast<int64_t>(to.size));
  for (size_t d = shape.size() - 1; d-- > 0;) strides[d] = strides[d + 1] * shape[d + 1];
  Plan plan;
  plan.reserve(column.size());
  std::vector<Dim> dims;
  int64_t offset = 0;
  column.each([&](const Array& array) {
    dims.resize(order.size());
    for (size_t d = 0; d < order.size(); ++d) {
      dims[d] = {array.dims[order[d]].size, array.dims[order[d]].src_stride, strides[d]};
    }
    plan.add(array.data, static_cast<size_t>(offset), dims, cast.element(array));
    offset += array.dims[source_axis].size * strides[axis];
  });
  fill(output, plan, target);
  return output.tensor;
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

py::object stack_unless_ragged(const Column& column, const Target& target, py::handle result) {
  if (!column.uniform()) return py::none();
  if (!target.keeps_channels_last || !column.channels_last()) {
    return stack(column, target, result, unchanged(column.rank()), std::nullopt);
  }
  const DType& to = require_dtype(result);
  const Shape shape = with_rows(column.size(), column.first().shape());
  py::object batch =
      join(column, shape, to, target, Cast(column.dtype(), to), channels_last_order(column.rank()));
  stride_as_channels_last(batch, shape);
  return batch;
}

// Cuts the items into that many equal groups, of which each is one row of the result.
py::object stack_in_groups(const Column& column, const Target& target, size_t groups) {
  require(column.uniform() && groups && column.size() % groups == 0, "the groups differ");
  const Shape shape = with_rows(groups, with_rows(column.size() / groups, column.first().shape()));
  const DType& dtype = column.dtype();
  return join(column, shape, dtype, target, Cast(dtype, dtype), unchanged(column.rank()));
}

// A matrix whose columns are these, which are numbers picked from storages.
py::object stack_columns(const std::vector<const Column*>& columns, const Target& target,
                         py::handle result) {
  const DType& to = require_dtype(result);
  require(!columns.empty() && !std::count(columns.begin(), columns.end(), nullptr), "no columns");
  const size_t rows = columns[0]->size(), column_bytes = rows * to.size;
  std::deque<Cast> casts;
  std::vector<Gather> gathers;
  for (const Column* column : columns) {
    const std::optional<Gather> gather = column->as_gather();
    require(gather && column->rank() == 0 && column->size() == rows, "expected picked numbers");
    gathers.push_back(*gather);
    gathers.back().conversion = casts.emplace_back(column->dtype(), to).conversion();
  }
  // Each number is a cache miss. Those overlap best when one column is read at a time.
  const std::unique_ptr<char[]> stage(new char[columns.size() * column_bytes]);
  const int threads = rows * columns.size() < kNumbersForThreads ? 1 : target.threads;
  without_gil([&] {
    parallel_for(gathers.size(), threads,
                 [&](size_t i) { run(gathers[i], stage.get() + i * column_bytes, {}); });
  });

  const auto size = static_cast<int64_t>(to.size), width = static_cast<int64_t>(columns.size());
  const Output output = make_output(target, to, with_rows(rows, {width}));
  std::vector<Dim> dims{{static_cast<int64_t>(rows), size, width * size},
                        {width, static_cast<int64_t>(column_bytes), size}};
  Plan plan;
  plan.add(stage.get(), 0, dims, {to.size});
  fill(output, plan, target);
  return output.tensor;
}

// Returns the matrix of the same rows of each storage, all of which hold single numbers.
py::object stack_stored_columns(const std::vector<const Storage*>& storages, py::handle result,
                                const Parts& parts, const Indices& rows, const Target& target) {
  std::deque<Column> picked;
  std::vector<const Column*> columns;
  for (const Storage* storage : storages) {
    require(storage != nullptr, "expected storages");
    columns.push_back(&picked.emplace_back(storage->rows(parts, rows)));
  }
  return stack_columns(columns, target, result);
}

// The items, which are UTF-8 bytes.
py::list strings(const Column& column) {
  require(column.rank() == 1 && column.dtype().size == 1, "expected bytes");
  py::list texts;
  column.each([&](const Array& array) {
    require(array.dims[0].size < 2 || array.dims[0].src_stride == 1, "expected adjacent bytes");
    texts.append(
        py::str(array.dims[0].size ? array.data : "", static_cast<size_t>(array.dims[0].size)));
  });
  return texts;
}

std::optional<Column> select_rows(const py::tuple& arrays, const Parts& parts,
                                  const Indices& indices) {
  const std::optional<Storage> storage = Storage::read(arrays, false);
  return storage ? std::optional(storage->rows(parts, indices)) : std::nullopt;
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

py::object stack_unchanged(const std::optional<Column>& column, const Target& target) {
  return column ? stack_unless_ragged(*column, target, column->dtype().torch) : py::none();
}

void bind_sources(py::module_& module) {
  py::class_<Column>(module, "Sources")
      .def_property_readonly("dtype",
                             [](const Column& self) { return py::handle(self.dtype().torch); })
      .def_property_readonly("channels_last", &Column::channels_last)
      .def("shapes", &shapes)
      .def("lengths", &lengths)
      .def("longest", &longest)
      .def("concat", &concat)
      .def("stack", &stack)
      .def("pad", &pad)
      .def("stack_unless_ragged", &stack_unless_ragged)
      .def("stack_in_groups", &stack_in_groups)
      .def("__len__", &Column::size)
      .def("strings", &strings);
  module.def("merge_sources", &Column::merge);
  module.def("stack_columns", &stack_columns);
  module.def("stack_stored_columns", &stack_stored_columns);
  module.def("read_sources", &Column::read, py::arg(), py::arg("subclasses") = false);
  module.def("select_rows", &select_rows);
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
