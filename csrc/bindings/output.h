// Makes the tensors that the user gets, and fills them.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "bindings/array.h"
#include "core/copy/engine.h"
#include "core/memory/block.h"

namespace fastcollate {

// Where a batch goes and how many threads take it there. Decided in _memory/placement.py.
struct Target {
  Place place;
  int threads;
  Pinning pin_on_arrival;
  py::object allocate;       // None, or (shape, dtype) -> a contiguous tensor, or None for `place`
  bool keeps_channels_last;  // whether samples that are stacked as they are keep that format
};

struct Output {
  py::object tensor;
  char* data;
  size_t bytes;
};

// An uninitialised, contiguous tensor with a storage of exactly its size, which can grow. Throws
// std::bad_alloc.
Output make_output(const Target& target, const DType& dtype, const Shape& shape,
                   bool anchored = false);

// A contiguous tensor whose storage owns the block.
//
// share_memory_() moves a storage's data and lets the old go, although NumPy views still point to
// it. An anchored block stays until the storage itself dies. make_output anchors all but small,
// private blocks, for which that would cost more than the rest of the call, and which behave as
// torch's own.
py::object wrap(std::shared_ptr<Block> block, const DType& dtype, const Shape& shape,
                bool anchored);

// Lets torch move the tensor's storage to a larger allocation, as `resize_` and `out=` do. Torch
// forbids that for memory that it has imported, and once it has given NumPy a view. So nothing may
// point to the data afterwards, unless its block is anchored. Does nothing without a StorageProbe.
void allow_growth(py::handle tensor);

// The block that a tensor's storage is anchored to, or null.
std::shared_ptr<Block> block_of(py::handle tensor);

// Runs the plan, without the GIL unless it is short. The caller must hold the sources.
void fill(const Output& output, const Plan& plan, const Target& target);
void fill(const Output& output, const Gather& gather, const Target& target);

}  // namespace fastcollate
