#include "bindings/storage.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <string>

namespace fastcollate {
namespace {

bool same_rows(const Array& one, const Array& other) {
  const auto same = [](const Dim& a, const Dim& b) { return a.size == b.size; };
  return one.dtype == other.dtype && !other.dims.empty() &&
         std::equal(one.dims.begin() + 1, one.dims.end(), other.dims.begin() + 1, other.dims.end(),
                    same);
}

bool same_strides(const Array& one, const Array& other) {
  for (size_t d = other.dims[0].size > 1 ? 0 : 1; d < one.dims.size(); ++d) {
    if (one.dims[d].src_stride != other.dims[d].src_stride) return false;
  }
  return one.swapped == other.swapped;
}

[[noreturn]] void out_of_range(int64_t start, int64_t length, int64_t rows) {
  throw py::index_error(std::to_string(length) + " rows from index " + std::to_string(start) +
                        " are out of range for an array of " + std::to_string(rows));
}

template <class Int>
int64_t load(const char* at) {
  Int value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

}  // namespace

std::optional<Storage> Storage::read(const py::tuple& arrays, bool lasting) {
  if (arrays.empty()) return std::nullopt;
  Storage storage;
  storage.owners_ = arrays;
  storage.arrays_.resize(arrays.size());
  for (size_t i = 0; i < storage.arrays_.size(); ++i) {
    const py::handle owner = PyTuple_GET_ITEM(arrays.ptr(), i);
    Array& array = storage.arrays_[i];
    if (!array.read(owner.ptr()) || !same_rows(storage.arrays_[0], array)) return std::nullopt;
    storage.may_move_ |= lasting && !py::isinstance<py::array>(owner);
    storage.same_strides_ &= same_strides(storage.arrays_[0], array);
  }
  return storage;
}

Array Storage::current(size_t part) const {
  if (!may_move_) return arrays_[part];
  Array array;
  if (!array.read(PyTuple_GET_ITEM(owners_.ptr(), part)) || !same_rows(arrays_[part], array)) {
    throw py::value_error("a tensor has changed its shape or type since the dataset was made");
  }
  return array;
}

void Storage::check(const Parts& parts, size_t count) const {
  if (count == 0 || (parts ? static_cast<size_t>(parts->size()) != count : arrays_.size() != 1)) {
    throw py::value_error("expected some indices, and one array or a part for each index");
  }
}

size_t Storage::part_of(const Parts& parts, size_t i) const {
  const auto part = parts ? static_cast<size_t>(parts->data()[i]) : 0;
  if (part >= arrays_.size()) throw py::index_error("no such array");
  return part;
}

template <class Locate>
Column Storage::pick(const Parts& parts, size_t count, std::optional<int64_t> step,
                     const Locate& locate) const {
  check(parts, count);
  const auto checked = [&](size_t i, size_t part, const Array& array) {
    const Run run = locate(i, part);
    const int64_t rows = array.dims[0].size, apart = step.value_or(1);
    const bool inside =
        run.start >= 0 && run.length >= 0 && run.start <= rows - (run.length > 0) &&
        run.length - 1 <= (apart == 1 ? rows - 1 - run.start : (rows - 1 - run.start) / apart);
    if (!inside) out_of_range(run.start, run.length, rows);
    return run;
  };
  const auto shape_as_item = [&](Array& array, int64_t length) {
    if (!step) return void(array.dims.erase(array.dims.begin()));
    array.dims[0].size = length;
    array.dims[0].src_stride *=
        std::min(*step, INT64_MAX / (std::abs(array.dims[0].src_stride) + 1));
  };

  if (arrays_.size() > 1 && (may_move_ || !same_strides_)) {
    std::vector<Array> items(count);
    for (size_t i = 0; i < count; ++i) {
      const size_t part = part_of(parts, i);
      Array& item = items[i] = current(part);
      const Run run = checked(i, part, item);
      item.data += run.start * item.dims[0].src_stride;
      shape_as_item(item, run.length);
    }
    return Column(owners_, std::move(items));
  }

  Array model = current(0);
  Indices places(static_cast<py::ssize_t>(count));
  int64_t* place = places.mutable_data();
  std::vector<int64_t> lengths(step ? count : 0);
  for (size_t i = 0; i < count; ++i) {
    const size_t part = part_of(parts, i);
    const Array& array = part ? arrays_[part] : model;
    const Run run = checked(i, part, array);
    place[i] = static_cast<int64_t>(reinterpret_cast<uintptr_t>(array.data) -
                                    reinterpret_cast<uintptr_t>(model.data)) +
               run.start * array.dims[0].src_stride;
    if (step) lengths[i] = run.length;
  }
  shape_as_item(model, step ? lengths[0] : 1);
  if (std::all_of(lengths.begin(), lengths.end(), [&](int64_t n) { return n == lengths[0]; })) {
    lengths.clear();
  }
  return Column(owners_, std::move(model), std::move(places), 1, std::move(lengths));
}

Column Storage::rows(const Parts& parts, const Indices& indices) const {
  const auto count = static_cast<size_t>(indices.size());
  const int64_t* index = indices.data();
  if (parts) return pick(parts, count, {}, [&](size_t i, size_t) { return Run{index[i], 1}; });

  check(parts, count);
  Array model = current(0);
  const Dim rows = model.dims[0];
  int64_t signs = 0;  // with no branch, so that it is vectorised
  for (size_t i = 0; i < count; ++i) {
    signs |= index[i] | static_cast<int64_t>(static_cast<uint64_t>(rows.size - 1) -
                                             static_cast<uint64_t>(index[i]));
  }
  for (size_t i = 0; signs < 0 && i < count; ++i) {
    if (index[i] < 0 || index[i] >= rows.size) out_of_range(index[i], 1, rows.size);
  }
  model.dims.erase(model.dims.begin());
  return Column(owners_, std::move(model), indices, rows.src_stride, {});
}

Column Storage::runs(const Parts& parts, const Indices& starts,
                     const std::variant<int64_t, Indices>& lengths, int64_t step) const {
  const Indices* each = std::get_if<Indices>(&lengths);
  if (step < 1 || (each && each->size() != starts.size())) {
    throw py::value_error("expected a positive step, and a length for each start");
  }
  return pick(parts, static_cast<size_t>(starts.size()), step, [&](size_t i, size_t) {
    return Run{starts.data()[i], each ? each->data()[i] : std::get<int64_t>(lengths)};
  });
}

Column Storage::lists(const Storage& offsets, const Parts& parts, const Indices& indices) const {
  const Array& first = offsets.arrays_[0];
  const bool wide = first.dtype == &int64_dtype();
  if (offsets.may_move_ || !offsets.same_strides_ || offsets.arrays_.size() != arrays_.size() ||
      first.swapped || first.dims.size() != 1 || !(wide || first.dtype == &integer_dtype(4))) {
    throw py::value_error("expected an ndarray of int32 or int64 offsets for each array");
  }
  return pick(parts, static_cast<size_t>(indices.size()), 1, [&](size_t i, size_t part) {
    const Array& bounds = offsets.arrays_[part];
    const Dim& dim = bounds.dims[0];
    const int64_t index = indices.data()[i];
    if (index < 0 || index >= dim.size - 1) out_of_range(index, 2, dim.size);
    const auto read = wide ? load<int64_t> : load<int32_t>;
    const char* at = bounds.data + index * dim.src_stride;
    const int64_t start = read(at), stop = read(at + dim.src_stride);
    return Run{start, start < 0 || stop < start ? -1 : stop - start};
  });
}

void bind_storage(py::module_& module) {
  py::class_<Storage>(module, "Storage")
      .def("rows", &Storage::rows)
      .def("runs", &Storage::runs)
      .def("lists", &Storage::lists);
  module.def("read_storage", [](const py::tuple& arrays) { return Storage::read(arrays, true); });
}

}  // namespace fastcollate
