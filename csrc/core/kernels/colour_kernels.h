// The inner loops of the colour operations and filters. colour.h gathers their code.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastcollate {

// A box filter of fractional width. The weights are in units of 2^-24.
struct BoxFilter {
  size_t radius;   // at most 127, so that the sum of a box fits 16 bits
  uint32_t inner;  // the weight of each of the 2 * radius + 1 values in the box
  uint32_t outer;  // and that of the next value on either side
};

// The blur's kernels may read and write up to this many values beyond the end of a line.
inline constexpr size_t kBlurBlock = 16;

// Pixels are packed: one byte each for one channel, and four for three. A `factor` is within 512 of
// zero, and is used as in `blend`.
struct ColourKernels {
  // Replaces each byte by its entry in its channel's table of 256.
  void (*map_bytes)(uint8_t* pixels, size_t count, int channels, const uint8_t* tables);

  // Widens the range from least[c] to most[c] so that it holds every byte of channel c.
  void (*widen_ranges)(const uint8_t* pixels, size_t count, int channels, uint8_t* least,
                       uint8_t* most);

  // Returns the sum of the pixels' grey levels.
  uint64_t (*sum_grey)(const uint8_t* pixels, size_t count, int channels);

  // These three take colour pixels.
  void (*to_grey)(uint8_t* dst, const uint8_t* pixels, size_t count);
  void (*saturate)(uint8_t* pixels, size_t count, float factor);
  void (*shift_hue)(uint8_t* pixels, size_t count, uint8_t shift);

  // Blends `bytes` bytes of a row with their smoothed values. It reads one pixel, of `step` bytes,
  // beyond either end of all three rows.
  void (*sharpen)(uint8_t* dst, const uint8_t* above, const uint8_t* row, const uint8_t* below,
                  size_t bytes, ptrdiff_t step, float factor);

  // Convert between pixels and the blur's lines, which have one 16-bit value for each channel.
  void (*to_line)(uint16_t* line, const uint8_t* pixels, size_t count, int channels);
  void (*from_line)(uint8_t* pixels, const uint16_t* line, size_t count, int channels);

  // Filters `count` values along a line. `src` starts radius + 1 pixels before the first, and goes
  // on as far after the last. `scratch` is as long as `src` is.
  void (*blur_across)(uint16_t* dst, const uint16_t* src, size_t count, int channels, BoxFilter,
                      uint16_t* scratch);

  // Moves the box down by one line, updating its `sums` unless its radius is 0, and filters. `next`
  // follows `entering`.
  void (*blur_down)(uint16_t* dst, uint16_t* sums, const uint16_t* leaving,
                    const uint16_t* entering, const uint16_t* next, size_t count, BoxFilter);
};

// Returns the level that lies `factor` of the way from `from` to `to`, as Pillow's blend does.
static inline uint8_t blend(int32_t from, int32_t to, float factor) {
  const auto level =
      static_cast<int32_t>(static_cast<float>(from) + factor * static_cast<float>(to - from));
  return static_cast<uint8_t>(level < 0 ? 0 : level > 255 ? 255 : level);
}

}  // namespace fastcollate
