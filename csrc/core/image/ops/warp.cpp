// Operations that read each pixel from a position which a matrix gives, in Pillow's arithmetic.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/image/operation.h"
#include "core/kernels/dispatch.h"

namespace fastcollate::image {
namespace {

constexpr double kLargestEntry = 1 << 30;
constexpr double kFixedLimit = 1 << 15;   // of 16.16 fixed point
constexpr int64_t kMostPixels = 1 << 28;  // so that offsets fit 32 bits, even with a border

struct Warp {
  Size input;
  int taps;  // along each axis
  Colour fill;
  WarpMatrix matrix;
};

// Arguments: the filter's name, the fill's red, green and blue, and the matrix's entries.
Warp read_warp(const Parameters& given, bool has_perspective) {
  const int taps =
      named<int>(given.at<std::string_view>(0), {{"nearest", 1}, {"bilinear", 2}, {"bicubic", 4}});
  Warp warp{given.input, taps, {}, {{}, has_perspective}};
  for (size_t i = 0; i < 3; ++i) warp.fill[i] = static_cast<uint8_t>(given.at<int64_t>(1 + i));
  for (size_t i = 0; i < (has_perspective ? 8u : 6u); ++i) {
    warp.matrix.m[i] = given.at<double>(4 + i);
    expect(std::fabs(warp.matrix.m[i]) <= kLargestEntry, "a warp's matrix is too large or NaN");
  }
  const auto [height, width] = given.input;
  expect(std::max(height, width) <= kLongestSide && height * width <= kMostPixels,
         "the image is too large to be warped");
  return warp;
}

struct Range {
  double least, most;
};

Rect whole(Size size) { return {{0, size.height}, {0, size.width}}; }

// Returns the least and the greatest of value(col, row) in a rectangle. Rounding keeps a linear
// function monotonic, so they lie at corners.
template <class Value>
Range range_of(const Rect& rect, Value value) {
  const auto left = static_cast<double>(rect.cols.start);
  const auto top = static_cast<double>(rect.rows.start);
  const auto right = static_cast<double>(rect.cols.stop() - 1);
  const auto bottom = static_cast<double>(rect.rows.stop() - 1);
  const auto corners = {value(left, top), value(right, top), value(left, bottom),
                        value(right, bottom)};
  return {std::min(corners), std::max(corners)};
}

// Returns the pixels within `reach` of a range of positions. It is never empty, so that a damaged
// source is always noticed.
Span covering(Range range, int reach, int64_t length) {
  const auto pixel = [&](double at) {
    return static_cast<int64_t>(std::clamp(at, 0.0, static_cast<double>(length - 1)));
  };
  const int64_t first = pixel(range.least - reach);
  return {first, pixel(range.most + reach) - first + 1};
}

double linear(const double* m, double col, double row, double constant) {
  return m[0] * (col + 0.5) + m[1] * (row + 0.5) + constant;
}

// Returns a packed copy with its edges repeated `border` times, and room for kWarpOverread.
View with_border(const View& view, int border) {
  const auto [height, width] = view.size;
  const auto pixel = static_cast<size_t>(view.pixel_bytes());
  const size_t bytes = static_cast<size_t>(width) * pixel;
  const int64_t spare = view.channels == 1 ? kWarpOverread : (kWarpOverread + 3) / 4;
  const View copy =
      View::allocate({height + 2 * border, width + 2 * border + spare}, view.channels);
  for (int64_t row = 0; row < copy.size.height; ++row) {
    const uint8_t* src = view.at(std::clamp<int64_t>(row - border, 0, height - 1), 0);
    uint8_t* dst = copy.writable(row) + border * pixel;
    std::memcpy(dst, src, bytes);
    uint8_t* before = copy.writable(row);
    for (size_t i = 0; i < border * pixel; ++i) {
      before[i] = src[i & (pixel - 1)];
      dst[bytes + i] = src[bytes - pixel + (i & (pixel - 1))];
    }
  }
  return copy;
}

// Fetches the `needed` part of the input, and has `kernel` make the `wanted` part of the result.
template <class Kernel>
View run(const Warp& warp, const Source& input, const Rect& needed, const Rect& wanted,
         Kernel kernel) {
  const int border = warp.taps / 2;
  View window = packed(input(needed));
  if (border || std::abs(window.row_stride) > 4 * kMostPixels / window.size.height)
    window = with_border(window, border);
  const View result = View::allocate(wanted.size(), window.channels);
  const auto narrow = [](int64_t value) { return static_cast<int32_t>(value); };
  kernel(WarpResult{result.writable(0), narrow(wanted.rows.start), narrow(wanted.cols.start),
                    narrow(wanted.rows.length), narrow(wanted.cols.length)},
         WarpSource{window.data,
                    narrow(window.row_stride),
                    narrow(needed.rows.start - border),
                    narrow(needed.cols.start - border),
                    narrow(warp.input.height),
                    narrow(warp.input.width),
                    window.channels,
                    {warp.fill[0], warp.fill[1], warp.fill[2], 0}});
  return result;
}

View interpolate(const Warp& warp, const Source& input, const Rect& needed, const Rect& wanted) {
  return run(warp, input, needed, wanted, [&](const WarpResult& result, const WarpSource& source) {
    active_kernels().warp.interpolate(result, source, warp.matrix, warp.taps);
  });
}

Operation interpolated_affine(const Warp& warp) {
  return [warp](const Source& input, const Rect& wanted) {
    const auto along = [&](const double* m, int64_t length) {
      const auto position = [m](double col, double row) { return linear(m, col, row, m[2]); };
      return covering(range_of(wanted, position), warp.taps / 2, length);
    };
    const double* m = warp.matrix.m;
    return interpolate(warp, input, {along(m + 3, warp.input.height), along(m, warp.input.width)},
                       wanted);
  };
}

int64_t pixel_at(double position, int64_t length) {
  const bool inside = position >= 0 && position < static_cast<double>(length);
  return inside ? static_cast<int64_t>(position) : kFill;
}

// Does what `pick` does, but copies whole rows where the columns are only moved sideways.
View pick_rows(const Source& input, const Positions& rows, const Positions& cols, Colour fill) {
  const auto is_inside = [](int64_t at) { return at != kFill; };
  const auto begin = std::find_if(cols.begin(), cols.end(), is_inside);
  const auto end = std::find_if_not(begin, cols.end(), is_inside);
  const auto top = std::find_if(rows.begin(), rows.end(), is_inside);
  const auto jumps = [](int64_t at, int64_t next) { return next != at + 1; };
  if (begin == end || top == rows.end() || std::adjacent_find(begin, end, jumps) != end)
    return pick(input, rows, cols, fill);

  const int64_t bottom = *std::find_if(rows.rbegin(), rows.rend(), is_inside);
  const Span needed{std::min(*top, bottom), std::abs(bottom - *top) + 1};
  const View source = packed(input({needed, {*begin, end - begin}}));
  const View result = View::allocate(
      {static_cast<int64_t>(rows.size()), static_cast<int64_t>(cols.size())}, source.channels);
  const ptrdiff_t pixel = result.pixel_bytes(), before = (begin - cols.begin()) * pixel;
  const ptrdiff_t moved = (end - begin) * pixel;
  std::vector<uint8_t> blank(static_cast<size_t>(result.row_stride));
  for (size_t i = 0; i < blank.size(); ++i) blank[i] = fill[i & static_cast<size_t>(pixel - 1)];
  uint8_t* dst = result.writable(0);
  for (const int64_t row : rows) {
    dst = std::copy_n(blank.data(), before, dst);
    dst = std::copy_n(row == kFill ? blank.data() : source.at(row - needed.start, 0), moved, dst);
    dst = std::copy_n(blank.data(), result.row_stride - before - moved, dst);
  }
  return result;
}

// Pillow has three ways to find the nearest pixels of an affine map, which round differently. All
// add up their steps, and so gather errors. This one is for axes that stay apart.
Operation nearest_scaled(const Warp& warp) {
  return [warp](const Source& input, const Rect& wanted) {
    const auto along = [](double step, double start, int64_t length, Span span) {
      Positions positions(static_cast<size_t>(span.length));
      double at = start + step * 0.5;
      for (int64_t skipped = 0; skipped < span.start; ++skipped) at += step;
      for (int64_t& position : positions) {
        position = pixel_at(at, length);
        at += step;
      }
      return positions;
    };
    const double* m = warp.matrix.m;
    return pick_rows(input, along(m[4], m[5], warp.input.height, wanted.rows),
                     along(m[0], m[2], warp.input.width, wanted.cols), warp.fill);
  };
}

bool fits_fixed_point(const double* m, Size result) {
  const Rect corners = whole({result.height + 1, result.width + 1});
  const auto [least, most] =
      range_of(corners, [m](double x, double y) { return x * m[0] + y * m[1] + m[2]; });
  return least > -kFixedLimit && most < kFixedLimit;
}

Operation nearest_in_fixed_point(const Warp& warp) {
  const auto to_fixed = [](double value) {
    const double rounded = std::floor(value * 65536 + 0.5);
    expect(rounded >= INT32_MIN && rounded <= INT32_MAX, "a warp's matrix overflows fixed point");
    return static_cast<int32_t>(rounded);
  };
  FixedMatrix fixed{};
  for (const int axis : {0, 3}) {
    const double* m = warp.matrix.m + axis;
    fixed.m[axis] = to_fixed(m[0]);
    fixed.m[axis + 1] = to_fixed(m[1]);
    fixed.m[axis + 2] = to_fixed(m[2] + m[0] * 0.5 + m[1] * 0.5);
  }
  return [warp, fixed](const Source& input, const Rect& wanted) {
    const auto along = [&](const int32_t* m, int64_t length) {
      const auto range = range_of(
          wanted, [m](double col, double row) { return (m[0] * col + m[1] * row + m[2]) / 65536; });
      const bool wraps = range.least < -kFixedLimit || range.most >= kFixedLimit;
      return wraps ? Span{0, length} : covering(range, 0, length);
    };
    const Rect needed{along(fixed.m + 3, warp.input.height), along(fixed.m, warp.input.width)};
    return run(warp, input, needed, wanted,
               [&](const WarpResult& result, const WarpSource& source) {
                 active_kernels().warp.pick_fixed(result, source, fixed);
               });
  };
}

// Only a map that reaches 32768 pixels away comes here, so this has no kernel.
Operation nearest_in_doubles(const Warp& warp) {
  return [warp](const Source& input, const Rect& wanted) {
    const View source = packed(input(whole(warp.input)));
    const View result = View::allocate(wanted.size(), source.channels);
    const auto pixel = static_cast<size_t>(source.pixel_bytes());
    const double* m = warp.matrix.m;
    double first_x = m[2] + m[1] * 0.5 + m[0] * 0.5, first_y = m[5] + m[4] * 0.5 + m[3] * 0.5;
    uint8_t* dst = result.writable(0);
    for (int64_t row = 0; row < wanted.rows.stop(); ++row, first_x += m[1], first_y += m[4]) {
      if (row < wanted.rows.start) continue;
      double x = first_x, y = first_y;
      for (int64_t col = 0; col < wanted.cols.stop(); ++col, x += m[0], y += m[3]) {
        if (col < wanted.cols.start) continue;
        const int64_t top = pixel_at(y, warp.input.height), left = pixel_at(x, warp.input.width);
        const bool inside = top != kFill && left != kFill;
        std::memcpy(dst, inside ? source.at(top, left) : warp.fill.data(), pixel);
        dst += pixel;
      }
    }
    return result;
  };
}

Operation affine(const Parameters& given) {
  const Warp warp = read_warp(given, false);
  const double* m = warp.matrix.m;
  if (warp.taps > 1) return interpolated_affine(warp);
  if (m[1] == 0 && m[3] == 0) return nearest_scaled(warp);
  const bool fits = fits_fixed_point(m, given.result) && fits_fixed_point(m + 3, given.result);
  return fits ? nearest_in_fixed_point(warp) : nearest_in_doubles(warp);
}

// A position of (0 / 0, 0 / 0) passes Pillow's test for being inside, and interpolates to black.
void blacken_undefined(const View& result, const Rect& wanted, const double* m) {
  const auto depth = [m](double col, double row) { return linear(m + 6, col, row, 1); };
  if (range_of(wanted, depth).least > 0) return;
  const ptrdiff_t pixel = result.pixel_bytes();
  for (int64_t row = 0; row < wanted.rows.length; ++row) {
    for (int64_t col = 0; col < wanted.cols.length; ++col) {
      const auto x = static_cast<double>(wanted.cols.start + col);
      const auto y = static_cast<double>(wanted.rows.start + row);
      if (depth(x, y) == 0 && linear(m, x, y, m[2]) == 0 && linear(m + 3, x, y, m[5]) == 0)
        std::fill_n(result.writable(row) + col * pixel, pixel, uint8_t{0});
    }
  }
}

// A rounded quotient is not monotonic, so the corners do not bound what this reads.
Operation perspective(const Parameters& given) {
  return [warp = read_warp(given, true)](const Source& input, const Rect& wanted) {
    const View result = interpolate(warp, input, whole(warp.input), wanted);
    if (warp.taps > 1) blacken_undefined(result, wanted, warp.matrix.m);
    return result;
  };
}

Operation transpose(const Parameters& given) {
  expect(given.result == Size{given.input.width, given.input.height},
         "a transposition swaps the height and the width");
  return [](const Source& input, const Rect& wanted) {
    const View source = packed(input({wanted.cols, wanted.rows}));
    const View result = View::allocate(wanted.size(), source.channels);
    active_kernels().transpose(result.writable(0), result.row_stride, source.data,
                               source.row_stride, static_cast<size_t>(source.size.height),
                               static_cast<size_t>(source.size.width),
                               static_cast<size_t>(source.pixel_bytes()));
    return result;
  };
}

}  // namespace

const Family& warp_operations() {
  static const Family& family =
      *new Family{{"affine", affine}, {"perspective", perspective}, {"transpose", transpose}};
  return family;
}

}  // namespace fastcollate::image
