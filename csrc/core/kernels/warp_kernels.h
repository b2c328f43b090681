// The inner loops of the rotations and other warps. warp.h has their code.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernels/resize_kernels.h"

namespace fastcollate {

// What a warp reads: a window of packed pixels, in an image outside which everything is `fill`.
struct WarpSource {
  const uint8_t* data;    // the window's first pixel
  int32_t stride;         // every pixel of the window lies less than 2^31 bytes from the first
  int32_t top, left;      // the window's place in the image, which is negative if it has a border
  int32_t height, width;  // of the image
  int channels;
  uint8_t fill[4];
};

// The rectangle of a warp's result that is written, as packed pixels without gaps.
struct WarpResult {
  uint8_t* data;
  int32_t top, left, height, width;
};

// The result's point (x, y) shows the source's (m[0] x + m[1] y + m[2], m[3] x + m[4] y + m[5]).
// With perspective, both are divided by m[6] x + m[7] y + 1. Pixels have their centres at halves.
struct WarpMatrix {
  double m[8];
  bool has_perspective;
};

// An affine map from the numbers of a column and a row to a position in 65536ths of a pixel. Its
// sums wrap around.
struct FixedMatrix {
  int32_t m[6];
};

// `interpolate` may load this many bytes beyond the last tap of a row.
inline constexpr int kWarpOverread = 7;

struct WarpKernels {
  // Takes 1 (nearest), 2 (bilinear) or 4 (bicubic) taps along each axis. The window must hold every
  // tap of the positions within the image, so it needs a border of taps / 2 repeated pixels.
  void (*interpolate)(const WarpResult&, const WarpSource&, const WarpMatrix&, int taps);

  // Takes the pixel in which each position lies.
  void (*pick_fixed)(const WarpResult&, const WarpSource&, const FixedMatrix&);

  ResizeKernels resize;
};

}  // namespace fastcollate
