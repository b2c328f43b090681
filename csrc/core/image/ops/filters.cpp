// Operations that mix each pixel with its neighbours, as Pillow's do.
//
// Each asks for a margin around the rectangle that is wanted, and filters that as if it were the
// whole image. Only the margin comes out wrong, and it is cut off again.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/image/operation.h"
#include "core/kernels/dispatch.h"

namespace fastcollate::image {
namespace {

// Calls `filter` to edit the wanted rectangle in place, with as much of the margin as the image
// has.
template <class Filter>
View filter_with_margin(const Source& input, Size size, const Rect& wanted, Size margin,
                        Filter filter) {
  const auto widened = [](Span span, int64_t by, int64_t length) {
    const int64_t start = std::max<int64_t>(span.start - by, 0);
    return Span{start, std::min(span.stop() + by, length) - start};
  };
  const Rect needed{widened(wanted.rows, margin.height, size.height),
                    widened(wanted.cols, margin.width, size.width)};
  const View view = editable(input(needed));
  filter(view);
  return view.cropped({{wanted.rows.start - needed.rows.start, wanted.rows.length},
                       {wanted.cols.start - needed.cols.start, wanted.cols.length}});
}

// The outermost pixels stay as they are.
void sharpen(const View& view, float factor) {
  const auto [height, width] = view.size;
  if (height < 3 || width < 3) return;
  const ptrdiff_t step = view.pixel_bytes();
  const auto bytes = static_cast<size_t>((width - 2) * step);
  // A row's result waits here until the row below has no more need of the original.
  std::vector<uint8_t> results(2 * bytes);
  const auto result = [&](int64_t row) { return &results[static_cast<size_t>(row % 2) * bytes]; };
  for (int64_t row = 1; row < height; ++row) {
    if (row < height - 1) {
      active_kernels().colour.sharpen(result(row), view.at(row - 1, 1), view.at(row, 1),
                                      view.at(row + 1, 1), bytes, step, factor);
    }
    if (row > 1) std::memcpy(view.writable(row - 1) + step, result(row - 1), bytes);
  }
}

// Argument: the factor.
Operation sharpness(const Parameters& given) {
  return [factor = blend_factor(given), size = given.input](const Source& input, const Rect& rect) {
    return filter_with_margin(input, size, rect, {1, 1},
                              [&](const View& view) { sharpen(view, factor); });
  };
}

constexpr int64_t kPasses = 3;      // of a box filter, along each axis
constexpr double kMostSigma = 127;  // A box's radius is a little less than sigma.

// Returns the box whose passes have the variance of a Gaussian, after Gwosdek et al., "Theoretical
// foundations of Gaussian convolution by extended box filtering". The roundings are Pillow's.
BoxFilter box_for(double deviation) {
  expect(std::fabs(deviation) <= kMostSigma, "a blur's radius must be within 127 of zero");
  const auto sigma = static_cast<float>(deviation);
  const float variance = sigma * sigma / kPasses;
  const auto ideal_length = static_cast<float>(std::sqrt(12.0 * variance + 1));
  const auto whole = static_cast<float>(std::floor((ideal_length - 1.0) / 2));
  const float radius = whole + (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) /
                                   (6 * (variance - (whole + 1) * (whole + 1)));
  const auto whole_radius = static_cast<uint32_t>(radius);
  const auto inner = static_cast<uint32_t>(float{1 << 24} / (2 * radius + 1));
  return {whole_radius, inner, ((1 << 24) - (2 * whole_radius + 1) * inner) / 2};
}

// Returns how far away a pixel can be and still count in one pass.
int64_t reach_of(const BoxFilter& box) { return static_cast<int64_t>(box.radius) + 1; }

// Blurs an image in place. Each row goes through all six passes as soon as it can, so that only the
// few lines which the boxes cover are held, and they stay in the cache.
class Blur {
 public:
  Blur(const View& view, const BoxFilter& across, const BoxFilter& down)
      : view_(view),
        across_(across),
        down_(down),
        count_(static_cast<size_t>(view.size.width * view.channels)),
        border_(static_cast<size_t>(reach_of(across) * view.channels)),
        lead_(whole_blocks(border_)),
        stride_(whole_blocks(count_) + 2 * lead_),
        ring_(std::min(2 * reach_of(down) + 1, view.size.height)),
        memory_(static_cast<size_t>(kFirstRing + kPasses * ring_) * stride_ + kBlurBlock) {
    const size_t misaligned = reinterpret_cast<uintptr_t>(memory_.data()) / sizeof(uint16_t);
    first_ = memory_.data() + (0 - misaligned) % kBlurBlock + lead_;
  }

