#include "core/image/operation.h"

#include <algorithm>
#include <cstring>

#include "core/kernels/dispatch.h"

namespace fastcollate::image {
namespace {

// Returns the positions that are needed. It is never empty, so that a damaged source is always
// noticed.
Span span_of(const Positions& positions) {
  int64_t least = INT64_MAX, most = kFill;
  for (const int64_t at : positions) {
    if (at != kFill) least = std::min(least, at);
    most = std::max(most, at);
  }
  return most == kFill ? Span{0, 1} : Span{least, most - least + 1};
}

template <size_t Bytes>
void pick_pixels(uint8_t* dst, const uint8_t* src, const Positions& cols, int64_t first,
                 const uint8_t* fill) {
  for (const int64_t col : cols) {
    std::memcpy(dst, src && col != kFill ? src + (col - first) * Bytes : fill, Bytes);
    dst += Bytes;
  }
}

}  // namespace

Operation make_operation(std::string_view name, const Parameters& parameters) {
  const auto [height, width] = parameters.result;
  expect(std::min(height, width) > 0 && std::max(height, width) <= kLongestSide,
         "an image operation's result is empty or too large");
  for (const Family* family : {&geometry_operations(), &resize_operations(), &warp_operations()}) {
    for (const auto& entry : *family) {
      if (entry.first == name) return entry.second(parameters);
    }
  }
  throw std::invalid_argument("unknown image operation: " + std::string(name));
}

View packed(const View& view) {
  if (view.packed) return view;
  const View result = View::allocate(view.size, view.channels);
  for (int64_t row = 0; row < view.size.height; ++row) {
    active_kernels().pack_pixels(result.writable(row), view.at(row, 0), view.pixel_stride,
                                 view.channel_stride, static_cast<size_t>(view.size.width),
                                 view.channels);
  }
  return result;
}

View pick(const Source& input, const Positions& rows, const Positions& cols, Colour fill) {
  const Rect needed{span_of(rows), span_of(cols)};
  const View source = packed(input(needed));
  const View result = View::allocate(
      {static_cast<int64_t>(rows.size()), static_cast<int64_t>(cols.size())}, source.channels);
  const auto pick_row = source.channels == 1 ? pick_pixels<1> : pick_pixels<4>;
  int64_t done = 0;
  for (const int64_t row : rows) {
    const uint8_t* src = row == kFill ? nullptr : source.at(row - needed.rows.start, 0);
    pick_row(result.writable(done++), src, cols, needed.cols.start, fill.data());
  }
  return result;
}

}  // namespace fastcollate::image
