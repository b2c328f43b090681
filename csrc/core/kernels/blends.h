// Grey levels, and the blends of an image with its grey or its smoothed copy, in Pillow's
// arithmetic. As in pack.h, everything has internal linkage.
#pragma once

#include "core/kernels/channels.h"

namespace fastcollate {
namespace {

// The weights of ITU-R 601, in units of 2^-16.
constexpr int32_t kRedWeight = 19595, kGreenWeight = 38470, kBlueWeight = 7471;

inline int32_t grey_level(const uint8_t* pixel) {
  return (pixel[0] * kRedWeight + pixel[1] * kGreenWeight + pixel[2] * kBlueWeight + 0x8000) >> 16;
}

#ifdef __AVX2__
// Takes eight pixels. Green is counted twice, since its weight does not fit a signed 16-bit number.
inline __m256i grey_levels(__m256i pixels) {
  static constexpr int8_t kGreen[16] = {1, -1, 1, -1, 5, -1, 5, -1, 9, -1, 9, -1, 13, -1, 13, -1};
  const __m256i red_blue = _mm256_madd_epi16(_mm256_and_si256(pixels, _mm256_set1_epi16(255)),
                                             _mm256_set1_epi32(kRedWeight | kBlueWeight << 16));
  const __m256i green = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, load_twice(kGreen)),
                                          _mm256_set1_epi16(kGreenWeight / 2));
  return _mm256_srli_epi32(
      _mm256_add_epi32(_mm256_add_epi32(red_blue, green), _mm256_set1_epi32(0x8000)), 16);
}

// Does what `blend` does to eight levels, but leaves the clamping to the caller's packing.
inline __m256i blend_levels(__m256i from, __m256i to, __m256 factor) {
  const __m256 change = _mm256_mul_ps(factor, _mm256_cvtepi32_ps(_mm256_sub_epi32(to, from)));
  return _mm256_cvttps_epi32(_mm256_add_ps(_mm256_cvtepi32_ps(from), change));
}
#endif

void to_grey(uint8_t* __restrict dst, const uint8_t* __restrict pixels, size_t count) {
  size_t i = 0;
#ifdef __AVX2__
  for (; i + 32 <= count; i += 32) {
    const auto part = [&](size_t at) { return grey_levels(load_vector(pixels + 4 * (i + at))); };
    const __m256i mixed = _mm256_packus_epi16(_mm256_packs_epi32(part(0), part(8)),
                                              _mm256_packs_epi32(part(16), part(24)));
    store_vector(dst + i,
                 _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
#endif
  for (; i < count; ++i) dst[i] = static_cast<uint8_t>(grey_level(pixels + 4 * i));
}

uint64_t sum_grey(const uint8_t* pixels, size_t count, int channels) {
  constexpr size_t kAtOnce = 256;  // whose sum fits 16 bits
  uint8_t converted[kAtOnce];
  uint64_t total = 0;
  for (size_t at = 0; at < count; at += kAtOnce) {
    const size_t length = count - at < kAtOnce ? count - at : kAtOnce;
    if (channels != 1) to_grey(converted, pixels + 4 * at, length);
    const uint8_t* levels = channels == 1 ? pixels + at : converted;
    uint16_t sum = 0;
    for (size_t i = 0; i < length; ++i) sum = static_cast<uint16_t>(sum + levels[i]);
    total += sum;
  }
  return total;
}

void saturate(uint8_t* pixels, size_t count, float factor) {
  size_t i = 0;
#ifdef __AVX2__
  static constexpr uint8_t kByPixel[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  for (; i + 8 <= count; i += 8) {
    const __m256i old = load_vector(pixels + 4 * i), grey = grey_levels(old);
    const auto channel = [&](int c) {
      const __m256i level = _mm256_and_si256(_mm256_srli_epi32(old, 8 * c), _mm256_set1_epi32(255));
      return blend_levels(grey, level, _mm256_set1_ps(factor));
    };
    const __m256i blue = channel(2);
    const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(channel(0), channel(1)),
                                              _mm256_packs_epi32(blue, blue));
    store_vector(pixels + 4 * i, _mm256_shuffle_epi8(bytes, load_twice(kByPixel)));
  }
#endif
  for (; i < count; ++i) {
    uint8_t* pixel = pixels + 4 * i;
    const int32_t grey = grey_level(pixel);
    for (int c = 0; c < 3; ++c) pixel[c] = blend(grey, pixel[c], factor);
    pixel[3] = 0;  // A loop that leaves gaps is not vectorised.
  }
}

// The smoothed value weighs a byte by 5/13 and each neighbour by 1/13. Pillow adds those up as
// floats, but a whole number of thirteenths is never near a half, so integers round the same way.
void sharpen(uint8_t* __restrict dst, const uint8_t* above, const uint8_t* row,
             const uint8_t* below, size_t bytes, ptrdiff_t step, float factor) {
  const auto count = static_cast<ptrdiff_t>(bytes);
#ifdef __AVX2__
  if (count >= 32) {
    const __m256i ones = _mm256_set1_epi8(1), low_half = _mm256_set1_epi32(0xffff);
    // Returns 16 results, from the pairs of bytes that `pair` makes of two vectors.
    const auto half = [&](ptrdiff_t at, auto pair) {
      const __m256i level = pair(load_vector(row + at), _mm256_setzero_si256());
      __m256i sum =
          _mm256_add_epi16(_mm256_mullo_epi16(level, _mm256_set1_epi16(5)), _mm256_set1_epi16(6));
      const auto add = [&](const uint8_t* one, const uint8_t* other) {
        sum = _mm256_add_epi16(
            sum, _mm256_maddubs_epi16(pair(load_vector(one + at), load_vector(other + at)), ones));
      };
      add(above - step, below - step);
      add(above, below);
      add(above + step, below + step);
      add(row - step, row + step);
      const __m256i smooth = _mm256_mulhi_epu16(sum, _mm256_set1_epi16(65536 / 13 + 1));
      const __m256i even = blend_levels(_mm256_and_si256(smooth, low_half),
                                        _mm256_and_si256(level, low_half), _mm256_set1_ps(factor));
      const __m256i odd = blend_levels(_mm256_srli_epi32(smooth, 16), _mm256_srli_epi32(level, 16),
                                       _mm256_set1_ps(factor));
      return _mm256_packs_epi32(even, odd);
    };
    static constexpr uint8_t kInOrder[16] = {0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15};
    for (ptrdiff_t next = 0; next < count; next += 32) {
      const ptrdiff_t at = next + 32 < count ? next : count - 32;  // The last block may overlap.
      const __m256i mixed = _mm256_packus_epi16(
          half(at, [](__m256i a, __m256i b) { return _mm256_unpacklo_epi8(a, b); }),
          half(at, [](__m256i a, __m256i b) { return _mm256_unpackhi_epi8(a, b); }));
      store_vector(dst + at, _mm256_shuffle_epi8(mixed, load_twice(kInOrder)));
    }
    return;
  }
#endif
  for (ptrdiff_t i = 0; i < count; ++i) {
    const auto column = [&](ptrdiff_t at) { return above[at] + row[at] + below[at]; };
    const auto sum =
        static_cast<uint16_t>(column(i - step) + column(i) + column(i + step) + 4 * row[i] + 6);
    dst[i] = blend(sum / 13, row[i], factor);
  }
}

}  // namespace
}  // namespace fastcollate
