// One field of every sample, as Arrays of one dtype and rank: given one by one, or picked from a
// Storage. Nothing has been copied yet.
#pragma once

#include <pybind11/numpy.h>

#include <optional>
#include <utility>
#include <vector>

#include "bindings/array.h"

namespace fastcollate {

namespace py = pybind11;

using Indices = py::array_t<int64_t, py::array::c_style>;

class Column {
 public:
  // Null unless the items are such Arrays. `subclasses` is as for Array::read.
  static std::optional<Column> read(const py::tuple& items, bool subclasses);

  // Item i is the one at order[i] of all the Columns' items. Null unless those have one dtype, and
  // differ in no dimension but the first.
  static std::optional<Column> merge(const py::list& columns, const Indices& order);

  // `owners` keeps the arrays valid.
  Column(py::object owners, std::vector<Array> items)
      : owners_(std::move(owners)), arrays_(std::move(items)) {}

  // Item i is `model`, moved by places[i] * unit bytes. If there are `lengths`, its first dimension
  // has the size lengths[i].
  Column(py::object owners, Array model, Indices places, int64_t unit, std::vector<int64_t> lengths)
      : owners_(std::move(owners)),
        places_(std::move(places)),
        unit_(unit),
        lengths_(std::move(lengths)) {
    arrays_.push_back(std::move(model));
  }

  size_t size() const { return places_ ? static_cast<size_t>(places_->size()) : arrays_.size(); }
  const Array& first() const { return arrays_[0]; }  // for its shape
  const DType& dtype() const { return *first().dtype; }
  size_t rank() const { return first().dims.size(); }
  bool uniform() const;        // whether all have one shape
  bool channels_last() const;  // whether torch takes all for channels-last

  // Where the items are picked, contiguous and of one shape.
  std::optional<Gather> as_gather() const;

  // Calls `visit` with each item in turn, which is valid during that call.
  template <class Visit>
  void each(const Visit& visit) const {
    if (!places_) {
      for (const Array& array : arrays_) visit(array);
      return;
    }
    Array item = first();
    const int64_t* place = places_->data();
    for (size_t i = 0, count = size(); i < count; ++i) {
      item.data = moved(first().data, place[i] * unit_);
      if (!lengths_.empty()) item.dims[0].size = lengths_[i];
      visit(item);
    }
  }

 private:
  py::object owners_;
  std::vector<Array> arrays_;  // the items, or their model
  std::optional<Indices> places_;
  int64_t unit_ = 0;
  std::vector<int64_t> lengths_;
};

}  // namespace fastcollate
