#include "bindings/join.h"

#include "bindings/memory_format.h"
#include "bindings/sources.h"

namespace fastcollate {

py::object stack_arrays(const py::tuple& items, const Target& target, py::handle out) {
  const size_t count = items.size();
  Array array, given;
  if (count == 0 || !array.read(PyTuple_GET_ITEM(items.ptr(), 0))) return py::none();
  const bool into = !out.is_none();
  if (!into && target.keeps_channels_last && is_channels_last(array)) {
    return stack_unchanged(Column::read(items, false), target);
  }
  const DType& dtype = *array.dtype;
  const Shape item_shape = array.shape();
  const size_t item_bytes = array.bytes();
  const Shape shape = with_rows(count, item_shape);

  if (into && !(given.read(out.ptr()) && given.dtype == &dtype && given.has_shape(shape) &&
                given.contiguous())) {
    return py::none();
  }

  Plan plan;
  plan.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    if (i > 0 && !array.read(PyTuple_GET_ITEM(items.ptr(), i))) return py::none();
    if (array.dtype != &dtype || !array.has_shape(item_shape)) return py::none();
    if (into && array.overlaps(given.data, given.bytes())) return py::none();
    array.add_to(plan, i * item_bytes);
  }
  const Output output = into ? Output{py::reinterpret_borrow<py::object>(out),
                                      const_cast<char*>(given.data), given.bytes()}
                             : make_output(target, dtype, shape);
  fill(output, plan, target);
  return output.tensor;
}

py::object copy_array(py::handle item, const Target& target) {
  Array array;
  if (!array.read(item.ptr())) return py::reinterpret_borrow<py::object>(item);
  const Output output = make_output(target, *array.dtype, array.shape());
  Plan plan;
  array.add_to(plan, 0);
  fill(output, plan, target);
  return output.tensor;
}

}  // namespace fastcollate
