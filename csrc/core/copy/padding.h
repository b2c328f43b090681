// Plans the copy of an array into a larger, contiguous box, and the filling of the rest of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/copy/plan.h"

namespace fastcollate {

class Padding {
 public:
  // `value` is one element of the destination. The Padding must outlive the plans.
  Padding(const std::vector<int64_t>& box, const char* value, size_t size, bool left);

  size_t box_bytes() const { return box_bytes_; }

  // Each byte of the box at `dst` is written once. The destination strides in `dims` are ignored.
  // Throws std::invalid_argument unless the array fits.
  void add(Plan& plan, const char* src, size_t dst, const std::vector<Dim>& dims,
           const Element& element);

 private:
  std::vector<Dim> box_;  // with the value as its source
  std::vector<Dim> scratch_;
  std::vector<char> values_;  // the value, repeated to fill up to a tile
  const size_t size_;
  const bool left_;
  size_t box_bytes_;
};

}  // namespace fastcollate
