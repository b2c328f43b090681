#include "core/copy/conversion.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace fastcollate {
namespace {

// The least that is worth a vector loop.
constexpr size_t kLongRun = 64, kTableEntries = 512;

std::atomic<unsigned> rounded_once{0};  // a bit for each Scalar

unsigned bit_of(Scalar scalar) { return 1u << static_cast<unsigned>(scalar); }

bool is_floating(Scalar scalar) { return scalar >= Scalar::kFloat16; }

}  // namespace

size_t size_of(Scalar scalar) {
  switch (scalar) {
    case Scalar::kBool:
    case Scalar::kUInt8:
    case Scalar::kInt8:
      return 1;
    case Scalar::kUInt16:
    case Scalar::kInt16:
    case Scalar::kFloat16:
    case Scalar::kBFloat16:
      return 2;
    case Scalar::kUInt32:
    case Scalar::kInt32:
    case Scalar::kFloat32:
      return 4;
    default:
      return 8;
  }
}

bool can_convert(Scalar from, Scalar to) { return is_floating(to) || !is_floating(from); }

void set_rounds_once(Scalar to, bool once) {
  once ? rounded_once |= bit_of(to) : rounded_once &= ~bit_of(to);
}

Converter::Converter(Scalar from, Scalar to) : conversion_{from, to, size_of(from), size_of(to)} {
  if (!can_convert(from, to)) throw std::invalid_argument("unsupported conversion");
  conversion_.rounds_once = from == Scalar::kFloat64 && (rounded_once & bit_of(to));
}

void Converter::normalize(double scale, const std::vector<double>& mean,
                          const std::vector<double>& std, size_t run) {
  const size_t channels = mean.size();
  if (!is_floating(conversion_.to) || channels == 0 || std.size() != channels) {
    throw std::invalid_argument("unsupported normalisation");
  }
  if (channels == 1 || run == 0) run = SIZE_MAX / channels;

  // Short runs, as in a channels-last batch, are spelled out with an entry for each element.
  const size_t repeat = run < kLongRun ? run : 1, period = channels * repeat;
  const size_t entries = run < kLongRun ? (kTableEntries + period - 1) / period * period : period;
  doubles_.resize(2 * entries);
  for (size_t i = 0; i < entries; ++i) {
    doubles_[i] = mean[i / repeat % channels];
    doubles_[entries + i] = std[i / repeat % channels];
  }
  floats_.assign(doubles_.begin(), doubles_.end());
  conversion_.scale = scale;
  conversion_.run = run / repeat;
  conversion_.entries = entries;
  conversion_.doubles = doubles_.data();
  conversion_.floats = floats_.data();
}

const Conversion* Converter::get() const {
  return conversion_.from != conversion_.to || conversion_.entries ? &conversion_ : nullptr;
}

}  // namespace fastcollate
