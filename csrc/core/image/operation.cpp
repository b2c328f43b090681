#include "core/image/operation.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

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

// The copy has the same tables pending.
View packed_copy(const View& view) {
  View copy = View::allocate(view.size, view.channels);
  copy.pending = view.pending;
  for (int64_t row = 0; row < view.size.height; ++row) {
    if (view.packed) {
      std::memcpy(copy.writable(row), view.at(row, 0), static_cast<size_t>(copy.row_stride));
    } else {
      active_kernels().pack_pixels(copy.writable(row), view.at(row, 0), view.pixel_stride,
                                   view.channel_stride, static_cast<size_t>(view.size.width),
                                   view.channels);
    }
  }
  return copy;
}

}  // namespace

Operation make_operation(std::string_view name, const Parameters& parameters) {
  const auto [height, width] = parameters.result;
  expect(std::min(height, width) > 0 && std::max(height, width) <= kLongestSide,
         "an image operation's result is empty or too large");
  for (const Family* family : {&geometry_operations(), &resize_operations(), &table_operations(),
                               &colour_operations(), &filter_operations(), &warp_operations()}) {
    for (const auto& entry : *family) {
      if (entry.first == name) return entry.second(parameters);
    }
  }
  throw std::invalid_argument("unknown image operation: " + std::string(name));
}

View packed(const View& view) { return packed(View(view)); }

View packed(View&& view) {
  return view.packed && !view.pending ? std::move(view) : editable(std::move(view));
}

View editable(View&& view) {
  View result = view.packed && view.owner.use_count() == 1 ? std::move(view) : packed_copy(view);
  if (const auto tables = std::exchange(result.pending, nullptr)) {
    for_each_run(result, [&](uint8_t* pixels, size_t count) {
      active_kernels().colour.map_bytes(pixels, count, result.channels, tables->data());
    });
  }
  return result;
}

float blend_factor(const Parameters& given) {
  expect_same_size(given);
  const auto factor = given.at<double>(0);
  expect(std::fabs(factor) <= std::numeric_limits<float>::max(),
         "a blend's factor must be finite as a float");
  // By then any difference saturates. The limit keeps every blend within the range of an integer.
  return std::clamp(static_cast<float>(factor), -512.0f, 512.0f);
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
