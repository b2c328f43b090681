// Casts and normalisation. The rules on linkage in pack.h apply here too.
//
// A block of elements is widened to float, double or int64, normalised, and narrowed. So there is a
// loop for each type instead of one for each pair, and casts take the same steps as torch's.
#pragma once

#include "core/kernels/intrinsics.h"
#include "core/kernels/pack.h"

// Before Visual Studio 2022, /fp:precise lets MSVC fuse a multiplication with an addition.
#if defined(_MSC_VER) && !defined(__clang__)
#pragma fp_contract(off)
#endif

namespace fastcollate {
namespace {

constexpr size_t kBlock = 512;

uint32_t bits_of(float value) { return load<uint32_t>(reinterpret_cast<const char*>(&value)); }
float float_of(uint32_t bits) { return load<float>(reinterpret_cast<const char*>(&bits)); }

struct Bool {
  uint8_t byte;
  static Bool from(int64_t value) { return {value != 0}; }
  int value() const { return byte != 0; }
};

struct BFloat16 {
  uint16_t bits;

  static BFloat16 from(float value) {
    const uint32_t x = bits_of(value);
    const uint32_t nearest_even = (x + 0x7fff + (x >> 16 & 1)) >> 16;
    return {static_cast<uint16_t>((x & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : nearest_even)};
  }
  float value() const { return float_of(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  static Float16 from(float value) {
    const uint32_t sign = bits_of(value) >> 16 & 0x8000, x = bits_of(value) & 0x7fffffff;
    uint32_t magnitude = (x - 0x38000000 + 0xfff + (x >> 13 & 1)) >> 13;
    // A subnormal result counts in units of 2^-24, which is also the spacing of floats above 0.5.
    if (x < 0x38800000) magnitude = bits_of(float_of(x) + 0.5f) - bits_of(0.5f);
    if (x >= 0x477ff000) magnitude = x > 0x7f800000 ? 0x7e00 : 0x7c00;
    return {static_cast<uint16_t>(sign | magnitude)};
  }

  float value() const {
    const uint32_t sign = (bits & 0x8000u) << 16, x = bits & 0x7fffu;
    if (x < 0x400) return float_of(sign | bits_of(static_cast<float>(x) * 0x1p-24f));
    return float_of(sign | ((x << 13) + (x >= 0x7c00 ? 0x70000000 : 0x38000000)));
  }
};

template <class T>
T value_of(T number) {
  return number;
}
int value_of(Bool number) { return number.value(); }
float value_of(Float16 number) { return number.value(); }
float value_of(BFloat16 number) { return number.value(); }

template <class From, class Wide>
void widen_from(Wide* __restrict wide, const char* __restrict src, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    wide[i] = static_cast<Wide>(value_of(load<From>(src + i * sizeof(From))));
  }
}

#ifdef FASTCOLLATE_F16C
template <>
void widen_from<Float16, float>(float* __restrict wide, const char* __restrict src, size_t count) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(src + 2 * i));
    _mm256_storeu_ps(wide + i, _mm256_cvtph_ps(halves));
  }
  for (; i < count; ++i) wide[i] = load<Float16>(src + 2 * i).value();
}
#elif defined(FASTCOLLATE_NEON)
template <>
void widen_from<Float16, float>(float* __restrict wide, const char* __restrict src, size_t count) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const auto halves = load<float16x8_t>(src + 2 * i);
    vst1q_f32(wide + i, vcvt_f32_f16(vget_low_f16(halves)));
    vst1q_f32(wide + i + 4, vcvt_high_f32_f16(halves));
  }
  for (; i < count; ++i) wide[i] = load<Float16>(src + 2 * i).value();
}
#endif

template <class Wide>
void widen(Wide* wide, const char* src, size_t count, Scalar from) {
  switch (from) {
    case Scalar::kBool:
      return widen_from<Bool>(wide, src, count);
    case Scalar::kUInt8:
      return widen_from<uint8_t>(wide, src, count);
    case Scalar::kInt8:
      return widen_from<int8_t>(wide, src, count);
    case Scalar::kUInt16:
      return widen_from<uint16_t>(wide, src, count);
    case Scalar::kInt16:
      return widen_from<int16_t>(wide, src, count);
    case Scalar::kUInt32:
      return widen_from<uint32_t>(wide, src, count);
    case Scalar::kInt32:
      return widen_from<int32_t>(wide, src, count);
    case Scalar::kInt64:
      return widen_from<int64_t>(wide, src, count);
    case Scalar::kFloat16:
      return widen_from<Float16>(wide, src, count);
    case Scalar::kBFloat16:
      return widen_from<BFloat16>(wide, src, count);
    case Scalar::kFloat32:
      return widen_from<float>(wide, src, count);
    case Scalar::kFloat64:
      return widen_from<double>(wide, src, count);
  }
}

template <class To, class Wide>
void cast_to(char* __restrict dst, const Wide* __restrict wide, size_t count) {
  for (size_t i = 0; i < count; ++i) store(dst + i * sizeof(To), static_cast<To>(wide[i]));
}

