// Strided tiles and byte swaps, as plain loops for the compiler to vectorise.
//
// Each instruction set's source file includes this. Everything here has internal linkage and uses
// no standard-library template, or the linker could give an AVX-512 copy to the portable build.
#pragma once

#include <cstring>

#include "core/kernels/kernels.h"

namespace fastcollate {
namespace {

struct Bytes16 {
  uint64_t low, high;
};

// A stride that the compiler knows.
template <ptrdiff_t Value>
struct Fixed {
  constexpr operator ptrdiff_t() const { return Value; }
};

template <class T>
T load(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(char* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// A row whose step, in elements, is known to the compiler: 0 fills and -1 reverses.
template <class T, ptrdiff_t Step>
void pack_stepped(char* __restrict dst, const Tile& tile) {
  constexpr ptrdiff_t size = sizeof(T);
  const ptrdiff_t rows = tile.rows, cols = tile.cols;
  for (ptrdiff_t r = 0; r < rows; ++r, dst += cols * size) {
    const char* __restrict src = tile.data + r * tile.row_stride;
    for (ptrdiff_t c = 0; c < cols; ++c) store(dst + c * size, load<T>(src + c * Step * size));
  }
}

// Rows too short to loop over: the pixels of a flipped or channels-last image.
template <class T, ptrdiff_t Cols>
void pack_narrow(char* __restrict dst, const Tile& tile) {
  constexpr ptrdiff_t size = sizeof(T);
  const char* __restrict src = tile.data;
  const ptrdiff_t rows = tile.rows, row_stride = tile.row_stride, col_stride = tile.col_stride;
  const auto move = [&](auto between_rows, auto between_cols) {
    for (ptrdiff_t r = 0; r < rows; ++r) {
      for (ptrdiff_t c = 0; c < Cols; ++c) {
        store(dst + (r * Cols + c) * size, load<T>(src + r * between_rows + c * between_cols));
      }
    }
  };
  if (col_stride == size) {  // whole pixels, as in a mirrored image
    for (ptrdiff_t r = 0; r < rows; ++r) {
      std::memcpy(dst + r * Cols * size, src + r * row_stride, Cols * size);
    }
  } else if (row_stride == size) {  // CHW to HWC
    move(Fixed<size>{}, col_stride);
  } else if (row_stride == Cols * size && col_stride == -size) {  // BGR to RGB
    move(Fixed<Cols * size>{}, Fixed<-size>{});
  } else {
    move(row_stride, col_stride);
  }
}

// Interleaved channels to planes: HWC to CHW.
template <class T, ptrdiff_t Rows>
void split_planes(char* __restrict a, char* __restrict b, char* __restrict c, char* __restrict d,
                  const char* __restrict src, ptrdiff_t count) {
  constexpr ptrdiff_t size = sizeof(T);
  for (ptrdiff_t i = 0; i < count; ++i) {
    store(a + i * size, load<T>(src + i * Rows * size));
    store(b + i * size, load<T>(src + (i * Rows + 1) * size));
    if constexpr (Rows > 2) store(c + i * size, load<T>(src + (i * Rows + 2) * size));
    if constexpr (Rows > 3) store(d + i * size, load<T>(src + (i * Rows + 3) * size));
  }
}

template <class T, ptrdiff_t Rows>
void pack_planes(char* dst, const Tile& tile) {
  const bool reversed = tile.row_stride < 0;  // BGR read as RGB
  char* plane[4] = {};
  for (ptrdiff_t r = 0; r < Rows; ++r) {
    plane[r] = dst + (reversed ? Rows - 1 - r : r) * tile.cols * sizeof(T);
  }
  const char* src = reversed ? tile.data + (Rows - 1) * tile.row_stride : tile.data;
  split_planes<T, Rows>(plane[0], plane[1], plane[2], plane[3], src, tile.cols);
}

// Four columns at a time, so that a transposition uses each source line up while it is in cache.
template <class T>
void pack_any(char* __restrict dst, const Tile& tile) {
  constexpr ptrdiff_t size = sizeof(T);
  const char* __restrict src = tile.data;
  const ptrdiff_t rows = tile.rows, cols = tile.cols;
  const ptrdiff_t row_stride = tile.row_stride, col_stride = tile.col_stride;
  const auto move = [&](ptrdiff_t r, ptrdiff_t c) {
    store(dst + (r * cols + c) * size, load<T>(src + r * row_stride + c * col_stride));
  };
  ptrdiff_t c = 0;
  for (; c + 4 <= cols; c += 4) {
    for (ptrdiff_t r = 0; r < rows; ++r) {
      for (ptrdiff_t k = 0; k < 4; ++k) move(r, c + k);
    }
  }
  for (; c < cols; ++c) {
    for (ptrdiff_t r = 0; r < rows; ++r) move(r, c);
  }
}

template <class T>
void pack_as(char* dst, const Tile& tile) {
  constexpr ptrdiff_t size = sizeof(T);
  if (tile.cols == 1) return pack_narrow<T, 1>(dst, tile);
  if (tile.cols == 2) return pack_narrow<T, 2>(dst, tile);
  if (tile.cols == 3) return pack_narrow<T, 3>(dst, tile);
  if (tile.cols == 4) return pack_narrow<T, 4>(dst, tile);
  if ((tile.row_stride == size || tile.row_stride == -size) &&
      tile.col_stride == static_cast<ptrdiff_t>(tile.rows) * size) {
    if (tile.rows == 2) return pack_planes<T, 2>(dst, tile);
    if (tile.rows == 3) return pack_planes<T, 3>(dst, tile);
    if (tile.rows == 4) return pack_planes<T, 4>(dst, tile);
  }
  if (tile.col_stride == 0) return pack_stepped<T, 0>(dst, tile);
  if (tile.col_stride == size) return pack_stepped<T, 1>(dst, tile);
  if (tile.col_stride == -size) return pack_stepped<T, -1>(dst, tile);
  if (tile.col_stride == 2 * size) return pack_stepped<T, 2>(dst, tile);
  pack_any<T>(dst, tile);
}

void pack(char* dst, const Tile& tile) {
  if (tile.item == 1) return pack_as<uint8_t>(dst, tile);
  if (tile.item == 2) return pack_as<uint16_t>(dst, tile);
  if (tile.item == 4) return pack_as<uint32_t>(dst, tile);
  if (tile.item == 8) return pack_as<uint64_t>(dst, tile);
  pack_as<Bytes16>(dst, tile);
}

uint16_t swapped(uint16_t x) { return static_cast<uint16_t>(x << 8 | x >> 8); }
uint32_t swapped(uint32_t x) { return x << 24 | (x & 0xff00) << 8 | (x >> 8 & 0xff00) | x >> 24; }
uint64_t swapped(uint64_t x) {
  return uint64_t{swapped(static_cast<uint32_t>(x))} << 32 |
         swapped(static_cast<uint32_t>(x >> 32));
}

template <class T>
void swap_as(char* data, size_t bytes) {
  for (size_t at = 0; at < bytes; at += sizeof(T)) store(data + at, swapped(load<T>(data + at)));
}

void swap(char* data, size_t bytes, size_t width) {
  if (width == 2) return swap_as<uint16_t>(data, bytes);
  if (width == 4) return swap_as<uint32_t>(data, bytes);
  swap_as<uint64_t>(data, bytes);
}

}  // namespace
}  // namespace fastcollate
