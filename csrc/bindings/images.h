// Plans and renders the images of a batch. _images/batch.py tells the order of the calls.
#pragma once

#include <pybind11/pybind11.h>

namespace fastcollate {

void bind_images(pybind11::module_& module);

}  // namespace fastcollate
