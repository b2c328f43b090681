// The code of warp_kernels.h. As in pack.h, everything has internal linkage.
//
// Pillow interpolates in doubles and then truncates, so the last bit of a sum can decide a byte.
// Every rounded operation here is therefore Pillow's own, in Pillow's order.
//
// A row is made in runs: `locate` finds where each pixel of a run comes from, and `blend` or `copy`
// reads it.
#pragma once

#include "core/kernels/intrinsics.h"
#include "core/kernels/pack.h"
#include "core/kernels/resize.h"
#include "core/kernels/warp_kernels.h"

namespace fastcollate {
namespace {

constexpr int kWarpRun = 64;

// Where the pixels of a run come from. Those outside the image have the offset 0.
struct WarpRun {
  alignas(32) double across[kWarpRun], down[kWarpRun];  // from the centre before, in [0, 1]
  alignas(32) int32_t offsets[kWarpRun];                // of the first tap, in bytes
  alignas(32) int32_t inside[kWarpRun];                 // all ones, or zero
  bool blends_across, blends_down;  // false only if those fractions are all zero
};

// Interpolates between the middle two of `Taps` values. `base` is the first of those two. The
// others only enter by their differences, so they may all carry the same exact bias.
template <int Taps, class Real, class Value>
inline Real between(Real base, const Value* values, Real fraction) {
  if constexpr (Taps == 1) {
    return base;
  } else if constexpr (Taps == 2) {
    return base + (values[1] - values[0]) * fraction;
  } else {
    const Value fall = values[0] - values[1], cubic = (values[3] - values[2]) - fall;
    const Value linear = values[2] - values[0], square = fall - cubic;
    return base + fraction * (linear + fraction * (square + fraction * cubic));
  }
}

// The same for values that are not whole numbers, whose differences are rounded.
template <int Taps, class Real>
inline Real between_rounded(const Real* values, Real fraction) {
  if constexpr (Taps < 4) {
    return between<Taps>(values[0], values, fraction);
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

// This fills the run up to a multiple of four, with pixels that count as outside.
inline void locate(WarpRun& run, int count, int32_t col, int32_t row, const WarpSource& source,
                   const WarpMatrix& matrix, int taps) {
  const double *m = matrix.m, y = row + 0.5, pixel = source.channels == 1 ? 1 : 4;
  const Doubles m0 = four_of(m[0]), m1 = four_of(m[1] * y), m2 = four_of(m[2]);
  const Doubles m3 = four_of(m[3]), m4 = four_of(m[4] * y), m5 = four_of(m[5]);
  const Doubles m6 = four_of(m[6]), m7 = four_of(m[7] * y);
  const Doubles width = four_of(source.width), height = four_of(source.height);
  const Doubles centre = four_of(taps == 1 ? 0 : 0.5), stop = four_of(col + count);
  const Doubles stride = four_of(source.stride), pixel_bytes = four_of(pixel);
  const Doubles origin = four_of((source.left + taps_before(taps)) * pixel +
                                 1.0 * (source.top + taps_before(taps)) * source.stride);
  const bool has_perspective = matrix.has_perspective;
  const __m256d zero = _mm256_setzero_pd();
  __m256d any_across = zero, any_down = zero;
  Doubles x = four_of(col) + Doubles{_mm256_setr_pd(0.5, 1.5, 2.5, 3.5)};
  for (int i = 0; i < count; i += 4, x = x + four_of(4)) {
    Doubles u = m0 * x + m1 + m2, v = m3 * x + m4 + m5;
    if (has_perspective) {
      const Doubles depth = m6 * x + m7 + four_of(1);
      u = u / depth;
      v = v / depth;
    }
    const auto within = [&](Doubles at, Doubles length) {
      return _mm256_and_pd(_mm256_cmp_pd(at.lanes, zero, _CMP_GE_OQ),
                           _mm256_cmp_pd(at.lanes, length.lanes, _CMP_LT_OQ));
    };
    const __m256d inside = _mm256_and_pd(_mm256_and_pd(within(u, width), within(v, height)),
                                         _mm256_cmp_pd(x.lanes, stop.lanes, _CMP_LT_OQ));
    u = u - centre;
    v = v - centre;
    const Doubles left{_mm256_floor_pd(u.lanes)}, top{_mm256_floor_pd(v.lanes)};
    const __m256d across = _mm256_and_pd((u - left).lanes, inside);
    const __m256d down = _mm256_and_pd((v - top).lanes, inside);
    const Doubles offset = top * stride + (left * pixel_bytes - origin);
    _mm256_store_pd(run.across + i, across);
    _mm256_store_pd(run.down + i, down);
    _mm_store_si128(reinterpret_cast<__m128i*>(run.offsets + i),
                    _mm256_cvttpd_epi32(_mm256_and_pd(offset.lanes, inside)));
    _mm_store_si128(reinterpret_cast<__m128i*>(run.inside + i),
                    _mm256_cvttpd_epi32(_mm256_and_pd(four_of(-1).lanes, inside)));
    any_across = _mm256_or_pd(any_across, across);
    any_down = _mm256_or_pd(any_down, down);
  }
  run.blends_across = _mm256_movemask_pd(_mm256_cmp_pd(any_across, zero, _CMP_NEQ_UQ)) != 0;
  run.blends_down = _mm256_movemask_pd(_mm256_cmp_pd(any_down, zero, _CMP_NEQ_UQ)) != 0;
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

// Returns one channel of four pixels, before it is clamped.
template <int Channels, int Across, int Down, int Channel>
inline __m128i blend_channel(const __m256i (*taps)[2], Doubles across, Doubles down) {
  Doubles rows[Down];
  for (int row = 0; row < Down; ++row) {
    Doubles values[Across];
    for (int tap = 0; tap < Across; ++tap) {
      const int byte = Channels == 1 ? tap : 4 * tap + Channel;
      values[tap] = biased_byte<Channels>(taps[row][byte / 8], byte % 8);
    }
    rows[row] = between<Across>(values[taps_before(Across)] - four_of(kByteBias), values, across);
  }
  return _mm256_cvttpd_epi32(between_rounded<Down>(rows, down).lanes);
}

// This writes up to a multiple of four pixels.
template <int Channels, int Across, int Down>
void blend(uint8_t* dst, const uint8_t* src, const WarpSource& source, const WarpRun& run,
           int count) {
  constexpr int kPixel = Channels == 1 ? 1 : 4;
  const ptrdiff_t stride = source.stride;
  const __m128i fill = _mm_set1_epi32(load<int32_t>(reinterpret_cast<const char*>(source.fill)));
  const __m128i interleave = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  for (int i = 0; i < count; i += 4) {
    const __m128i inside = _mm_load_si128(reinterpret_cast<const __m128i*>(run.inside + i));
    __m128i pixels = fill;
    if (_mm_movemask_epi8(inside)) {
      __m256i taps[Down][2];
      for (int row = 0; row < Down; ++row) {
        for (int part = 0; 8 * part < Across * kPixel; ++part)
          taps[row][part] = load_taps<Channels>(src + row * stride + 8 * part, run.offsets + i);
      }
      const Doubles across{_mm256_load_pd(run.across + i)}, down{_mm256_load_pd(run.down + i)};
      const __m128i red = blend_channel<Channels, Across, Down, 0>(taps, across, down);
      __m128i green = red, blue = red;
      if constexpr (Channels == 3) {
        green = blend_channel<Channels, Across, Down, 1>(taps, across, down);
        blue = blend_channel<Channels, Across, Down, 2>(taps, across, down);
      }
      const __m128i planes =
          _mm_packus_epi16(_mm_packs_epi32(red, green), _mm_packs_epi32(blue, blue));
      pixels = _mm_blendv_epi8(fill, _mm_shuffle_epi8(planes, interleave), inside);
    }
    if (Channels == 1) pixels = _mm_shuffle_epi8(pixels, interleave);
    std::memcpy(dst + i * kPixel, &pixels, 4 * kPixel);
  }
}
#else
inline void locate(WarpRun& run, int count, int32_t col, int32_t row, const WarpSource& source,
                   const WarpMatrix& matrix, int taps) {
  const double *m = matrix.m, y = row + 0.5, centre = taps == 1 ? 0 : 0.5;
  const int pixel = source.channels == 1 ? 1 : 4, before = taps_before(taps);
  run.blends_across = run.blends_down = false;
  for (int i = 0; i < count; ++i) {
    const double x = col + i + 0.5;
    double u = m[0] * x + m[1] * y + m[2], v = m[3] * x + m[4] * y + m[5];
    if (matrix.has_perspective) {
      const double depth = m[6] * x + m[7] * y + 1;
      u /= depth;
      v /= depth;
    }
    run.offsets[i] = run.inside[i] = 0;
    if (!(u >= 0 && u < source.width && v >= 0 && v < source.height)) continue;
    u -= centre;
    v -= centre;
    const int32_t left = u < 0 ? -1 : static_cast<int32_t>(u);
    const int32_t top = v < 0 ? -1 : static_cast<int32_t>(v);
    run.across[i] = u - left;
    run.down[i] = v - top;
    run.offsets[i] =
        (top - before - source.top) * source.stride + (left - before - source.left) * pixel;
    run.inside[i] = -1;
    run.blends_across |= u != left;
    run.blends_down |= v != top;
  }
}

template <int Channels, int Across, int Down>
void blend(uint8_t* __restrict dst, const uint8_t* src, const WarpSource& source,
           const WarpRun& run, int count) {
  constexpr int kPixel = Channels == 1 ? 1 : 4;
  const ptrdiff_t stride = source.stride;
  for (int i = 0; i < count; ++i, dst += kPixel) {
    std::memcpy(dst, source.fill, kPixel);
    if (!run.inside[i]) continue;
    for (int channel = 0; channel < Channels; ++channel) {
      const uint8_t* first = src + run.offsets[i] + channel;
      double rows[Down];
      for (int row = 0; row < Down; ++row) {
        int values[Across];
        for (int tap = 0; tap < Across; ++tap) values[tap] = first[row * stride + tap * kPixel];
        rows[row] = between<Across, double>(values[taps_before(Across)], values, run.across[i]);
      }
      const int value = static_cast<int>(between_rounded<Down>(rows, run.down[i]));
      dst[channel] = static_cast<uint8_t>(value < 0 ? 0 : value > 255 ? 255 : value);
    }
  }
}
#endif

// Writes the pixel at each offset as it is.
template <class Pixel>
void copy_located(uint8_t* __restrict dst, const uint8_t* src, const WarpSource& source,
                  const WarpRun& run, int count) {
  const auto fill = load<Pixel>(reinterpret_cast<const char*>(source.fill));
  Pixel found[kWarpRun];
  for (int i = 0; i < count; ++i)
    found[i] = load<Pixel>(reinterpret_cast<const char*>(src + run.offsets[i]));
  for (int i = 0; i < count; ++i) {
    const auto pixel = static_cast<Pixel>((found[i] & run.inside[i]) | (fill & ~run.inside[i]));
    store(reinterpret_cast<char*>(dst) + i * sizeof(Pixel), pixel);
  }
}

// A fraction of zero gives the tap at that centre exactly. So a shear or a translation along one
// axis needs only one row or column of its taps.
template <int Channels, int Taps>
void blend_run(uint8_t* dst, const WarpSource& source, const WarpRun& run, int count) {
  const uint8_t* src = source.data;
  if (!run.blends_across) src += taps_before(Taps) * (Channels == 1 ? 1 : 4);
  if (!run.blends_down) src += taps_before(Taps) * source.stride;
  const auto copy = Channels == 1 ? copy_located<uint8_t> : copy_located<uint32_t>;
  if constexpr (Taps > 1) {
    if (run.blends_across && run.blends_down)
      return blend<Channels, Taps, Taps>(dst, src, source, run, count);
    if (run.blends_across) return blend<Channels, Taps, 1>(dst, src, source, run, count);
    if (run.blends_down) return blend<Channels, 1, Taps>(dst, src, source, run, count);
  }
  copy(dst, src, source, run, count);
}

// Calls write(dst, count, col, row) for each run of the result.
template <class Write>
void for_each_run(const WarpResult& result, int channels, Write write) {
  const int pixel = channels == 1 ? 1 : 4;
  uint8_t* dst = result.data;
  for (int32_t row = 0; row < result.height; ++row) {
    for (int32_t col = 0; col < result.width; col += kWarpRun) {
      const int count = result.width - col < kWarpRun ? result.width - col : kWarpRun;
      write(dst, count, result.left + col, result.top + row);
      dst += count * pixel;
    }
  }
}

void interpolate(const WarpResult& result, const WarpSource& source, const WarpMatrix& matrix,
                 int taps) {
  const bool grey = source.channels == 1;
  const auto write = taps == 1   ? (grey ? blend_run<1, 1> : blend_run<3, 1>)
                     : taps == 2 ? (grey ? blend_run<1, 2> : blend_run<3, 2>)
                                 : (grey ? blend_run<1, 4> : blend_run<3, 4>);
  WarpRun run;
  uint8_t spare[4 * kWarpRun];  // takes what `blend` writes beyond the end of a row
  for_each_run(result, source.channels, [&](uint8_t* dst, int count, int32_t col, int32_t row) {
    locate(run, count, col, row, source, matrix, taps);
    write(count % 4 ? spare : dst, source, run, count);
    if (count % 4) std::memcpy(dst, spare, static_cast<size_t>(grey ? count : 4 * count));
  });
}

void pick_fixed(const WarpResult& result, const WarpSource& source, const FixedMatrix& matrix) {
  const auto wrapping = [](int32_t value) { return static_cast<uint32_t>(value); };
  uint32_t m[6];
  for (int i = 0; i < 6; ++i) m[i] = wrapping(matrix.m[i]);
  // A negative position reads as 2^15 or more, and no positive one is as large.
  const int32_t width = source.width < 1 << 15 ? source.width : 1 << 15;
  const int32_t height = source.height < 1 << 15 ? source.height : 1 << 15;
  const uint32_t stride = wrapping(source.stride), shift = source.channels == 1 ? 0 : 2;
  const uint32_t origin = wrapping(source.top) * stride + (wrapping(source.left) << shift);
  const auto copy = source.channels == 1 ? copy_located<uint8_t> : copy_located<uint32_t>;
  WarpRun run;
  for_each_run(result, source.channels, [&](uint8_t* dst, int count, int32_t col, int32_t row) {
    uint32_t u = m[0] * wrapping(col) + m[1] * wrapping(row) + m[2];
    uint32_t v = m[3] * wrapping(col) + m[4] * wrapping(row) + m[5];
    for (int i = 0; i < count; ++i, u += m[0], v += m[3]) {
      const uint32_t left = u >> 16, top = v >> 16;
      run.inside[i] =
          -((static_cast<int32_t>(left) < width) & (static_cast<int32_t>(top) < height));
      run.offsets[i] =
          static_cast<int32_t>(top * stride + (left << shift) - origin) & run.inside[i];
    }
    copy(dst, source.data, source, run, count);
  });
}

constexpr WarpKernels kWarpKernels{interpolate, pick_fixed, kResizeKernels};

}  // namespace
}  // namespace fastcollate