  void run() {
    const int64_t height = view_.size.height, reach = reach_of(down_);
    for (int64_t newest = 0; newest < height + kPasses * reach; ++newest) {
      if (newest < height) filter_across(newest);
      for (int64_t pass = 0; pass < kPasses; ++pass) {
        const int64_t row = newest - (pass + 1) * reach;
        if (row >= 0 && row < height) filter_down(pass, row);
      }
    }
  }

 private:
  // The lines in `memory_`. Each pass down has one line of sums, and a ring of its input's lines.
  enum Line : int64_t { kOne, kOther, kScratch, kFirstSums, kFirstRing = kFirstSums + kPasses };

  static size_t whole_blocks(size_t count) {
    return (count + kBlurBlock - 1) / kBlurBlock * kBlurBlock;
  }

  uint16_t* line(int64_t index) const { return first_ + static_cast<size_t>(index) * stride_; }

  // Beyond the image, its first or last row is repeated.
  uint16_t* input_of(int64_t pass, int64_t row) const {
    return line(kFirstRing + pass * ring_ +
                std::clamp<int64_t>(row, 0, view_.size.height - 1) % ring_);
  }

  void repeat_ends(uint16_t* values) const {
    const auto step = static_cast<size_t>(view_.channels);
    const uint16_t* last = values + count_ - step;
    for (size_t at = 0; at < border_; at += step) {
      for (size_t c = 0; c < step; ++c) {
        (values - border_)[at + c] = values[c];
        values[count_ + at + c] = last[c];
      }
    }
  }

  void filter_across(int64_t row) {
    uint16_t *from = line(kOne), *to = line(kOther);
    kernels_.to_line(from, view_.at(row, 0), static_cast<size_t>(view_.size.width), view_.channels);
    for (int64_t pass = 0; pass < kPasses; ++pass, std::swap(from, to)) {
      repeat_ends(from);
      kernels_.blur_across(pass + 1 < kPasses ? to : input_of(0, row), from - border_, count_,
                           view_.channels, across_, line(kScratch) - lead_);
    }
  }

  void filter_down(int64_t pass, int64_t row) {
    const int64_t reach = reach_of(down_);
    uint16_t* sums = line(kFirstSums + pass);
    // The box starts out one row above the image.
    for (int64_t covered = -reach; row == 0 && covered < reach - 1; ++covered) {
      const uint16_t* values = input_of(pass, covered);
      for (size_t i = 0; i < count_; ++i) sums[i] = static_cast<uint16_t>(sums[i] + values[i]);
    }
    const bool is_last = pass + 1 == kPasses;
    uint16_t* result = is_last ? line(kOne) : input_of(pass + 1, row);
    kernels_.blur_down(result, sums, input_of(pass, row - reach), input_of(pass, row + reach - 1),
                       input_of(pass, row + reach), count_, down_);
    if (is_last) {
      kernels_.from_line(view_.writable(row), result, static_cast<size_t>(view_.size.width),
                         view_.channels);
    }
  }

  const ColourKernels& kernels_ = active_kernels().colour;
  const View& view_;
  const BoxFilter across_, down_;
  const size_t count_;   // of the values in a line
  const size_t border_;  // the values that a pass across reads beyond either end
  const size_t lead_;    // the room for them, which keeps each line aligned
  const size_t stride_;
  const int64_t ring_;  // the lines in each ring
  std::vector<uint16_t> memory_;
  uint16_t* first_;
};

// Arguments: the standard deviations across and down, which Pillow calls radii.
Operation gaussian_blur(const Parameters& given) {
  expect_same_size(given);
  const BoxFilter across = box_for(given.at<double>(0)), down = box_for(given.at<double>(1));
  return [across, down, size = given.input](const Source& input, const Rect& rect) {
    const Size margin{kPasses * reach_of(down), kPasses * reach_of(across)};
    return filter_with_margin(input, size, rect, margin,
                              [&](const View& view) { Blur(view, across, down).run(); });
  };
}

}  // namespace

const Family& filter_operations() {
  static const Family& family =
      *new Family{{"sharpness", sharpness}, {"gaussian_blur", gaussian_blur}};
  return family;
}

}  // namespace fastcollate::image
