// Resizing with antialiasing, in the fixed-point arithmetic of Pillow or of torch.
//
// Both go over one axis and then the other, and round to bytes in between.
#include <algorithm>
#include <cmath>

#include "core/image/operation.h"
#include "core/kernels/dispatch.h"

namespace fastcollate::image {
namespace {

enum class Filter : uint8_t {
  kNearest,
  kNearestExact,
  kBox,
  kBilinear,
  kHamming,
  kBicubic,
  kLanczos
};

// Whose rounding, and order of passes, a resize has.
enum class Resizer : uint8_t {
  kPillow,           // across, then down
  kPillowTallFirst,  // down first, where that loses over twice as many rows as columns
  kTorch
};

struct Method {
  Filter filter;
  Resizer resizer;
};

// How some of the positions along a resized axis are made from those of the original.
class AxisWeights {
 public:
  AxisWeights(Method method, int64_t from, int64_t to, Span wanted);

  Span needed() const { return needed_; }

  // These take a packed view of the `needed` rows or columns, and give one of those wanted.
  View down(const View& source) const;
  View across(const View& source) const;

 private:
  Weights for_kernel() const;

  Span needed_;
  bool unchanged_;
  int shift_ = 0;
  size_t most_taps_ = 0;
  std::vector<int32_t> first_, taps_, weights_;  // `first_` counts from the start of `needed_`
};

constexpr int kMostShift = 22;  // Pillow's

constexpr double kPi = 3.14159265358979323846;

// Returns the distance from which a filter is zero.
double radius_of(Filter filter) {
  if (filter == Filter::kBox) return 0.5;
  return filter == Filter::kLanczos ? 3 : filter == Filter::kBicubic ? 2 : 1;
}

double sinc(double x) { return x == 0 ? 1 : std::sin(x * kPi) / (x * kPi); }

double filter_at(Filter filter, double distance) {
  const double x = std::fabs(distance);
  if (filter == Filter::kBox) return distance > -0.5 && distance <= 0.5 ? 1 : 0;
  if (filter == Filter::kLanczos) return distance >= -3 && distance < 3 ? sinc(x) * sinc(x / 3) : 0;
  if (filter == Filter::kHamming) {  // whose two constants Pillow has as floats
    return x == 0 ? 1 : x < 1 ? sinc(x) * (0.54f + 0.46f * std::cos(x * kPi)) : 0;
  }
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

AxisWeights::AxisWeights(Method method, int64_t from, int64_t to, Span wanted)
    : needed_(wanted), unchanged_(from == to) {
  if (unchanged_) return;
  const double scale = static_cast<double>(from) / static_cast<double>(to);
  const double stretch = std::max(scale, 1.0), squeeze = 1 / stretch;
  const double reach = radius_of(method.filter) * stretch;
  most_taps_ = 2 * static_cast<size_t>(std::ceil(reach)) + 1;
  const auto count = static_cast<size_t>(wanted.length);
  first_.resize(count);
  taps_.resize(count);

  // Torch's precision depends on every weight, wanted or not.
  const Span all = method.resizer == Resizer::kTorch ? Span{0, to} : wanted;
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
      total += weights[tap] = filter_at(method.filter, distance);
    }
    for (int64_t tap = 0; tap < taps && total != 0; ++tap) {
      heaviest = std::max(heaviest, weights[tap] /= total);
    }
    if (slot < count) {
      first_[slot] = static_cast<int32_t>(first);
      taps_[slot] = static_cast<int32_t>(taps);
    }
  }

  shift_ = method.resizer == Resizer::kTorch ? shift_for(heaviest) : kMostShift;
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

bool goes_down_first(Method method, Size from, Size to) {
  const int64_t lost_rows = from.height - to.height, lost_cols = from.width - to.width;
  return method.resizer == Resizer::kPillowTallFirst &&
         lost_rows > std::max<int64_t>(2 * lost_cols, 0);
}

// Returns the original position of each one that is wanted.
Positions nearest(Method method, int64_t from, int64_t to, Span wanted) {
  const double scale = static_cast<double>(from) / static_cast<double>(to);
  const float torch_scale = static_cast<float>(from) / static_cast<float>(to);
  std::vector<int64_t> positions;
  double center = scale / 2;  // Pillow adds up, and so gathers rounding errors
  for (int64_t position = 0; position < wanted.stop(); ++position, center += scale) {
    if (position < wanted.start) continue;
    const double at =
        method.resizer == Resizer::kTorch ? static_cast<float>(position) * torch_scale : center;
    positions.push_back(std::min(static_cast<int64_t>(at), from - 1));
  }
  return positions;
}

// The same for torch's "nearest-exact". Its loop for large results goes by way of the distance from
// the first centre, which it rounds once where the CPU has a fused multiply-add.
Positions nearest_exact(int64_t from, int64_t to, Span wanted, bool is_large) {
  const float scale = static_cast<float>(from) / static_cast<float>(to);
  Positions positions;
  for (int64_t position = wanted.start; position < wanted.stop(); ++position) {
    double at = (static_cast<double>(position) + 0.5) * scale;
    if (is_large) at = std::max(static_cast<float>(at - 0.5), 0.0f) + 0.5;
    positions.push_back(std::min(static_cast<int64_t>(static_cast<float>(at)), from - 1));
  }
  return positions;
}

// Arguments: the names of the filter and of the resizer.
Operation resize(const Parameters& given) {
  const Method method{
      named<Filter>(given.at<std::string_view>(0), {{"nearest", Filter::kNearest},
                                                    {"nearest-exact", Filter::kNearestExact},
                                                    {"box", Filter::kBox},
                                                    {"bilinear", Filter::kBilinear},
                                                    {"hamming", Filter::kHamming},
                                                    {"bicubic", Filter::kBicubic},
                                                    {"lanczos", Filter::kLanczos}}),
      named<Resizer>(given.at<std::string_view>(1),
                     {{"pillow", Resizer::kPillow},
                      {"pillow_tall_first", Resizer::kPillowTallFirst},
                      {"torch", Resizer::kTorch}})};
  expect(method.resizer == Resizer::kTorch
             ? method.filter != Filter::kBox && method.filter != Filter::kHamming
             : method.filter != Filter::kNearestExact,
         "this resizer lacks the filter");
  return [method, from = given.input, to = given.result](const Source& input, const Rect& rect) {
    if (method.filter == Filter::kNearestExact) {
      const bool is_large = to.height + to.width > 128;
      return pick(input, nearest_exact(from.height, to.height, rect.rows, is_large),
                  nearest_exact(from.width, to.width, rect.cols, is_large));
    }
    if (method.filter == Filter::kNearest) {
      return pick(input, nearest(method, from.height, to.height, rect.rows),
                  nearest(method, from.width, to.width, rect.cols));
    }
    const AxisWeights rows(method, from.height, to.height, rect.rows);
    const AxisWeights cols(method, from.width, to.width, rect.cols);
    const View source = packed(input({rows.needed(), cols.needed()}));
    return goes_down_first(method, from, to) ? cols.across(rows.down(source))
                                             : rows.down(cols.across(source));
  };
}

}  // namespace

const Family& resize_operations() {
  static const Family& family = *new Family{{"resize", resize}};
  return family;
}

}  // namespace fastcollate::image
