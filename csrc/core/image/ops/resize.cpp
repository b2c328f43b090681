// Resizing with antialiasing, in the fixed-point arithmetic of Pillow or of torch.
//
// Both go over one axis and then the other, and round to bytes in between.
#include <algorithm>
#include <cmath>
#include <numeric>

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
  // Sets every member from the filter's values, unless they are estimates and could round either
  // way.
  bool compute(Method method, int64_t from, int64_t to, Span wanted, bool estimates);
  void split();

  SplitWeights split_weights() const;
  void weigh_rows(uint8_t* dst, const Words& source, int channels) const;

  const Kernels& kernels_ = active_kernels();
  Span needed_;
  bool unchanged_;
  int shift_ = 0;
  size_t most_taps_ = 0;
  std::vector<int32_t> first_, taps_, weights_;  // `first_` counts from the start of `needed_`
  std::vector<uint32_t> pairs_, starts_;         // of SplitWeights, or empty if `weigh` has to do
};

constexpr int kMostShift = 22;  // Pillow's

constexpr double kEstimateError = 2e-13;  // far more than a weight from `estimate_lanczos` has

constexpr double kPi = 3.14159265358979323846;

// Returns the distance from which a filter is zero.
double radius_of(Filter filter) {
  if (filter == Filter::kBox) return 0.5;
  return filter == Filter::kLanczos ? 3 : filter == Filter::kBicubic ? 2 : 1;
}

double sinc(double x) { return x == 0 ? 1 : std::sin(x * kPi) / (x * kPi); }

