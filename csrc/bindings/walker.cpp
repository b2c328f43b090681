#include "bindings/walker.h"

#include <pybind11/critical_section.h>

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include "bindings/join.h"
#include "bindings/numbers.h"
#include "bindings/torch_api.h"

namespace fastcollate {
namespace {

class Walker {
 public:
  Walker(const Target& target, py::handle visit, const py::tuple& trail, py::handle has_handler)
      : target_(target), visit_(visit), has_handler_(has_handler) {
    for (const py::handle step : trail) {
      const auto pair = step.cast<py::tuple>();
      trail_.emplace_back(pair[0], pair[1]);
    }
  }

  py::object collate(py::handle column) {
    // Our own references: another thread may edit the column meanwhile.
    const py::tuple items(py::reinterpret_borrow<py::object>(column));
    if (items.empty()) throw py::value_error("the column is empty");
    PyObject* first = PyTuple_GET_ITEM(items.ptr(), 0);
    if (!has_handler_.is_none() && has_handler_(py::handle(first)).cast<bool>()) {
      return visit_(column, trail());
    }
    if (PyUnicode_CheckExact(first) || PyBytes_CheckExact(first)) {
      return py::reinterpret_borrow<py::object>(column);
    }
    py::object batch = try_collate(items, first);
    return batch.is_none() ? visit_(column, trail()) : batch;
  }

 private:
  py::object try_collate(const py::tuple& items, PyObject* first) {
    if (PyDict_CheckExact(first)) return can_enter(first) ? dicts(items, first) : py::none();
    if (PyTuple_Check(first) || PyList_CheckExact(first)) {
      return can_enter(first) ? sequences(items, first) : py::none();
    }
    // Where tensors are slow to read, Python decides whether they are worth it.
    if (Py_TYPE(first) == torch_api().tensor_type && !torch_api().direct()) return py::none();
    try {
      if (is_array(first)) return stack_arrays(items, target_, py::none());
      return stack_scalars(items, target_);
    } catch (const std::bad_alloc&) {
      return py::none();
    }
  }

  bool can_enter(PyObject* container) const {
    return trail_.size() < kMaxDepth &&
           std::none_of(
               trail_.begin(), trail_.end(),
               [&](auto& step) { return step.first.ptr() == container; });
  }

  py::object child(PyObject* container, py::object key, py::handle column) {
    trail_.emplace_back(py::reinterpret_borrow<py::object>(container), std::move(key));
    py::object batch = collate(column);
    trail_.pop_back();
    return batch;
  }

  // All columns are made before any is collated, so a fault is found before any work is done.
  py::object dicts(const py::tuple& items, PyObject* first) {
    const py::tuple keys = keys_of(first);
    std::vector<py::list> columns = empty_columns<py::list>(keys.size(), items.size());
    for (size_t i = 0; i < items.size(); ++i) {
      PyObject* item = PyTuple_GET_ITEM(items.ptr(), i);
      const py::scoped_critical_section lock(item);
      if (!PyDict_CheckExact(item) || PyDict_GET_SIZE(item) != PyTuple_GET_SIZE(keys.ptr()))
        return py::none();
      for (size_t k = 0; k < columns.size(); ++k) {
        PyObject* value = PyDict_GetItemWithError(item, PyTuple_GET_ITEM(keys.ptr(), k));
        if (!value && PyErr_Occurred()) throw py::error_already_set();
        if (!value) return py::none();
        PyList_SET_ITEM(columns[k].ptr(), i, Py_NewRef(value));
      }
    }
    py::dict batch;
    for (size_t k = 0; k < columns.size(); ++k) batch[keys[k]] = child(first, keys[k], columns[k]);
    return std::move(batch);
  }

  py::object sequences(const py::tuple& items, PyObject* first) {
    const bool named = !PyTuple_CheckExact(first) && !PyList_CheckExact(first);
    if (named && !is_plain_named_tuple(first)) return py::none();
    const Py_ssize_t length = PySequence_Fast_GET_SIZE(first);
    std::vector<py::tuple> columns = empty_columns<py::tuple>(length, items.size());
    for (size_t i = 0; i < items.size(); ++i) {
      PyObject* item = PyTuple_GET_ITEM(items.ptr(), i);
      const py::scoped_critical_section lock(item);
      if (Py_TYPE(item) != Py_TYPE(first) || PySequence_Fast_GET_SIZE(item) != length) {
        return py::none();
      }
      for (Py_ssize_t k = 0; k < length; ++k) {
        PyTuple_SET_ITEM(columns[k].ptr(), i, Py_NewRef(PySequence_Fast_GET_ITEM(item, k)));
      }
    }
    py::list batch;
    for (Py_ssize_t k = 0; k < length; ++k) batch.append(child(first, py::int_(k), columns[k]));
    return named ? py::type::handle_of(first)(*batch) : std::move(batch);
  }

  static py::tuple keys_of(PyObject* dict) {
    const py::scoped_critical_section lock(dict);
    return py::tuple(py::reinterpret_borrow<py::object>(dict));
  }

  static bool is_plain_named_tuple(PyObject* tuple) {
    return Py_TYPE(tuple)->tp_iter == PyTuple_Type.tp_iter && py::hasattr(tuple, "_fields");
  }

  template <class Column>
  static std::vector<Column> empty_columns(size_t count, size_t length) {
    std::vector<Column> columns;
    columns.reserve(count);
    for (size_t k = 0; k < count; ++k) columns.emplace_back(length);
    return columns;
  }

  py::tuple trail() const {
    py::tuple steps(trail_.size());
    for (size_t i = 0; i < trail_.size(); ++i) {
      steps[i] = py::make_tuple(trail_[i].first, trail_[i].second);
    }
    return steps;
  }

  const Target& target_;
  const py::handle visit_, has_handler_;
  std::vector<std::pair<py::object, py::object>> trail_;
};

}  // namespace

py::object collate(py::handle column, const Target& target, py::handle visit,
                   const py::tuple& trail, py::handle has_handler) {
  return Walker(target, visit, trail, has_handler).collate(column);
}

}  // namespace fastcollate
