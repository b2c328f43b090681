// The code of warp_kernels.h. As in pack.h, everything has internal linkage.
//
// Pillow interpolates in doubles and then truncates, so the last bit of a sum can decide a byte.
// Every rounded operation here is therefore Pillow's own, in Pillow's order.
//
// The result is made in strips, and each row of a strip is a run. `locate` finds where its pixels
// come from along each axis, and `blend` or `copy_located` reads them.
#pragma once

#include "core/kernels/intrinsics.h"
#include "core/kernels/pack.h"
#include "core/kernels/resize.h"
#include "core/kernels/warp_kernels.h"

namespace fastcollate {
namespace {

constexpr int kWarpRun = 128;

constexpr int32_t kOutside = INT32_MIN;

// One coordinate of a run's positions is (step * x + from_row + constant) / depth - centre. It is
// inside the image if it lies in [0, length) before `centre` is taken off.
struct AxisMap {
  double step, from_row, constant, length, centre;
};

// Where the pixels of a run come from, along one axis.
struct AxisRun {
  alignas(32) double fractions[kWarpRun];  // from the centre before, in [0, 1]
  alignas(32) int32_t pixels[kWarpRun];    // whose centre that is, or kOutside
  bool blends;                             // false only if the fractions inside are all zero
};

// What a run reads. Pixels outside the image have the offset 0.
template <class Pixel>
struct WarpRun {
  alignas(32) int32_t offsets[kWarpRun];  // of the first tap, in bytes
  alignas(32) int32_t inside[kWarpRun];   // all ones, or zero
  alignas(32) Pixel found[kWarpRun];      // the pixels, before those outside are filled
  bool all_inside;
};

// A part of a run, which starts at a multiple of four.
struct Taps {
  const uint8_t* data;
  ptrdiff_t stride;
  const int32_t* offsets;
  const double *across, *down;
  int count;
};

// Interpolates between the middle two of `Count` values. `base` is the first of those two. The
// others only enter by their differences, so they may all carry the same exact bias.
template <int Count, class Real, class Value>
inline Real between(Real base, const Value* values, Real fraction) {
  if constexpr (Count == 1) {
    return base;
  } else if constexpr (Count == 2) {
    return base + (values[1] - values[0]) * fraction;
  } else {
    const Value fall = values[0] - values[1], cubic = (values[3] - values[2]) - fall;
    const Value linear = values[2] - values[0], square = fall - cubic;
    return base + fraction * (linear + fraction * (square + fraction * cubic));
  }
}

// The same for values that are not whole numbers, whose differences are rounded.
template <int Count, class Real>
inline Real between_rounded(const Real* values, Real fraction) {
  if constexpr (Count < 4) {
    return between<Count>(values[0], values, fraction);
  } else {
    const Real fall = values[0] - values[1], linear = values[2] - values[0];
    const Real square = fall + fall + values[2] - values[3];
    const Real cubic = values[3] - (fall + values[2]);
    return values[1] + fraction * (linear + fraction * (square + fraction * cubic));
  }
}

// Returns how many of the taps lie before the pair that a position is between.
constexpr int taps_before(int taps) { return taps == 4 ? 1 : 0; }

#ifdef __AVX2__
struct Doubles {
  __m256d lanes;
};

inline Doubles operator+(Doubles a, Doubles b) { return {_mm256_add_pd(a.lanes, b.lanes)}; }
inline Doubles operator-(Doubles a, Doubles b) { return {_mm256_sub_pd(a.lanes, b.lanes)}; }
inline Doubles operator*(Doubles a, Doubles b) { return {_mm256_mul_pd(a.lanes, b.lanes)}; }
inline Doubles operator/(Doubles a, Doubles b) { return {_mm256_div_pd(a.lanes, b.lanes)}; }
inline Doubles four_of(double value) { return {_mm256_set1_pd(value)}; }

// `count` is a multiple of four, and `depths` is null without perspective.
inline void locate(AxisRun& run, int count, const double* xs, const double* depths,
                   const AxisMap& map) {
  const Doubles step = four_of(map.step), from_row = four_of(map.from_row);
  const Doubles constant = four_of(map.constant), centre = four_of(map.centre);
  const __m256d zero = _mm256_setzero_pd(), length = _mm256_set1_pd(map.length);
  __m256d any = zero;
  for (int i = 0; i < count; i += 4) {
    Doubles at = step * Doubles{_mm256_loadu_pd(xs + i)} + from_row + constant;
    if (depths) at = at / Doubles{_mm256_loadu_pd(depths + i)};
    const __m256d outside = _mm256_or_pd(_mm256_cmp_pd(at.lanes, zero, _CMP_NGE_UQ),
                                         _mm256_cmp_pd(at.lanes, length, _CMP_GE_OQ));
    at = at - centre;
    const Doubles before{_mm256_floor_pd(at.lanes)};
    const __m256d fraction = (at - before).lanes;
    _mm256_store_pd(run.fractions + i, fraction);
    // The mask makes a NaN, which converts to kOutside.
    _mm_store_si128(reinterpret_cast<__m128i*>(run.pixels + i),
                    _mm256_cvttpd_epi32(_mm256_or_pd(before.lanes, outside)));
    any = _mm256_or_pd(any, fraction);
  }
  run.blends = _mm256_movemask_pd(_mm256_cmp_pd(any, zero, _CMP_NEQ_UQ)) != 0;
}

// Under these two top bytes, a double whose lowest byte is n has the value 2^52 + n. So a single
// shuffle turns four bytes into four doubles, if its source has the two in bytes that it can spare.
constexpr double kByteBias = 4503599627370496.0;

// Returns eight bytes for each of four pixels, of which two are replaced by those of kByteBias.
template <int Channels>
inline __m256i load_taps(const uint8_t* src, const int32_t* offsets) {
  const auto at = [&](int i) {
    return _mm256_set1_epi64x(load<int64_t>(reinterpret_cast<const char*>(src + offsets[i])));
  };
  const __m256i bytes = _mm256_blend_epi32(_mm256_blend_epi32(at(0), at(1), 0x0c),
                                           _mm256_blend_epi32(at(2), at(3), 0xc0), 0xf0);
  if (Channels == 1) return _mm256_blend_epi32(bytes, _mm256_set1_epi32(0x43300000), 0xaa);
  return _mm256_blendv_epi8(bytes, _mm256_set1_epi64x(0x4300000030000000),
                            _mm256_set1_epi32(INT32_MIN));
}

template <int Channels>
inline Doubles biased_byte(__m256i taps, int byte) {
  const int64_t low = (Channels == 1 ? 0x0706808080808000 : 0x0703808080808000) + byte;
  const int64_t high = low + 0x0808000000000008;
  return {_mm256_castsi256_pd(_mm256_shuffle_epi8(taps, _mm256_setr_epi64x(low, high, low, high)))};
}

// Interpolates one row of taps for one channel of four pixels.
template <int Channels, int Across, int Channel>
inline Doubles blend_across(const __m256i* taps, Doubles fraction) {
  Doubles values[Across];
  for (int tap = 0; tap < Across; ++tap) {
    const int byte = Channels == 1 ? tap : 4 * tap + Channel;
    values[tap] = biased_byte<Channels>(taps[byte / 8], byte % 8);
  }
  return between<Across>(values[taps_before(Across)] - four_of(kByteBias), values, fraction);
}

// The count is a multiple of four. This goes over the run once for each row of taps,
// because the CPU can only overlap chains of arithmetic that are short.
template <int Channels, int Across, int Down>
void blend(uint8_t* dst, const Taps& given) {
  constexpr int kPixel = Channels == 1 ? 1 : 4;
  const Taps run = given;  // a copy that the stores cannot change
  const int groups = run.count / 4;
  Doubles rows[kWarpRun / 4][Channels][Down];
  for (int row = 0; row < Down; ++row) {
    const uint8_t* first = run.data + row * run.stride;
    for (int group = 0; group < groups; ++group) {
      __m256i taps[2];
      for (int part = 0; 8 * part < Across * kPixel; ++part)
        taps[part] = load_taps<Channels>(first + 8 * part, run.offsets + 4 * group);
      const Doubles across{_mm256_load_pd(run.across + 4 * group)};
      rows[group][0][row] = blend_across<Channels, Across, 0>(taps, across);
      if constexpr (Channels == 3) {
        rows[group][1][row] = blend_across<Channels, Across, 1>(taps, across);
        rows[group][2][row] = blend_across<Channels, Across, 2>(taps, across);
      }
    }
  }
  const __m128i interleave = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  for (int group = 0; group < groups; ++group) {
    const Doubles down{_mm256_load_pd(run.down + 4 * group)};
    const auto channel = [&](int i) {
      return _mm256_cvttpd_epi32(between_rounded<Down>(rows[group][i % Channels], down).lanes);
    };
    const __m128i red = channel(0), green = channel(1), blue = channel(2);
    __m128i pixels = _mm_packus_epi16(_mm_packs_epi32(red, green), _mm_packs_epi32(blue, blue));
    if (Channels == 3) pixels = _mm_shuffle_epi8(pixels, interleave);
    std::memcpy(dst + 4 * group * kPixel, &pixels, 4 * kPixel);
  }
}
#else
inline void locate(AxisRun& run, int count, const double* xs, const double* depths,
                   const AxisMap& given) {
  const AxisMap map = given;
  bool blends = false;
  for (int i = 0; i < count; ++i) {
    double at = map.step * xs[i] + map.from_row + map.constant;
    if (depths) at /= depths[i];
    const bool inside = at >= 0 && at < map.length;
    at = inside ? at - map.centre : 0;
    const int32_t before = at < 0 ? -1 : static_cast<int32_t>(at);
    run.fractions[i] = at - before;
    run.pixels[i] = inside ? before : kOutside;
    blends |= at != before;
  }
  run.blends = blends;
}

// The taps are first gathered side by side, so that the compiler can vectorise the arithmetic.
template <int Channels, int Across, int Down>
void blend(uint8_t* __restrict dst, const Taps& given) {
  constexpr int kPixel = Channels == 1 ? 1 : 4;
  const Taps run = given;
  const int bytes = run.count * kPixel;
  uint8_t taps[Across][kWarpRun * kPixel];
  double across[kWarpRun * kPixel], down[kWarpRun * kPixel], rows[Down][kWarpRun * kPixel];
  for (int i = 0; i < run.count; ++i) {
    for (int byte = 0; byte < kPixel; ++byte) {
      across[i * kPixel + byte] = run.across[i];
      down[i * kPixel + byte] = run.down[i];
    }
  }
  for (int row = 0; row < Down; ++row) {
    for (int i = 0; i < run.count; ++i) {
      const uint8_t* first = run.data + row * run.stride + run.offsets[i];
      for (int tap = 0; tap < Across; ++tap)
        std::memcpy(&taps[tap][i * kPixel], first + tap * kPixel, kPixel);
    }
    for (int i = 0; i < bytes; ++i) {
      int values[Across];
      for (int tap = 0; tap < Across; ++tap) values[tap] = taps[tap][i];
      rows[row][i] = between<Across, double>(values[taps_before(Across)], values, across[i]);
    }
  }
  for (int i = 0; i < bytes; ++i) {
    double values[Down];
    for (int row = 0; row < Down; ++row) values[row] = rows[row][i];
    const int value = static_cast<int>(between_rounded<Down>(values, down[i]));
    dst[i] = static_cast<uint8_t>(value < 0 ? 0 : value > 255 ? 255 : value);
  }
}
#endif

// Writes the pixel at each offset as it is.
template <size_t Bytes>
void copy_located(uint8_t* dst, const Taps& given) {
  const Taps run = given;
  for (ptrdiff_t i = 0; i < run.count; i += 4) {
    for (ptrdiff_t at = i; at < i + 4; ++at)
      std::memcpy(dst + at * Bytes, run.data + run.offsets[at], Bytes);
  }
}

// A fraction of zero gives the tap at that centre exactly. So a shear or a translation along one
// axis needs only one row or column of its taps.
template <int Channels, int Count>
void blend_axes(uint8_t* dst, Taps& taps, bool across, bool down) {
  constexpr int kPixel = Channels == 1 ? 1 : 4;
  if (!across) taps.data += taps_before(Count) * kPixel;
  if (!down) taps.data += taps_before(Count) * taps.stride;
  if constexpr (Count > 1) {
    if (across && down) return blend<Channels, Count, Count>(dst, taps);
    if (across) return blend<Channels, Count, 1>(dst, taps);
    if (down) return blend<Channels, 1, Count>(dst, taps);
  }
  copy_located<kPixel>(dst, taps);
}

// Writes `count` pixels. The run is padded to a multiple of four, and read(to, begin, end) writes a
// part of it between such multiples. The pixels outside the image are then filled.
template <class Pixel, class Read>
void write_run(uint8_t* dst, const WarpSource& source, WarpRun<Pixel>& run, int count, Read read) {
  if (run.all_inside && count % 4 == 0) return read(dst, 0, count);
  const auto is_empty = [&](int at) {
    return !(run.inside[at] | run.inside[at + 1] | run.inside[at + 2] | run.inside[at + 3]);
  };
  int begin = 0, end = (count + 3) & -4;
  while (begin < end && is_empty(begin)) begin += 4;
  while (begin < end && is_empty(end - 4)) end -= 4;
  Pixel* found = run.found;
  if (begin < end) read(reinterpret_cast<uint8_t*>(found + begin), begin, end);
  const auto fill = load<Pixel>(reinterpret_cast<const char*>(source.fill));
  char* __restrict to = reinterpret_cast<char*>(dst);
  for (int i = 0; i < count; ++i) {
    const auto mask = static_cast<Pixel>(run.inside[i]);
    store(to + i * sizeof(Pixel), static_cast<Pixel>((found[i] & mask) | (fill & ~mask)));
  }
}

constexpr uint32_t wrapping(int32_t value) { return static_cast<uint32_t>(value); }

template <class Pixel>
void interpolate_as(const WarpResult& result, const WarpSource& source, const WarpMatrix& matrix,
                    int taps) {
  constexpr int kChannels = sizeof(Pixel) == 1 ? 1 : 3;
  constexpr uint32_t kPixel = sizeof(Pixel);
  const auto blend_part = taps == 1   ? blend_axes<kChannels, 1>
                          : taps == 2 ? blend_axes<kChannels, 2>
                                      : blend_axes<kChannels, 4>;
  const double *m = matrix.m, centre = taps == 1 ? 0 : 0.5;
  const uint32_t stride = wrapping(source.stride);
  const uint32_t origin = wrapping(source.top + taps_before(taps)) * stride +
                          wrapping(source.left + taps_before(taps)) * kPixel;
  double xs[kWarpRun], depths[kWarpRun];
  const double* divisors = matrix.has_perspective ? depths : nullptr;
  AxisRun cols{}, rows{};
  WarpRun<Pixel> run{};
  for (int32_t left = 0; left < result.width; left += kWarpRun) {
    const int count = result.width - left < kWarpRun ? result.width - left : kWarpRun;
    const int padded = (count + 3) & -4;  // by repeating the last pixel, whose taps are there
    for (int i = 0; i < padded; ++i) xs[i] = result.left + left + (i < count ? i : count - 1) + 0.5;
    for (int32_t row = 0; row < result.height; ++row) {
      const double y = result.top + row + 0.5;
      for (int i = 0; divisors && i < padded; ++i) depths[i] = m[6] * xs[i] + m[7] * y + 1;

      // Shears and translations have an axis that is the same in every row, or all along a row.
      if (divisors || row == 0 || m[1] != 0)
        locate(cols, padded, xs, divisors, {m[0], m[1] * y, m[2], 1.0 * source.width, centre});
      const int varying = divisors || m[3] != 0 ? padded : 4;
      locate(rows, varying, xs, divisors, {m[3], m[4] * y, m[5], 1.0 * source.height, centre});
      if (varying < padded) {
        const int32_t pixel = rows.pixels[0];
        const double fraction = rows.fractions[0];
        for (int i = 0; i < padded; ++i) rows.pixels[i] = pixel;
        for (int i = 0; rows.blends && i < padded; ++i) rows.fractions[i] = fraction;
      }

      int32_t all_inside = -1;
      for (int i = 0; i < padded; ++i) {
        const int32_t inside = -((cols.pixels[i] != kOutside) & (rows.pixels[i] != kOutside));
        const uint32_t at = wrapping(rows.pixels[i]) * stride + wrapping(cols.pixels[i]) * kPixel;
        run.offsets[i] = static_cast<int32_t>(at - origin) & inside;
        run.inside[i] = inside;
        all_inside &= inside;
      }
      run.all_inside = all_inside != 0;
      uint8_t* dst = result.data + (ptrdiff_t{row} * result.width + left) * kPixel;
      write_run<Pixel>(dst, source, run, count, [&](uint8_t* to, int begin, int end) {
        Taps part{source.data,
                  source.stride,
                  run.offsets + begin,
                  cols.fractions + begin,
                  rows.fractions + begin,
                  end - begin};
        blend_part(to, part, cols.blends, rows.blends);
      });
    }
  }
}

void interpolate(const WarpResult& result, const WarpSource& source, const WarpMatrix& matrix,
                 int taps) {
  (source.channels == 1 ? interpolate_as<uint8_t> : interpolate_as<uint32_t>)(result, source,
                                                                              matrix, taps);
}

template <class Pixel>
void pick_fixed_as(const WarpResult& result, const WarpSource& source, const FixedMatrix& matrix) {
  constexpr uint32_t kPixel = sizeof(Pixel);
  uint32_t m[6];
  for (int i = 0; i < 6; ++i) m[i] = wrapping(matrix.m[i]);
  // A negative position reads as 2^15 or more, and no positive one is as large.
  const int32_t width = source.width < 1 << 15 ? source.width : 1 << 15;
  const int32_t height = source.height < 1 << 15 ? source.height : 1 << 15;
  const uint32_t stride = wrapping(source.stride);
  const uint32_t origin = wrapping(source.top) * stride + wrapping(source.left) * kPixel;
  WarpRun<Pixel> run{};
  for (int32_t row = 0; row < result.height; ++row) {
    for (int32_t left = 0; left < result.width; left += kWarpRun) {
      const int count = result.width - left < kWarpRun ? result.width - left : kWarpRun;
      const uint32_t x = wrapping(result.left + left), y = wrapping(result.top + row);
      uint32_t u = m[0] * x + m[1] * y + m[2], v = m[3] * x + m[4] * y + m[5];
      int32_t all_inside = -1;
      for (int i = 0; i < count; ++i, u += m[0], v += m[3]) {
        const uint32_t col = u >> 16, line = v >> 16;
        const int32_t inside =
            -((static_cast<int32_t>(col) < width) & (static_cast<int32_t>(line) < height));
        run.offsets[i] = static_cast<int32_t>(line * stride + col * kPixel - origin) & inside;
        run.inside[i] = inside;
        all_inside &= inside;
      }
      for (int i = count; i % 4; ++i) run.offsets[i] = run.inside[i] = 0;
      run.all_inside = all_inside != 0;
      uint8_t* dst = result.data + (ptrdiff_t{row} * result.width + left) * kPixel;
      write_run<Pixel>(dst, source, run, count, [&](uint8_t* to, int begin, int end) {
        copy_located<kPixel>(to,
                             {source.data, 0, run.offsets + begin, nullptr, nullptr, end - begin});
      });
    }
  }
}

void pick_fixed(const WarpResult& result, const WarpSource& source, const FixedMatrix& matrix) {
  (source.channels == 1 ? pick_fixed_as<uint8_t> : pick_fixed_as<uint32_t>)(result, source, matrix);
}

constexpr WarpKernels kWarpKernels{interpolate, pick_fixed, kResizeKernels};

}  // namespace
}  // namespace fastcollate
