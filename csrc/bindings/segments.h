// Index arithmetic for a batch whose samples lie end to end. Each sample is a segment of it.
#pragma once

#include <pybind11/pybind11.h>

namespace fastcollate {

void bind_segments(pybind11::module_& module);

}  // namespace fastcollate
