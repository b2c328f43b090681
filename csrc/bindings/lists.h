// Reads Python lists of numbers.
#pragma once

#include <pybind11/pybind11.h>

namespace fastcollate {

// The numbers of all the lists or tuples end to end, as an ndarray of bool, int64 or float64,
// whichever is the first to hold them all; int64 if there are none. None if an item is not
// one of Python's own numbers, or an integer is too large.
//
// Other threads may edit the inner lists meanwhile, but not `lists` itself.
pybind11::object read_numbers(const pybind11::list& lists);

}  // namespace fastcollate
