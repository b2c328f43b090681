// The strides that torch.stack gives a batch. They decide which kernel a convolution takes.
//
// Torch joins the samples along their first dimension, and then splits that in two. The join is
// channels-last if every sample looks so, which only one of rank 4 or 5 can. Any other batch is
// row-major. In a worker, default_collate passes a row-major `out=`, so there every batch is.
#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <vector>

#include "bindings/array.h"

namespace fastcollate {

// Whether torch takes these strides for channels-last. They need not be dense.
bool is_channels_last(const Array& array);

// A sample's dimensions as channels-last memory has them, from the outermost on.
std::vector<size_t> channels_last_order(size_t rank);

// Reorders the array's dimensions in that way, so that its contiguous copy is channels-last.
void move_channels_last(Array& array);

// Gives a new, contiguous tensor of that shape the strides of stacked channels-last samples.
void stride_as_channels_last(pybind11::handle batch, const Shape& shape);

}  // namespace fastcollate
