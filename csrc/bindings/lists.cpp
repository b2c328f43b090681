#include "bindings/lists.h"

#include <pybind11/critical_section.h>
#include <pybind11/numpy.h>

#include <algorithm>
#include <cstdint>

namespace fastcollate {

namespace py = pybind11;

namespace {

enum Kind { kBools, kInts, kFloats, kOther };

// Only types whose conversion runs no Python, so a locked list cannot change under us.
Kind kind_of(PyObject* number) {
  if (PyLong_CheckExact(number)) return kInts;
  if (PyFloat_CheckExact(number)) return kFloats;
  if (PyBool_Check(number)) return kBools;
  return PyLong_Check(number) ? kInts : kOther;  // such as an IntEnum
}

void read(PyObject* number, bool& value) { value = PyObject_IsTrue(number) == 1; }

void read(PyObject* number, int64_t& value) { value = PyLong_AsLongLong(number); }

void read(PyObject* number, double& value) {
  value = PyLong_Check(number) ? PyLong_AsDouble(number) : PyFloat_AsDouble(number);
}

// Stops at the first call that gives false.
template <class Visit>
bool for_each_number(const py::list& lists, const Visit& visit) {
  for (const py::handle list : lists) {
    if (!PyList_Check(list.ptr()) && !PyTuple_Check(list.ptr())) return false;
    const py::scoped_critical_section lock(list);
    PyObject** items = PySequence_Fast_ITEMS(list.ptr());
    if (!std::all_of(items, items + PySequence_Fast_GET_SIZE(list.ptr()), visit)) return false;
  }
  return true;
}

template <class T, Kind kWidest>
py::object read_as(const py::list& lists, py::ssize_t count) {
  py::array_t<T> values(count);  // the lists may change meanwhile, so they are checked again
  T *next = values.mutable_data(), *const end = next + count;
  const bool complete = for_each_number(lists, [&](PyObject* number) {
    if (next == end || kind_of(number) > kWidest) return false;
    read(number, *next);
    return *next++ != static_cast<T>(-1) || !PyErr_Occurred();
  });
  PyErr_Clear();
  return complete && next == end ? py::object(std::move(values)) : py::none();
}

}  // namespace

py::object read_numbers(const py::list& lists) {
  Kind widest = kBools;
  py::ssize_t count = 0;
  const bool numeric = for_each_number(lists, [&](PyObject* number) {
    ++count;
    widest = std::max(widest, kind_of(number));
    return widest != kOther;
  });
  if (!numeric) return py::none();
  if (widest == kFloats) return read_as<double, kFloats>(lists, count);
  if (widest == kBools && count) return read_as<bool, kBools>(lists, count);
  return read_as<int64_t, kInts>(lists, count);
}

}  // namespace fastcollate
