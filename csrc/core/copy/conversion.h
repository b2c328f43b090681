// A cast, with an optional (x * scale - mean) / std on the way. It rounds as torch does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/kernels/kernels.h"

namespace fastcollate {

size_t size_of(Scalar scalar);

// Anything becomes a floating-point number, but only an integer or a bool becomes an integer.
bool can_convert(Scalar from, Scalar to);

// Whether later casts from double to that 16-bit float round once, or first to float. Torch's way
// depends on its version and the platform.
void set_rounds_once(Scalar to, bool once);

// Owns the tables that a Conversion points to, so it must outlive the plans that use it.
class Converter {
 public:
  Converter(Scalar from, Scalar to);
  Converter(const Converter&) = delete;
  Converter& operator=(const Converter&) = delete;

  // `to` must be floating-point. `mean` and `std` have an entry for each channel, and in a piece's
  // destination the channel changes every `run` elements.
  void normalize(double scale, const std::vector<double>& mean, const std::vector<double>& std,
                 size_t run);

  // Null if there is nothing to do.
  const Conversion* get() const;

 private:
  Conversion conversion_;
  std::vector<double> doubles_;  // the means, then the deviations
  std::vector<float> floats_;
};

}  // namespace fastcollate
