// The inner loops of the copy engine, built once for each instruction set and picked at run time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernels/colour_kernels.h"
#include "core/kernels/warp_kernels.h"

namespace fastcollate {

inline constexpr size_t kCacheLine = 64;

// A rectangle of elements anywhere in memory. Strides are in bytes, of any sign and alignment.
struct Tile {
  const char* data;
  ptrdiff_t row_stride, col_stride;
  size_t rows, cols;
  size_t item;  // 1, 2, 4, 8 or 16 bytes
};

// Integers come before floating-point numbers.
enum class Scalar : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64
};

// Made by a Converter.
struct Conversion {
  Scalar from, to;
  size_t src_size, dst_size;

  // Unless `entries` is 0, element i becomes (x * scale - table[e]) / table[entries + e], where e
  // is i / run % entries. This is done in double if either type is double, and otherwise in float.
  double scale = 1;
  size_t run = 1, entries = 0;
  const float* floats = nullptr;
  const double* doubles = nullptr;

  bool rounds_once = false;  // from double to a 16-bit float, instead of by way of float
};

// Result i is the sum of taps[i] rows from row first[i] on, each times its value, over 2^shift.
struct Weights {
  size_t count;
  const int32_t *first, *taps;
  const int32_t* values;  // `most_taps` for each result
  size_t most_taps;
  int shift;
};

struct Kernels {
  const char* name;

  // memcpy to a destination that is not in cache, and will not be read soon. Call `fence` before
  // another thread may read the result.
  void (*stream)(char* dst, const char* src, size_t bytes);
  void (*fence)();

  // Writes the tile's elements to `dst` in row-major order, without gaps.
  void (*pack)(char* dst, const Tile& tile);

  // Reverses each group of `width` bytes (2, 4 or 8) in place.
  void (*swap)(char* data, size_t bytes, size_t width);

  // Converts `count` adjacent elements. The first is element `index` of its piece's destination.
  void (*convert)(char* dst, const char* src, size_t count, const Conversion&, size_t index);

  // Writes weighted sums of rows of `bytes` bytes, rounded and clamped, without gaps.
  void (*weigh)(uint8_t* dst, const uint8_t* src, ptrdiff_t stride, size_t bytes, const Weights&);

  // The source has `rows` by `cols` items of 1 or 4 bytes.
  void (*transpose)(uint8_t* dst, ptrdiff_t dst_stride, const uint8_t* src, ptrdiff_t src_stride,
                    size_t rows, size_t cols, size_t item);

  // Makes a row of adjacent pixels: of one byte for one channel, and of four for three.
  void (*pack_pixels)(uint8_t* dst, const uint8_t* src, ptrdiff_t pixel_stride,
                      ptrdiff_t channel_stride, size_t pixels, int channels);

  // Copies each channel of adjacent four-byte pixels to a plane of its own.
  void (*split_pixels)(uint8_t* red, uint8_t* green, uint8_t* blue, const uint8_t* pixels,
                       size_t count);

  // Writes the table's entry for each of the tile's bytes, in row-major order, `step` items apart.
  void (*look_up)(char* dst, size_t step, const Tile& tile, const char* table, size_t item);

  ColourKernels colour;
  WarpKernels warp;
};

}  // namespace fastcollate