inline double filter_at(Filter filter, double distance) {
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

// Lanczos' filter to within 1e-14, with neither a sine nor a division. With s = sin(pi x / 3), it
// is sinc(x / 3)^2 (1 - 4 s^2 / 3), and the Taylor series gives that sinc.
double estimate_lanczos(double distance) {
  constexpr int kTerms = 14;
  constexpr auto kSeries = [] {
    std::array<double, kTerms> series{1};
    for (int i = 1; i < kTerms; ++i) series[i] = -series[i - 1] / (2 * i * (2 * i + 1));
    return series;
  }();
  const double angle = distance * (kPi / 3), square = angle * angle, fourth = square * square;
  double even = 0, odd = 0;
  for (int i = kTerms - 2; i >= 0; i -= 2) {
    even = even * fourth + kSeries[i];
    odd = odd * fourth + kSeries[i + 1];
  }
  const double third = even + odd * square;
  return third * third * (1 - (4.0 / 3) * third * third * square);
}

// Replaces each distance by the filter's value there.
void apply_filter(Filter filter, bool estimates, std::vector<double>& values) {
  if (estimates) {
    for (double& value : values) value = estimate_lanczos(value);
  } else if (filter == Filter::kBilinear) {  // naming the filter lets these loops be vectorised
    for (double& value : values) value = filter_at(Filter::kBilinear, value);
  } else if (filter == Filter::kBicubic) {
    for (double& value : values) value = filter_at(Filter::kBicubic, value);
  } else {
    for (double& value : values) value = filter_at(filter, value);
  }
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
  // Sines would take as long as the resize itself. About one axis in a hundred needs them.
  if (method.filter != Filter::kLanczos || !compute(method, from, to, wanted, true))
    compute(method, from, to, wanted, false);
  if (kernels_.warp.resize.down && most_taps_ <= kMostResizeTaps) split();
}

bool AxisWeights::compute(Method method, int64_t from, int64_t to, Span wanted, bool estimates) {
  const double scale = static_cast<double>(from) / static_cast<double>(to);
  const double stretch = std::max(scale, 1.0), squeeze = 1 / stretch;
  const double reach = radius_of(method.filter) * stretch;
  most_taps_ = 2 * static_cast<size_t>(std::ceil(reach)) + 1;

  // Torch's precision depends on every weight, wanted or not.
  const Span all = method.resizer == Resizer::kTorch ? Span{0, to} : wanted;
  first_.resize(static_cast<size_t>(all.length));
  taps_.resize(first_.size());
  std::vector<double> values(first_.size() * most_taps_);  // the taps of each result, without gaps
  double* value = values.data();
  for (size_t i = 0; i < first_.size(); ++i) {
    const double center = (static_cast<double>(all.start + static_cast<int64_t>(i)) + 0.5) * scale;
    const int64_t first = std::max<int64_t>(static_cast<int64_t>(center - reach + 0.5), 0);
    const int64_t taps = std::min({static_cast<int64_t>(center + reach + 0.5) - first, from - first,
                                   static_cast<int64_t>(most_taps_)});
    first_[i] = static_cast<int32_t>(first);
    taps_[i] = static_cast<int32_t>(taps);
    for (int64_t at = first; at < first + taps; ++at)
      *value++ = (static_cast<double>(at) - center + 0.5) * squeeze;
  }
  values.resize(static_cast<size_t>(value - values.data()));
  apply_filter(method.filter, estimates, values);

  value = values.data();
  double heaviest = 0;
  for (const int32_t taps : taps_) {
    double total = 0, most = 0;
    for (int32_t tap = 0; tap < taps; ++tap) total += value[tap];
    for (int32_t tap = 0; tap < taps && total != 0; ++tap)
      most = std::max(most, value[tap] /= total);
    heaviest = std::max(heaviest, most);
    value += taps;
  }
  shift_ = method.resizer == Resizer::kTorch ? shift_for(heaviest) : kMostShift;
  bool in_doubt = shift_for(heaviest - kEstimateError) != shift_for(heaviest + kEstimateError);

  const auto skipped = static_cast<ptrdiff_t>(wanted.start - all.start);
  value = values.data() + std::accumulate(taps_.begin(), taps_.begin() + skipped, ptrdiff_t{0});
  for (std::vector<int32_t>* each : {&first_, &taps_}) {
    each->erase(each->begin(), each->begin() + skipped);
    each->resize(static_cast<size_t>(wanted.length));
  }
  weights_.resize(first_.size() * most_taps_);
  needed_ = {first_[0], first_.back() + taps_.back() - first_[0]};
  const double one = 1 << shift_, surely_near = 0.5 - kEstimateError * one;
  for (size_t i = 0; i < first_.size(); ++i) {
    first_[i] -= static_cast<int32_t>(needed_.start);
    int32_t* weight = &weights_[i * most_taps_];
    for (const double* stop = value + taps_[i]; value < stop; ++value, ++weight) {
      *weight = static_cast<int32_t>(*value * one + std::copysign(0.5, *value));
      if (estimates) in_doubt |= std::fabs(*value * one - *weight) > surely_near;
    }
  }
  return !(estimates && in_doubt);
}

void AxisWeights::split() {
  if (*std::min_element(taps_.begin(), taps_.end()) < 1) return;
  pairs_.resize(weights_.size());
  starts_.assign(first_.size(), 1u << (shift_ - 1));
  for (size_t i = 0; i < starts_.size(); ++i) {
    uint32_t highs = 0;
    for (size_t at = i * most_taps_, stop = at + static_cast<size_t>(taps_[i]); at < stop; ++at) {
      const auto high = static_cast<uint32_t>(weights_[at] >> 8);
      pairs_[at] = high << 16 | (static_cast<uint32_t>(weights_[at]) & 255);
      highs += high;
    }
    starts_[i] += highs << 15;
  }
}

SplitWeights AxisWeights::split_weights() const {
  return {first_.size(),  first_.data(), taps_.data(), pairs_.data(),
          starts_.data(), most_taps_,    shift_};
}

void AxisWeights::weigh_rows(uint8_t* dst, const Words& source, int channels) const {
  if (!pairs_.empty() && source.bytes >= 4 * kResizeLanes)
    return kernels_.warp.resize.down(dst, source, channels, split_weights());
  kernels_.weigh(dst, source.data, source.stride, source.bytes,
                 {first_.size(), first_.data(), taps_.data(), weights_.data(), most_taps_, shift_});
}

Words words_of(const View& view) {
  return {view.data, view.row_stride, static_cast<size_t>(view.size.height),
          static_cast<size_t>(view.size.width * view.pixel_bytes())};
}

View AxisWeights::down(const View& source) const {
  if (unchanged_) return source;
  const View result =
      View::allocate({static_cast<int64_t>(first_.size()), source.size.width}, source.channels);
  weigh_rows(result.writable(0), words_of(source), source.channels);
  return result;
}

View AxisWeights::across(const View& source) const {
  if (unchanged_) return source;
  const auto height = static_cast<size_t>(source.size.height);
  const auto from = static_cast<size_t>(source.size.width), to = first_.size();
  const auto pixel = static_cast<size_t>(source.pixel_bytes());
  const View result =
      View::allocate({source.size.height, static_cast<int64_t>(to)}, source.channels);
  if (!pairs_.empty() && source.channels == 3 && height >= kResizeLanes) {
    kernels_.warp.resize.across(result.writable(0), words_of(source), split_weights());
    return result;
  }
  // A strip of rows is transposed so that each column fills a cache line, and is then weighed as a
  // row.
  std::vector<uint8_t> columns((from + to) * kCacheLine);
  uint8_t *before = columns.data(), *after = before + from * kCacheLine;
  for (size_t row = 0, strip; row < height; row += strip) {
    strip = std::min(kCacheLine / pixel, height - row);
    const auto top = static_cast<int64_t>(row);
    kernels_.transpose(before, kCacheLine, source.at(top, 0), source.row_stride, strip, from,
                       pixel);
    weigh_rows(after, {before, kCacheLine, from, kCacheLine}, source.channels);
    kernels_.transpose(result.writable(top), result.row_stride, after, kCacheLine, to, strip,
                       pixel);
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
