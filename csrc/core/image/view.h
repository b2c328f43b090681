// Images of bytes, with one channel or three.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace fastcollate::image {

struct Size {
  int64_t height, width;

  bool operator==(const Size& other) const {
    return height == other.height && width == other.width;
  }
};

// The rows or columns from `start` on.
struct Span {
  int64_t start, length;

  int64_t stop() const { return start + length; }
};

struct Rect {
  Span rows, cols;

  Size size() const { return {rows.length, cols.length}; }
};

// For each of three channels, the 256 bytes that its bytes become. A grey image uses the first.
using ByteTables = std::array<uint8_t, 3 * 256>;

// Strides are in bytes, of any sign.
struct View {
  const uint8_t* data = nullptr;
  Size size{};
  int channels = 0;
  ptrdiff_t row_stride = 0, pixel_stride = 0, channel_stride = 0;
  // Whether each pixel is `pixel_bytes()` adjacent bytes, and each row adjacent pixels.
  bool packed = false;
  std::shared_ptr<uint8_t[]> owner = {};  // null if the caller holds the pixels
  // If set, the image is what these make of the bytes at `data`. That lets a run of tables cost one
  // pass, or none. Crops and flips hand them on, and `packed()` and `render` apply them.
  std::shared_ptr<const ByteTables> pending = {};

  // A colour pixel has a fourth byte of no meaning, so that it can be moved as one word.
  ptrdiff_t pixel_bytes() const { return channels == 1 ? 1 : 4; }

  const uint8_t* at(int64_t row, int64_t col) const {
    return data + row * row_stride + col * pixel_stride;
  }

  View cropped(const Rect& rect) const {
    View part = *this;
    part.data = at(rect.rows.start, rect.cols.start);
    part.size = rect.size();
    return part;
  }

  // Packed and uninitialised. Write through `writable`.
  static View allocate(Size size, int channels) {
    View view{nullptr, size, channels, 0, 0, 1, true};
    view.pixel_stride = view.pixel_bytes();
    view.row_stride = static_cast<ptrdiff_t>(size.width) * view.pixel_stride;
    view.owner.reset(new uint8_t[static_cast<size_t>(size.height * view.row_stride)]);
    view.data = view.owner.get();
    return view;
  }

  // Only for a view from `allocate` or `editable`.
  uint8_t* writable(int64_t row) const { return const_cast<uint8_t*>(at(row, 0)); }
};

}  // namespace fastcollate::image
