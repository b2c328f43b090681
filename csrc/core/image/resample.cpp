#include "core/image/resample.h"

#include <algorithm>
#include <cmath>

#include "core/kernels/dispatch.h"

namespace fastcollate::image {
namespace {

constexpr int kMostShift = 22;  // Pillow's

double filter_at(Filter filter, double distance) {
  const double x = std::fabs(distance);
  if (filter == Filter::kBilinear) return x < 1 ? 1 - x : 0;
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;  // Keys' cubic, with a = -1/2
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// Torch's: the most at which the heaviest weight still fits 16 bits.
int shift_for(double heaviest) {
  int shift = 0;
  while (shift < kMostShift && 0.5 + heaviest * (2 << shift) < 1 << 15) ++shift;
  return shift;
}

}  // namespace

AxisWeights::AxisWeights(const Step& step, int64_t from, int64_t to, Span wanted)
    : needed_(wanted), unchanged_(from == to) {
  if (unchanged_) return;
  const double scale = static_cast<double>(from) / static_cast<double>(to);
  const double stretch = std::max(scale, 1.0), squeeze = 1 / stretch;
  const double reach = (step.filter == Filter::kBilinear ? 1 : 2) * stretch;
  most_taps_ = 2 * static_cast<size_t>(std::ceil(reach)) + 1;
  const auto count = static_cast<size_t>(wanted.length);
  first_.resize(count);
  taps_.resize(count);

  // Torch's precision depends on every weight, wanted or not.
  const Span all = step.resizer == Resizer::kTorch ? Span{0, to} : wanted;
  std::vector<double> exact((count + 1) * most_taps_);
  double heaviest = 0;
  for (int64_t position = all.start; position < all.stop(); ++position) {
    const double center = (static_cast<double>(position) + 0.5) * scale;
    const int64_t first = std::max<int64_t>(static_cast<int64_t>(center - reach + 0.5), 0);
    const int64_t taps = std::min({static_cast<int64_t>(center + reach + 0.5) - first, from - first,
                                   static_cast<int64_t>(most_taps_)});
    const size_t slot = std::min(static_cast<size_t>(position - wanted.start), count);
    double *weights = &exact[slot * most_taps_], total = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const double distance = (static_cast<double>(first + tap) - center + 0.5) * squeeze;
      total += weights[tap] = filter_at(step.filter, distance);
    }
    for (int64_t tap = 0; tap < taps && total != 0; ++tap) {
      heaviest = std::max(heaviest, weights[tap] /= total);
    }
    if (slot < count) {
      first_[slot] = static_cast<int32_t>(first);
      taps_[slot] = static_cast<int32_t>(taps);
    }
  }

  shift_ = step.resizer == Resizer::kTorch ? shift_for(heaviest) : kMostShift;
  weights_.resize(count * most_taps_);
  for (size_t i = 0; i < weights_.size(); ++i) {
    weights_[i] = static_cast<int32_t>(exact[i] * (1 << shift_) + (exact[i] < 0 ? -0.5 : 0.5));
  }
  needed_ = {first_[0], 0};
  for (size_t i = 0; i < count; ++i) {
    first_[i] -= static_cast<int32_t>(needed_.start);
    needed_.length = std::max<int64_t>(needed_.length, first_[i] + taps_[i]);
  }
}

Weights AxisWeights::for_kernel() const {
  return {first_.size(), first_.data(), taps_.data(), weights_.data(), most_taps_, shift_};
}

View AxisWeights::down(const View& source) const {
  if (unchanged_) return source;
  const View result =
      View::allocate({static_cast<int64_t>(first_.size()), source.size.width}, source.channels);
  active_kernels().weigh(result.writable(0), source.data, source.row_stride,
                         static_cast<size_t>(result.row_stride), for_kernel());
  return result;
}

// A strip of rows is transposed so that each column fills a cache line, and is then weighed as a
// row.
View AxisWeights::across(const View& source) const {
  if (unchanged_) return source;
  const Kernels& kernels = active_kernels();
  const auto height = static_cast<size_t>(source.size.height);
  const auto from = static_cast<size_t>(source.size.width), to = first_.size();
  const auto pixel = static_cast<size_t>(source.pixel_bytes());
  const View result =
      View::allocate({source.size.height, static_cast<int64_t>(to)}, source.channels);
  std::vector<uint8_t> columns((from + to) * kCacheLine);
  uint8_t *before = columns.data(), *after = before + from * kCacheLine;
  for (size_t row = 0, strip; row < height; row += strip) {
    strip = std::min(kCacheLine / pixel, height - row);
    const auto top = static_cast<int64_t>(row);
    kernels.transpose(before, kCacheLine, source.at(top, 0), source.row_stride, strip, from, pixel);
    kernels.weigh(after, before, kCacheLine, kCacheLine, for_kernel());
    kernels.transpose(result.writable(top), result.row_stride, after, kCacheLine, to, strip, pixel);
  }
  return result;
}

bool goes_down_first(const Step& step, Size from, Size to) {
  const int64_t lost_rows = from.height - to.height, lost_cols = from.width - to.width;
  return step.resizer == Resizer::kPillowTallFirst &&
         lost_rows > std::max<int64_t>(2 * lost_cols, 0);
}

std::vector<int64_t> nearest(const Step& step, int64_t from, int64_t to, Span wanted) {
  const double scale = static_cast<double>(from) / static_cast<double>(to);
  const float torch_scale = static_cast<float>(from) / static_cast<float>(to);
  std::vector<int64_t> positions;
  double center = scale / 2;  // Pillow adds up, and so gathers rounding errors
  for (int64_t position = 0; position < wanted.stop(); ++position, center += scale) {
    if (position < wanted.start) continue;
    const double at =
        step.resizer == Resizer::kTorch ? static_cast<float>(position) * torch_scale : center;
    positions.push_back(std::min(static_cast<int64_t>(at), from - 1));
  }
  return positions;
}

}  // namespace fastcollate::image
