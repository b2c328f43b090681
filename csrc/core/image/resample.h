// Bilinear and bicubic resizing with antialiasing, in the fixed-point arithmetic of Pillow or
// torch.
//
// Both go over one axis and then the other, and round to bytes in between.
#pragma once

#include <vector>

#include "core/image/geometry.h"
#include "core/kernels/kernels.h"

namespace fastcollate::image {

// How some of the positions along a resized axis are made from those of the original.
class AxisWeights {
 public:
  AxisWeights(const Step& step, int64_t from, int64_t to, Span wanted);

  Span needed() const { return needed_; }

  // These take a packed view of the `needed` rows or columns, and give one of those wanted.
  View down(const View& source) const;
  View across(const View& source) const;

 private:
  Weights for_kernel() const;

  Span needed_;
  bool unchanged_;
  int shift_ = 0;
  size_t most_taps_ = 0;
  std::vector<int32_t> first_, taps_, weights_;  // `first_` counts from the start of `needed_`
};

bool goes_down_first(const Step& step, Size from, Size to);

// For nearest-neighbour resizing: the original position of each one that is wanted.
std::vector<int64_t> nearest(const Step& step, int64_t from, int64_t to, Span wanted);

}  // namespace fastcollate::image
