// The store behind the cache of decoded images.
#pragma once

#include <pybind11/pybind11.h>

namespace fastcollate {

void bind_shared_store(pybind11::module_& module);

}  // namespace fastcollate
