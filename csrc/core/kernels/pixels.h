// The inner loops of the image work. As in pack.h, everything has internal linkage.
#pragma once

#include "core/kernels/intrinsics.h"
#include "core/kernels/pack.h"

namespace fastcollate {
namespace {

// `Count` is a number of bytes, up to a cache line.
template <class Count>
void weigh_line(uint8_t* __restrict dst, const uint8_t* __restrict src, ptrdiff_t stride,
                Count count, const int32_t* __restrict weights, int32_t taps, int shift) {
  int32_t sums[kCacheLine];
  for (ptrdiff_t i = 0; i < count; ++i) sums[i] = 1 << (shift - 1);
  for (int32_t tap = 0; tap < taps; ++tap) {
    for (ptrdiff_t i = 0; i < count; ++i) sums[i] += src[tap * stride + i] * weights[tap];
  }
  for (ptrdiff_t i = 0; i < count; ++i) {
    const int32_t value = sums[i] >> shift;
    dst[i] = static_cast<uint8_t>(value < 0 ? 0 : value > 255 ? 255 : value);
  }
}

#ifdef __AVX2__
#ifdef __AVX512BW__
using Vector = __m512i;
#define MM(name) _mm512_##name
// The unmasked forms make GCC 12 warn of its own header.
Vector shifted_left(Vector x, unsigned bits) { return _mm512_maskz_slli_epi32(0xffff, x, bits); }
Vector shifted_right(Vector x, unsigned bits) { return _mm512_maskz_srai_epi32(0xffff, x, bits); }
#else
using Vector = __m256i;
#define MM(name) _mm256_##name
Vector shifted_left(Vector x, int bits) { return _mm256_slli_epi32(x, bits); }
Vector shifted_right(Vector x, int bits) { return _mm256_srai_epi32(x, bits); }
#endif

// Two taps at a time, by the 16-bit multiply-add. For that, a weight is cut into two 11-bit halves.
// Unpacking and packing both work within 128-bit lanes, so the bytes come back to their places.
void weigh_line(uint8_t* dst, const uint8_t* src, ptrdiff_t stride, Fixed<kCacheLine>,
                const int32_t* weights, int32_t taps, int shift) {
  const Vector zero = MM(set1_epi32)(0);
  const auto pair = [](int32_t first, int32_t second) {
    return MM(set1_epi32)((first & 0xffff) | second * 0x10000);
  };
  for (size_t at = 0; at < kCacheLine; at += sizeof(Vector)) {
    Vector high[4], low[4];
    for (int part = 0; part < 4; ++part) {
      high[part] = zero;
      low[part] = MM(set1_epi32)(1 << (shift - 1));
    }
    for (int32_t tap = 0; tap < taps; tap += 2) {
      const bool alone = tap + 1 == taps;
      const int32_t first = weights[tap], second = alone ? 0 : weights[tap + 1];
      const Vector highs = pair(first >> 11, second >> 11),
                   lows = pair(first & 2047, second & 2047);
      Vector one, other;
      std::memcpy(&one, src + tap * stride + at, sizeof one);
      std::memcpy(&other, src + (tap + !alone) * stride + at, sizeof other);
      const Vector halves[2] = {MM(unpacklo_epi8)(one, other), MM(unpackhi_epi8)(one, other)};
      for (int part = 0; part < 4; ++part) {
        const Vector pairs = part % 2 ? MM(unpackhi_epi8)(halves[part / 2], zero)
                                      : MM(unpacklo_epi8)(halves[part / 2], zero);
        high[part] = MM(add_epi32)(high[part], MM(madd_epi16)(pairs, highs));
        low[part] = MM(add_epi32)(low[part], MM(madd_epi16)(pairs, lows));
      }
    }
    for (int part = 0; part < 4; ++part) {
      const Vector sum = MM(add_epi32)(low[part], shifted_left(high[part], 11));
      low[part] = shifted_right(sum, shift);
    }
    const Vector bytes =
        MM(packus_epi16)(MM(packs_epi32)(low[0], low[1]), MM(packs_epi32)(low[2], low[3]));
    std::memcpy(dst + at, &bytes, sizeof bytes);
  }
}
#undef MM
#elif defined(FASTCOLLATE_NEON)
// The sums of a whole line stay in 16 registers, and saturating moves do the clamping.
void weigh_line(uint8_t* dst, const uint8_t* src, ptrdiff_t stride, Fixed<kCacheLine>,
                const int32_t* weights, int32_t taps, int shift) {
  constexpr int kParts = kCacheLine / 8;
  int32x4_t low[kParts], high[kParts];
  for (int part = 0; part < kParts; ++part) low[part] = high[part] = vdupq_n_s32(1 << (shift - 1));
  for (int32_t tap = 0; tap < taps; ++tap) {
    for (int part = 0; part < kParts; ++part) {
      const int16x8_t values =
          vreinterpretq_s16_u16(vmovl_u8(vld1_u8(src + tap * stride + 8 * part)));
      low[part] = vmlaq_n_s32(low[part], vmovl_s16(vget_low_s16(values)), weights[tap]);
      high[part] = vmlaq_n_s32(high[part], vmovl_high_s16(values), weights[tap]);
    }
  }
  const int32x4_t right = vdupq_n_s32(-shift);
  for (int part = 0; part < kParts; ++part) {
    const uint16x4_t first = vqmovun_s32(vshlq_s32(low[part], right));
    vst1_u8(dst + 8 * part, vqmovn_u16(vqmovun_high_s32(first, vshlq_s32(high[part], right))));
  }
}
#endif

void weigh(uint8_t* dst, const uint8_t* src, ptrdiff_t stride, size_t bytes, const Weights& given) {
  const Weights all = given;  // a copy that the stores cannot change
  for (size_t row = 0; row < all.count; ++row, dst += bytes) {
    const auto line = [&](size_t at, auto count) {
      weigh_line(dst + at, src + all.first[row] * stride + at, stride, count,
                 all.values + row * all.most_taps, all.taps[row], all.shift);
    };
    if (bytes < kCacheLine) {
      line(0, static_cast<ptrdiff_t>(bytes));
      continue;
    }
    for (size_t at = 0; at < bytes; at += kCacheLine) {  // the last may overlap the one before
      line(at + kCacheLine < bytes ? at : bytes - kCacheLine, Fixed<kCacheLine>{});
    }
  }
}

void transpose_four_words(uint8_t* dst, ptrdiff_t dst_stride, const uint8_t* src,
                          ptrdiff_t src_stride) {
#ifdef FASTCOLLATE_SSE2
  __m128i rows[4];
  for (int i = 0; i < 4; ++i) std::memcpy(&rows[i], src + i * src_stride, sizeof(__m128i));
  const __m128i a = _mm_unpacklo_epi32(rows[0], rows[1]), b = _mm_unpacklo_epi32(rows[2], rows[3]);
  const __m128i c = _mm_unpackhi_epi32(rows[0], rows[1]), d = _mm_unpackhi_epi32(rows[2], rows[3]);
  const __m128i cols[4] = {_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b),
                           _mm_unpacklo_epi64(c, d), _mm_unpackhi_epi64(c, d)};
  for (int i = 0; i < 4; ++i) std::memcpy(dst + i * dst_stride, &cols[i], sizeof(__m128i));
#elif defined(FASTCOLLATE_NEON)
  uint32x4_t rows[4];
  for (int i = 0; i < 4; ++i) rows[i] = vreinterpretq_u32_u8(vld1q_u8(src + i * src_stride));
  const uint32x4_t a = vzip1q_u32(rows[0], rows[2]), b = vzip1q_u32(rows[1], rows[3]);
  const uint32x4_t c = vzip2q_u32(rows[0], rows[2]), d = vzip2q_u32(rows[1], rows[3]);
  const uint32x4_t cols[4] = {vzip1q_u32(a, b), vzip2q_u32(a, b), vzip1q_u32(c, d),
                              vzip2q_u32(c, d)};
  for (int i = 0; i < 4; ++i) vst1q_u8(dst + i * dst_stride, vreinterpretq_u8_u32(cols[i]));
#else
  for (int col = 0; col < 4; ++col) {
    for (int row = 0; row < 4; ++row)
      std::memcpy(dst + col * dst_stride + 4 * row, src + row * src_stride + 4 * col, 4);
  }
#endif
}

// Interleaving the upper half of the rows with the lower half, four times over, transposes them.
void transpose_sixteen_bytes(uint8_t* dst, ptrdiff_t dst_stride, const uint8_t* src,
                             ptrdiff_t src_stride) {
#if defined(FASTCOLLATE_SSE2) || defined(FASTCOLLATE_NEON)
#ifdef FASTCOLLATE_SSE2
  __m128i rows[16], mixed[16];
  const auto low = [](__m128i a, __m128i b) { return _mm_unpacklo_epi8(a, b); };
  const auto high = [](__m128i a, __m128i b) { return _mm_unpackhi_epi8(a, b); };
#else
  uint8x16_t rows[16], mixed[16];
  const auto low = [](uint8x16_t a, uint8x16_t b) { return vzip1q_u8(a, b); };
  const auto high = [](uint8x16_t a, uint8x16_t b) { return vzip2q_u8(a, b); };
#endif
  const auto interleave = [&](auto& to, const auto& from) {
    for (int i = 0; i < 8; ++i) {
      to[2 * i] = low(from[i], from[i + 8]);
      to[2 * i + 1] = high(from[i], from[i + 8]);
    }
  };
  for (int i = 0; i < 16; ++i) std::memcpy(&rows[i], src + i * src_stride, 16);
  interleave(mixed, rows);
  interleave(rows, mixed);
  interleave(mixed, rows);
  interleave(rows, mixed);
  for (int i = 0; i < 16; ++i) std::memcpy(dst + i * dst_stride, &rows[i], 16);
#else
  for (int col = 0; col < 16; ++col) {
    for (int row = 0; row < 16; ++row) dst[col * dst_stride + row] = src[row * src_stride + col];
  }
#endif
}

void transpose(uint8_t* dst, ptrdiff_t dst_stride, const uint8_t* src, ptrdiff_t src_stride,
               size_t row_count, size_t col_count, size_t item) {
  const auto rows = static_cast<ptrdiff_t>(row_count), cols = static_cast<ptrdiff_t>(col_count);
  const auto one_by_one = [&](auto size) {
    for (ptrdiff_t row = 0; row < rows; ++row) {
      for (ptrdiff_t col = 0; col < cols; ++col) {
        std::memcpy(dst + col * dst_stride + row * size, src + row * src_stride + col * size, size);
      }
    }
  };
  // The last block along each axis may overlap the one before.
  const auto by_blocks = [&](auto size, ptrdiff_t side) {
    if (rows < side || cols < side) return one_by_one(size);
    for (ptrdiff_t band = 0; band < rows; band += 16) {
      for (ptrdiff_t next_col = 0; next_col < cols; next_col += side) {
        const ptrdiff_t col = next_col + side < cols ? next_col : cols - side;
        for (ptrdiff_t next = band; next < band + 16 && next < rows; next += side) {
          const ptrdiff_t row = next + side < rows ? next : rows - side;
          (size == 1 ? transpose_sixteen_bytes : transpose_four_words)(
              dst + col * dst_stride + row * size, dst_stride, src + row * src_stride + col * size,
              src_stride);
        }
      }
    }
  };
  if (item == 1) return by_blocks(Fixed<1>{}, 16);
  by_blocks(Fixed<4>{}, 4);
}

}  // namespace
}  // namespace fastcollate