template <class To, class Via, class Wide>
void round_to(char* __restrict dst, const Wide* __restrict wide, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    store(dst + i * sizeof(To), To::from(static_cast<Via>(wide[i])));
  }
}

template <class Wide>
void round_to_float16(char* dst, const Wide* wide, size_t count) {
  size_t i = 0;
#ifdef FASTCOLLATE_F16C
  if constexpr (sizeof(Wide) == sizeof(float)) {
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(wide + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(dst + 2 * i), halves);
    }
  }
#elif defined(FASTCOLLATE_NEON)
  if constexpr (sizeof(Wide) == sizeof(float)) {
    for (; i + 8 <= count; i += 8) {
      const float16x4_t low = vcvt_f16_f32(vld1q_f32(wide + i));
      store(dst + 2 * i, vcvt_high_f16_f32(low, vld1q_f32(wide + i + 4)));
    }
  }
#endif
  round_to<Float16, float>(dst + 2 * i, wide + i, count - i);
}

template <class Wide>
void narrow(char* dst, const Wide* wide, size_t count, const Conversion& conversion) {
  if (conversion.to == Scalar::kFloat16) return round_to_float16(dst, wide, count);
  if (conversion.to == Scalar::kBFloat16) return round_to<BFloat16, float>(dst, wide, count);
  if (conversion.to == Scalar::kFloat32) return cast_to<float>(dst, wide, count);
  cast_to<double>(dst, wide, count);
}

// Integers wrap, so only the size matters.
void narrow(char* dst, const int64_t* wide, size_t count, const Conversion& conversion) {
  if (conversion.to == Scalar::kBool) return round_to<Bool, int64_t>(dst, wide, count);
  if (conversion.dst_size == 1) return cast_to<uint8_t>(dst, wide, count);
  if (conversion.dst_size == 2) return cast_to<uint16_t>(dst, wide, count);
  if (conversion.dst_size == 4) return cast_to<uint32_t>(dst, wide, count);
  cast_to<uint64_t>(dst, wide, count);
}

template <class Wide>
void normalize(Wide* __restrict x, size_t count, const Conversion& conversion,
               const Wide* __restrict table, size_t index) {
  const auto scale = static_cast<Wide>(conversion.scale);
  const size_t run = conversion.run, entries = conversion.entries;
  for (size_t span; count > 0; x += span, index += span, count -= span) {
    const size_t entry = index / run % entries;
    const Wide *mean = table + entry, *std = mean + entries;
    span = run == 1 ? entries - entry : run - index % run;
    if (span > count) span = count;
    if (run == 1) {
      for (size_t i = 0; i < span; ++i) x[i] = (x[i] * scale - mean[i]) / std[i];
    } else {
      for (size_t i = 0; i < span; ++i) x[i] = (x[i] * scale - *mean) / *std;
    }
  }
}

// Keeps 13 bits of each fraction, the last of them set if anything was cut. That fits a float, and
// a 16-bit float still rounds from it as it would from the whole number.
template <class Wide>
void round_to_odd(Wide* wide, size_t count) {
  if constexpr (sizeof(Wide) == sizeof(uint64_t)) {
    constexpr uint64_t kCut = (uint64_t{1} << 39) - 1;
    char* bytes = reinterpret_cast<char*>(wide);
    for (size_t at = 0; at < count * sizeof(Wide); at += sizeof(Wide)) {
      const auto x = load<uint64_t>(bytes + at);
      store(bytes + at, (x | ((x & kCut) + kCut)) & ~kCut);
    }
  }
}

template <class Wide>
void convert_as(char* dst, const char* src, size_t count, const Conversion& conversion,
                const Wide* table, size_t index) {
  const bool only_widens = !table && !conversion.rounds_once && conversion.dst_size == sizeof(Wide);
  if (only_widens && reinterpret_cast<uintptr_t>(dst) % alignof(Wide) == 0) {
    return widen(reinterpret_cast<Wide*>(dst), src, count, conversion.from);
  }
  alignas(kCacheLine) Wide wide[kBlock];
  for (size_t at = 0; at < count; at += kBlock) {
    const size_t span = count - at < kBlock ? count - at : kBlock;
    widen(wide, src + at * conversion.src_size, span, conversion.from);
    if (table) normalize(wide, span, conversion, table, index + at);
    if (conversion.rounds_once) round_to_odd(wide, span);
    narrow(dst + at * conversion.dst_size, wide, span, conversion);
  }
}

void convert(char* dst, const char* src, size_t count, const Conversion& conversion, size_t index) {
  if (conversion.to < Scalar::kFloat16) {
    return convert_as<int64_t>(dst, src, count, conversion, nullptr, index);
  }
  if (conversion.to == Scalar::kFloat64 || conversion.rounds_once ||
      (conversion.from == Scalar::kFloat64 && conversion.entries)) {
    return convert_as(dst, src, count, conversion, conversion.doubles, index);
  }
  convert_as(dst, src, count, conversion, conversion.floats, index);
}

}  // namespace
}  // namespace fastcollate
