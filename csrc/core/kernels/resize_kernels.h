// The two passes of a resize, for the builds that have faster ones than `weigh`. resize.h has their
// code.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastcollate {

// Weights in the form for a 16-bit multiply-add. A weight w has up to 24 bits, so it is stored as
// the pair (w & 255, w >> 8), and a byte p is widened to the pair (p, 256 p - 32768). Their dot
// product is w p - 32768 (w >> 8), and the start of each sum makes up for the second term.
struct SplitWeights {
  size_t count;
  const int32_t *first, *taps;  // as in Weights. `first` never falls
  const uint32_t* pairs;        // `most_taps` for each result
  const uint32_t* starts;       // one for each result, with the half for rounding
  size_t most_taps;
  int shift;
};

// Rows of four-byte words: either colour pixels, or four grey ones each.
struct Words {
  const uint8_t* data;
  ptrdiff_t stride;
  size_t rows, bytes;
};

// A pass makes this many words at once, so the axis that it keeps must be at least as long.
inline constexpr size_t kResizeLanes = 16;
inline constexpr size_t kMostResizeTaps = 88;

// These are null in the other builds. Both write their rows without gaps.
struct ResizeKernels {
  void (*across)(uint8_t* dst, const Words& colour_pixels, const SplitWeights&);
  void (*down)(uint8_t* dst, const Words& source, int channels, const SplitWeights&);
};

}  // namespace fastcollate
