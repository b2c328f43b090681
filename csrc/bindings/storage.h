// Arrays that hold the values of many samples, and the Columns that are picked from them.
//
// The arrays are a table's chunks or a dataset's series. A pick costs the same however many there
// are, and one that would reach outside its array throws.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "bindings/column.h"

namespace fastcollate {

// For each item, which array it comes from. Null if there is only one.
using Parts = std::optional<Indices>;

class Storage {
 public:
  // Null unless all are Arrays with rows of one shape and dtype. One that is `lasting` may be used
  // after other code has run, which may have moved a tensor's data.
  static std::optional<Storage> read(const py::tuple& arrays, bool lasting);

  // Item i is row indices[i]. Nobody may change `indices` afterwards.
  Column rows(const Parts& parts, const Indices& indices) const;

  // Item i is lengths[i] rows, `step` apart, from row starts[i] on.
  Column runs(const Parts& parts, const Indices& starts,
              const std::variant<int64_t, Indices>& lengths, int64_t step) const;

  // Item i is the rows from offsets[j] up to offsets[j + 1], where j is indices[i].
  Column lists(const Storage& offsets, const Parts& parts, const Indices& indices) const;

 private:
  struct Run {
    int64_t start, length;
  };

  // `locate(i, part)` gives item i's run. Without a `step`, the item is that run's only row.
  template <class Locate>
  Column pick(const Parts& parts, size_t count, std::optional<int64_t> step,
              const Locate& locate) const;

  Array current(size_t part) const;
  size_t part_of(const Parts& parts, size_t i) const;
  void check(const Parts& parts, size_t count) const;

  py::tuple owners_;
  std::vector<Array> arrays_;
  bool may_move_ = false;     // if so, `arrays_` is good for nothing but shapes
  bool same_strides_ = true;  // if so, one Array describes every item but for its place and length
};

void bind_storage(py::module_& module);

}  // namespace fastcollate
