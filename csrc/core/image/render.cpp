#include "core/image/render.h"

#include <algorithm>
#include <cstring>

#include "core/kernels/dispatch.h"

namespace fastcollate::image {
namespace {

constexpr size_t kStageBytes = 16 << 10;

// Gives rectangles of the image as it is after the first `done` operations.
struct Stage {
  const Source& source;
  const Operation* operations;
  size_t done;

  View operator()(const Rect& rect) const {
    if (done == 0) return source(rect);
    const Stage before{source, operations, done - 1};
    return operations[done - 1](std::cref(before), rect);
  }
};

// Writes a packed colour image as it is, with three or four bytes for each pixel.
void copy_pixels(const View& view, const Destination& to) {
  const auto width = static_cast<size_t>(view.size.width);
  const Colour opaque{0, 0, 0, 255};  // Pillow's unused byte
  uint32_t mask, word;
  std::memcpy(&mask, opaque.data(), 4);
  char* dst = to.data;
  for (int64_t row = 0; row < view.size.height; ++row, dst += width * to.pixel_items) {
    const uint8_t* src = view.at(row, 0);
    if (to.pixel_items == 4) {
      for (size_t i = 0; i < width; ++i) {
        std::memcpy(&word, src + 4 * i, 4);
        word |= mask;
        std::memcpy(dst + 4 * i, &word, 4);
      }
    } else {
      for (size_t i = 0; i + 1 < width; ++i) std::memcpy(dst + 3 * i, src + 4 * i, 4);
      std::memcpy(dst + 3 * (width - 1), src + 4 * (width - 1), 3);
    }
  }
}

// Writes a packed image as it is, one plane after the other.
void copy_planes(const View& view, const Destination& to) {
  const int64_t plane = view.size.height * view.size.width;
  auto* dst = reinterpret_cast<uint8_t*>(to.data);
  for_each_run(view, [&](const uint8_t* pixels, size_t count) {
    if (view.channels == 1) {
      std::memcpy(dst, pixels, count);
    } else {
      active_kernels().split_pixels(dst, dst + plane, dst + 2 * plane, pixels, count);
    }
    dst += count;
  });
}

void write(const View& view, const Destination& to) {
  const Kernels& kernels = active_kernels();
  const auto height = static_cast<size_t>(view.size.height),
             width = static_cast<size_t>(view.size.width);
  const auto channels = static_cast<size_t>(view.channels);
  const size_t row_bytes = width * to.item;
  const bool planar = to.pixel_items == 1;
  const bool stages = to.streaming && planar && row_bytes <= kStageBytes;
  const size_t at_once = std::max<size_t>(kStageBytes / row_bytes, 1);
  alignas(kCacheLine) char stage[kStageBytes];
  for (size_t row = 0; row < height; row += at_once) {
    for (size_t channel = 0; channel < channels; ++channel) {
      const uint8_t* src = view.at(static_cast<int64_t>(row), 0) +
                           static_cast<ptrdiff_t>(channel) * view.channel_stride;
      const Tile bytes{reinterpret_cast<const char*>(src), view.row_stride, view.pixel_stride,
                       std::min(at_once, height - row),    width,           1};
      char* dst = to.data + (planar ? (channel * height + row) * row_bytes
                                    : row * row_bytes * to.pixel_items + channel * to.item);
      kernels.look_up(stages ? stage : dst, to.pixel_items, bytes,
                      to.table + channel * 256 * to.item, to.item);
      if (stages) kernels.stream(dst, stage, bytes.rows * row_bytes);
    }
  }
  if (stages) kernels.fence();
}

// Folds the view's pending tables into the destination's, so that they cost no pass of their own.
void write_with_pending(const View& view, Destination to) {
  alignas(kCacheLine) char folded[sizeof(ByteTables) * sizeof(uint64_t)];
  for (size_t first = 0; first < 256 * static_cast<size_t>(view.channels); first += 256) {
    const Tile bytes{reinterpret_cast<const char*>(view.pending->data() + first), 0, 1, 1, 256, 1};
    active_kernels().look_up(folded + first * to.item, 1, bytes, to.table + first * to.item,
                             to.item);
  }
  to.table = folded;
  write(view, to);
}

}  // namespace

void render(const Source& source, const Recipe& recipe, const Destination& destination) {
  const Stage last{source, recipe.operations.data(), recipe.operations.size()};
  View view = last({{0, recipe.size.height}, {0, recipe.size.width}});
  expect(view.channels == destination.channels, "the destination has other channels");
  if (destination.keeps_values && destination.pixel_items > 1) {
    copy_pixels(packed(std::move(view)), destination);
  } else if (destination.keeps_values) {
    copy_planes(packed(std::move(view)), destination);
  } else if (view.pending) {
    write_with_pending(view, destination);
  } else {
    write(view, destination);
  }
}

}  // namespace fastcollate::image
