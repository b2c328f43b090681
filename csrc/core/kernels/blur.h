// The box filters of which Pillow makes a Gaussian blur. As in pack.h, everything has internal
// linkage.
#pragma once

#include "core/kernels/channels.h"

namespace fastcollate {
namespace {

// Returns (sum * inner + ends * outer) / 2^24, rounded. It is worked out in 16-bit halves, of which
// a vector holds twice as many as it would whole products.
class BoxWeights {
 public:
  explicit BoxWeights(const BoxFilter& box)
      : inner_high_(static_cast<uint16_t>(box.inner >> 16)),
        inner_low_(static_cast<uint16_t>(box.inner)),
        outer_high_(static_cast<uint16_t>(box.outer >> 16)),
        outer_low_(static_cast<uint16_t>(box.outer)) {}

  uint16_t operator()(uint16_t sum, uint16_t ends) const {
    const uint16_t first = low(sum, inner_low_), second = low(ends, outer_low_);
    const bool carry = static_cast<uint16_t>(first + second) < first;
    return static_cast<uint16_t>(low(sum, inner_high_) + low(ends, outer_high_) +
                                 high(sum, inner_low_) + high(ends, outer_low_) + carry + 128) >>
           8;
  }

 private:
  static uint16_t low(uint16_t a, uint16_t b) { return static_cast<uint16_t>(uint32_t{a} * b); }
  static uint16_t high(uint16_t a, uint16_t b) {
    return static_cast<uint16_t>(uint32_t{a} * b >> 16);
  }

  uint16_t inner_high_, inner_low_, outer_high_, outer_low_;
};

inline size_t whole_blocks(size_t count) {
  return (count + kBlurBlock - 1) / kBlurBlock * kBlurBlock;
}

void to_line(uint16_t* __restrict line, const uint8_t* __restrict pixels, size_t count,
             int channels) {
  if (channels == 1) {
    for (size_t i = 0; i < count; ++i) line[i] = pixels[i];
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    for (size_t c = 0; c < 3; ++c) line[3 * i + c] = pixels[4 * i + c];
  }
}

void from_line(uint8_t* __restrict pixels, const uint16_t* __restrict line, size_t count,
               int channels) {
  if (channels == 1) {
    for (size_t i = 0; i < count; ++i) pixels[i] = static_cast<uint8_t>(line[i]);
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    for (size_t c = 0; c < 3; ++c) pixels[4 * i + c] = static_cast<uint8_t>(line[3 * i + c]);
    pixels[4 * i + 3] = 0;  // A loop that leaves gaps is not vectorised.
  }
}

// Writes the sums of `length` values that lie `step` apart, from each of the first `count` on.
// Each pass doubles the length of the sums, and adds one more value if `length` has that bit.
inline void sum_runs(uint16_t* __restrict sums, const uint16_t* __restrict src, size_t count,
                     size_t step, size_t length) {
  size_t bit = 1;
  while (2 * bit <= length) bit *= 2;
  std::memcpy(sums, src, (count + (length - 1) * step) * sizeof(uint16_t));
  for (; bit > 1; bit /= 2) {
    const size_t done = length / bit, next = length / (bit / 2);
    const size_t needed = count + (length - next) * step;
    const uint16_t extra = next % 2 ? 0xffff : 0;
    const uint16_t* last = src + (next - 1) * step;
    for (size_t i = 0; i < needed; ++i) {
      sums[i] = static_cast<uint16_t>(sums[i] + sums[i + done * step] + (last[i] & extra));
    }
  }
}

void blur_across(uint16_t* __restrict dst, const uint16_t* __restrict src, size_t count,
                 int channels, const BoxFilter& box, uint16_t* scratch) {
  const auto step = static_cast<size_t>(channels);
  const size_t length = 2 * box.radius + 1, rounded = whole_blocks(count);
  const BoxWeights weigh_box(box);
  const uint16_t *inside = src + step, *after = inside + length * step;
  const auto filter = [&](auto sum_at) {
    for (size_t i = 0; i < rounded; ++i) {
      dst[i] =
          weigh_box(static_cast<uint16_t>(sum_at(i)), static_cast<uint16_t>(src[i] + after[i]));
    }
  };
  if (length == 3) {
    return filter([&](size_t i) { return inside[i] + inside[i + step] + inside[i + 2 * step]; });
  }
  if (length > 1) sum_runs(scratch, inside, rounded, step, length);
  filter([sums = length > 1 ? scratch : inside](size_t i) { return sums[i]; });
}

void blur_down(uint16_t* __restrict dst, uint16_t* __restrict sums, const uint16_t* leaving,
               const uint16_t* entering, const uint16_t* next, size_t count, const BoxFilter& box) {
  const BoxWeights weigh_box(box);
  const size_t rounded = whole_blocks(count);
  for (size_t i = 0; i < rounded; ++i) {
    sums[i] = static_cast<uint16_t>(sums[i] + entering[i] - leaving[i]);
    dst[i] = weigh_box(sums[i], static_cast<uint16_t>(leaving[i] + next[i]));
  }
}

}  // namespace
}  // namespace fastcollate
