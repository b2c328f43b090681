#include "core/image/render.h"

#include <algorithm>
#include <cstring>

#include "core/image/resample.h"
#include "core/kernels/dispatch.h"

namespace fastcollate::image {
namespace {

using Positions = std::vector<int64_t>;
constexpr int64_t kFill = -1;  // in place of a position
constexpr size_t kStageBytes = 16 << 10;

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

// The original position of each wanted one, along an axis that has `before` added at its start.
Positions padded(Border border, int64_t before, int64_t length, Span wanted) {
  Positions positions(static_cast<size_t>(wanted.length));
  const int64_t repeats_edge = border == Border::kSymmetric;
  int64_t next = wanted.start - before;
  for (int64_t& at : positions) {
    at = next++;
    if (at >= 0 && at < length) continue;
    if (border == Border::kConstant) {
      at = kFill;
    } else if (border == Border::kEdge) {
      at = at < 0 ? 0 : length - 1;
    } else {
      at = at < 0 ? -at - repeats_edge : 2 * (length - 1) - at + repeats_edge;
    }
  }
  return positions;
}

// Those that are needed. It is never empty, so that a damaged source is always noticed.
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

class Renderer {
 public:
  Renderer(const Source& source, const Geometry& geometry) : source_(source), geometry_(geometry) {}

  // That rectangle of the image as it is after the first `done` operations.
  View after(size_t done, Rect rect) const {
    if (done == 0) return source_(rect);
    const Operation& last = geometry_.operations[--done];
    const Size input = last.input;
    switch (last.kind) {
      case Operation::Kind::kCrop:
        rect.rows.start += last.top;
        rect.cols.start += last.left;
        return after(done, rect);
      case Operation::Kind::kFlipAcross: {
        rect.cols.start = input.width - rect.cols.stop();
        View view = after(done, rect);
        view.data = view.at(0, rect.cols.length - 1);
        view.pixel_stride = -view.pixel_stride;
        view.packed = false;
        return view;
      }
      case Operation::Kind::kFlipDown: {
        rect.rows.start = input.height - rect.rows.stop();
        View view = after(done, rect);
        view.data = view.at(rect.rows.length - 1, 0);
        view.row_stride = -view.row_stride;
        return view;
      }
      case Operation::Kind::kPad:
        return picked(done, padded(last.step.border, last.top, input.height, rect.rows),
                      padded(last.step.border, last.left, input.width, rect.cols));
      case Operation::Kind::kResize:
        break;
    }
    return resized(done, rect);
  }

 private:
  View resized(size_t index, const Rect& rect) const {
    const auto& operations = geometry_.operations;
    const Step& step = operations[index].step;
    const Size from = operations[index].input;
    const Size to = index + 1 < operations.size() ? operations[index + 1].input : geometry_.size;
    if (step.filter == Filter::kNearest) {
      return picked(index, nearest(step, from.height, to.height, rect.rows),
                    nearest(step, from.width, to.width, rect.cols));
    }
    const AxisWeights rows(step, from.height, to.height, rect.rows);
    const AxisWeights cols(step, from.width, to.width, rect.cols);
    const View source = packed(after(index, {rows.needed(), cols.needed()}));
    return goes_down_first(step, from, to) ? cols.across(rows.down(source))
                                           : rows.down(cols.across(source));
  }

  View picked(size_t index, const Positions& rows, const Positions& cols) const {
    const Rect needed{span_of(rows), span_of(cols)};
    const View source = packed(after(index, needed));
    const View result = View::allocate(
        {static_cast<int64_t>(rows.size()), static_cast<int64_t>(cols.size())}, source.channels);
    const auto& colour = geometry_.operations[index].step.fill;
    const uint8_t fill[4] = {colour[0], colour[1], colour[2], 0};
    const auto pick = source.channels == 1 ? pick_pixels<1> : pick_pixels<4>;
    int64_t done = 0;
    for (const int64_t row : rows) {
      const uint8_t* src = row == kFill ? nullptr : source.at(row - needed.rows.start, 0);
      pick(result.writable(done++), src, cols, needed.cols.start, fill);
    }
    return result;
  }

  const Source& source_;
  const Geometry& geometry_;
};

void write(const View& view, const Destination& to) {
  const Kernels& kernels = active_kernels();
  const auto height = static_cast<size_t>(view.size.height),
             width = static_cast<size_t>(view.size.width);
  const auto channels = static_cast<size_t>(view.channels);
  const size_t row_bytes = width * to.item;
  const bool stages = to.streaming && !to.channels_last && row_bytes <= kStageBytes;
  const size_t at_once = std::max<size_t>(kStageBytes / row_bytes, 1);
  alignas(kCacheLine) char stage[kStageBytes];
  for (size_t row = 0; row < height; row += at_once) {
    for (size_t channel = 0; channel < channels; ++channel) {
      const uint8_t* src = view.at(static_cast<int64_t>(row), 0) +
                           static_cast<ptrdiff_t>(channel) * view.channel_stride;
      const Tile bytes{reinterpret_cast<const char*>(src), view.row_stride, view.pixel_stride,
                       std::min(at_once, height - row),    width,           1};
      char* dst = to.data + (to.channels_last ? row * row_bytes * channels + channel * to.item
                                              : (channel * height + row) * row_bytes);
      kernels.look_up(stages ? stage : dst, to.channels_last ? channels : 1, bytes,
                      to.table + channel * 256 * to.item, to.item);
      if (stages) kernels.stream(dst, stage, bytes.rows * row_bytes);
    }
  }
  if (stages) kernels.fence();
}

}  // namespace

void render(const Source& source, const Geometry& geometry, const Destination& destination) {
  const Rect whole{{0, geometry.size.height}, {0, geometry.size.width}};
  write(Renderer(source, geometry).after(geometry.operations.size(), whole), destination);
}

}  // namespace fastcollate::image
