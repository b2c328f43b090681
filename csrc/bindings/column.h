// One field of every sample, as Arrays of one dtype and rank: given one by one, or as rows that are
// picked from larger arrays. Nothing has been copied yet.
#pragma once

#include <pybind11/numpy.h>

#include <optional>
#include <vector>

#include "bindings/array.h"

namespace fastcollate {

namespace py = pybind11;

using Indices = py::array_t<int64_t, py::array::c_style>;

class Column {
 public:
  // Null unless the items are such Arrays. `subclasses` is as for Array::read.
  static std::optional<Column> read(const py::tuple& items, bool subclasses);

  // Item i is arrays[parts[i]][indices[i]]; without `parts`, from the only array. Null unless all
  // are Arrays with rows of one shape and dtype. Throws for an index that is out of range. Nobody
  // may change `parts` or `indices` afterwards.
  static std::optional<Column> select(const py::tuple& arrays, const std::optional<Indices>& parts,
                                      const Indices& indices);

  size_t size() const { return indices_ ? static_cast<size_t>(indices_->size()) : arrays_.size(); }
  const Array& first() const { return arrays_[0]; }  // for its shape
  const DType& dtype() const { return *first().dtype; }
  size_t rank() const { return first().dims.size(); }
  bool uniform() const;  // whether all have one shape

  // Where the items are contiguous rows of one array.
  std::optional<Gather> as_gather() const;

  // Calls `visit` with each item in turn, which is valid during that call.
  template <class Visit>
  void each(const Visit& visit) const {
    if (!indices_) {
      for (const Array& array : arrays_) visit(array);
      return;
    }
    Array row = first();
    const int64_t* index = indices_->data();
    for (size_t i = 0, count = size(); i < count; ++i) {
      const size_t table = part(i);
      if (parts_) row = arrays_[table];
      row.data = arrays_[table].data + index[i] * row_strides_[table];
      visit(row);
    }
  }

 private:
  size_t part(size_t i) const { return parts_ ? static_cast<size_t>(parts_->data()[i]) : 0; }

  py::object owners_;          // keeps the arrays valid
  std::vector<Array> arrays_;  // the items, or with indices the first row of each array
  std::vector<int64_t> row_strides_;
  std::optional<Indices> parts_, indices_;
};

}  // namespace fastcollate
