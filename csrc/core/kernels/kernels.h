// The inner loops of the copy engine, built once for each instruction set and picked at run time.
#pragma once

#include <cstddef>
#include <cstdint>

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
};

}  // namespace fastcollate
