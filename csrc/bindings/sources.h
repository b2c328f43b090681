// The native half of the rules in _collate/rules: concatenating, padding and converting a column.
// Python checks the shapes and words the errors. The checks here only keep memory safe.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "bindings/column.h"
#include "bindings/output.h"

namespace fastcollate {

// The column stacked as it is. None if there is no column, or its shapes differ.
py::object stack_unchanged(const std::optional<Column>& column, const Target& target);

void bind_sources(pybind11::module_& module);

}  // namespace fastcollate
