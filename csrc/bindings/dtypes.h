// The element types that are handled natively, and their names in torch, NumPy and DLPack.
#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/kernels/kernels.h"

namespace fastcollate {

namespace py = pybind11;

// There is one instance of each, so pointers can be compared.
struct DType {
  const char* name;  // in torch and in NumPy
  uint8_t code;      // in DLPack
  size_t size;
  std::optional<Scalar> scalar = {};  // if the engine converts to and from it
  PyObject* torch = nullptr;          // null if this torch lacks the type
};

// Call once, before any of the below.
void load_dtypes();

const DType& bool_dtype();
const DType& int64_dtype();
const DType& float64_dtype();
const DType& integer_dtype(size_t size);  // of 1, 2, 4 or 8 bytes; uint8 or signed

// These give null for a type that is not handled.
const DType* dtype_from_torch(PyObject* dtype);
const DType* dtype_from_dlpack(uint8_t code, uint8_t bits);
const DType* dtype_from_numpy(int type_number);
const DType* dtype_of_numpy_scalar(PyTypeObject* type);

// As dtype_from_torch, but throws TypeError.
const DType& require_dtype(py::handle dtype);

}  // namespace fastcollate
