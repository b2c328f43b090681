#include "bindings/memory_format.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace fastcollate {

bool is_channels_last(const Array& array) {
  const std::vector<Dim>& dims = array.dims;
  if (dims.size() != 4 && dims.size() != 5) return false;
  const Dim& channels = dims[1];
  if (channels.size == 0 || channels.src_stride <= 0) return false;
  // Going outwards from the channels, each dimension must step over the whole of the last one.
  const auto extent = [](const Dim& dim) { return dim.size * dim.src_stride; };
  int64_t inner = extent(channels);
  for (size_t d = dims.size() - 1; d > 1; --d) {
    if (dims[d].size == 0 || dims[d].src_stride < inner) return false;
    inner = extent(dims[d]);
  }
  // Where nothing lies between the channels and the first dimension, both formats fit, and torch
  // chooses row-major.
  return inner != channels.src_stride && dims[0].size > 0 && dims[0].src_stride >= inner;
}

std::vector<size_t> channels_last_order(size_t rank) {
  std::vector<size_t> order(rank);
  std::iota(order.begin(), order.end(), size_t{0});
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

void move_channels_last(Array& array) {
  std::rotate(array.dims.begin() + 1, array.dims.begin() + 2, array.dims.end());
  auto dense = static_cast<int64_t>(array.dtype->size);
  for (size_t d = array.dims.size(); d-- > 0;) {
    array.dims[d].dst_stride = dense;
    dense *= array.dims[d].size;
  }
}

void stride_as_channels_last(pybind11::handle batch, const Shape& shape) {
  Shape joined(shape.begin() + 1, shape.end()), strides(joined.size());
  joined[0] *= shape[0];
  const std::vector<size_t> order = channels_last_order(joined.size());
  int64_t dense = 1;
  for (auto d = order.rbegin(); d != order.rend(); ++d) {
    strides[*d] = dense;
    dense *= joined[*d];
  }
  // Torch's own view decides the strides of dimensions of size 1.
  const pybind11::object split = batch.attr("as_strided")(joined, strides).attr("view")(shape);
  batch.attr("as_strided_")(shape, split.attr("stride")());
}

}  // namespace fastcollate
