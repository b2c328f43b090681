#include "bindings/column.h"

#include <algorithm>

#include "bindings/memory_format.h"

namespace fastcollate {

std::optional<Column> Column::read(const py::tuple& items, bool subclasses) {
  if (items.empty()) return std::nullopt;
  std::vector<Array> arrays(items.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    Array& array = arrays[i];
    if (!array.read(PyTuple_GET_ITEM(items.ptr(), i), subclasses) ||
        array.dtype != arrays[0].dtype || array.dims.size() != arrays[0].dims.size()) {
      return std::nullopt;
    }
  }
  return Column(items, std::move(arrays));
}

std::optional<Column> Column::merge(const py::list& columns, const Indices& order) {
  const py::tuple owners(columns);
  std::vector<Array> all, items;
  for (const py::handle column : owners) {
    column.cast<const Column&>().each([&](const Array& array) { all.push_back(array); });
  }
  const auto same_size = [](const Dim& a, const Dim& b) { return a.size == b.size; };
  for (py::ssize_t i = 0; i < order.size(); ++i) {
    const Array& item = items.emplace_back(all.at(static_cast<size_t>(order.data()[i])));
    const std::vector<Dim>& dims = items[0].dims;
    if (item.dtype != items[0].dtype || item.dims.size() != dims.size() ||
        (!dims.empty() &&
         !std::equal(dims.begin() + 1, dims.end(), item.dims.begin() + 1, same_size))) {
      return std::nullopt;
    }
  }
  return items.empty() ? std::nullopt : std::optional(Column(owners, std::move(items)));
}

bool Column::uniform() const {
  if (arrays_.size() == 1) return lengths_.empty();
  const Shape shape = first().shape();
  return std::all_of(arrays_.begin(), arrays_.end(),
                     [&](const Array& array) { return array.has_shape(shape); });
}

bool Column::channels_last() const {
  bool all = is_channels_last(first());
  if (all) each([&](const Array& array) { all = all && is_channels_last(array); });
  return all;
}

std::optional<Gather> Column::as_gather() const {
  if (!places_ || !lengths_.empty() || first().swapped || !first().contiguous())
    return std::nullopt;
  return Gather{first().data, unit_, first().bytes(), places_->data(), size()};
}

}  // namespace fastcollate
