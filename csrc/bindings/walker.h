// Collates the common structures without running Python: exact dicts, lists and tuples, named
// tuples, arrays, scalars and strings.
//
// Any other column, and any that is faulty, goes to `visit(column, trail)`. That is the complete
// walker in _collate/walk.py, which alone words errors, and which calls back here for the column's
// children.
#pragma once

#include "bindings/output.h"

namespace fastcollate {

// Deeper samples are refused. Pickling them for the way out of a worker would overflow the stack.
inline constexpr size_t kMaxDepth = 100;

// `column` is a list or tuple that is not empty. `trail` leads to it from the top of the first
// sample, as (container, key) pairs. `has_handler` is None, or tells from a column's first item
// that the user has registered a function for it.
py::object collate(py::handle column, const Target& target, py::handle visit,
                   const py::tuple& trail, py::handle has_handler);

}  // namespace fastcollate
