#include "bindings/column.h"

#include <algorithm>
#include <string>

namespace fastcollate {

std::optional<Column> Column::read(const py::tuple& items, bool subclasses) {
  if (items.empty()) return std::nullopt;
  Column column;
  column.owners_ = items;
  column.arrays_.resize(items.size());
  for (size_t i = 0; i < column.arrays_.size(); ++i) {
    Array& array = column.arrays_[i];
    if (!array.read(PyTuple_GET_ITEM(items.ptr(), i), subclasses) ||
        array.dtype != &column.dtype() || array.dims.size() != column.rank()) {
      return std::nullopt;
    }
  }
  return column;
}

std::optional<Column> Column::select(const py::tuple& arrays, const std::optional<Indices>& parts,
                                     const Indices& indices) {
  if (parts ? parts->size() != indices.size() : arrays.size() != 1) {
    throw py::value_error("expected one array, or a part for each index");
  }
  std::optional<Column> column = read(arrays, false);
  if (!column || column->rank() == 0) return std::nullopt;
  std::vector<int64_t> lengths;
  for (Array& array : column->arrays_) {
    lengths.push_back(array.dims.front().size);
    column->row_strides_.push_back(array.dims.front().src_stride);
    array.dims.erase(array.dims.begin());
  }
  if (!column->uniform()) return std::nullopt;
  column->parts_ = parts;
  column->indices_ = indices;
  const int64_t* index = indices.data();
  for (size_t i = 0, count = column->size(); i < count; ++i) {
    const size_t part = column->part(i);
    if (part >= lengths.size() || index[i] < 0 || index[i] >= lengths[part]) {
      throw py::index_error("index " + std::to_string(index[i]) + " is out of range");
    }
  }
  return column;
}

bool Column::uniform() const {
  if (indices_ || arrays_.size() == 1) return true;
  const Shape shape = first().shape();
  return std::all_of(arrays_.begin(), arrays_.end(),
                     [&](const Array& array) { return array.has_shape(shape); });
}

std::optional<Gather> Column::as_gather() const {
  if (!indices_ || parts_ || first().swapped || !first().contiguous()) return std::nullopt;
  return Gather{first().data, row_strides_[0], first().bytes(), indices_->data(), size()};
}

}  // namespace fastcollate
