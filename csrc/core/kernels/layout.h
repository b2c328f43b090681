// The loops that bring an image into packed pixels, and write it out through a table. As in pack.h,
// everything has internal linkage.
#pragma once

#include "core/kernels/intrinsics.h"
#include "core/kernels/pack.h"

namespace fastcollate {
namespace {

void pack_pixels(uint8_t* __restrict dst, const uint8_t* __restrict src, ptrdiff_t pixel_stride,
                 ptrdiff_t channel_stride, size_t pixels, int channels) {
  const auto count = static_cast<ptrdiff_t>(pixels);
  const auto move = [&](auto between_pixels, auto between_channels) {
    for (ptrdiff_t i = 0; i < count; ++i) {
      for (ptrdiff_t c = 0; c < 3; ++c)
        dst[4 * i + c] = src[i * between_pixels + c * between_channels];
      dst[4 * i + 3] = 0;
    }
  };
  if (channels == 1) {
    for (ptrdiff_t i = 0; i < count; ++i) dst[i] = src[i * pixel_stride];
  } else if (pixel_stride == 3 && channel_stride == 1) {
    ptrdiff_t i = 0;  // these loads take in some of the pixels that follow
#ifdef __AVX2__
    const __m128i spread = _mm_setr_epi8(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0);
    for (__m128i four; i + 6 <= count; i += 4) {
      std::memcpy(&four, src + 3 * i, sizeof four);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(dst + 4 * i), _mm_shuffle_epi8(four, spread));
    }
#elif defined(FASTCOLLATE_NEON)
    for (; i + 16 <= count; i += 16) {
      const uint8x16x3_t rgb = vld3q_u8(src + 3 * i);
      const uint8x16x4_t padded = {{rgb.val[0], rgb.val[1], rgb.val[2], vdupq_n_u8(0)}};
      vst4q_u8(dst + 4 * i, padded);
    }
#endif
    for (; i + 1 < count; ++i) std::memcpy(dst + 4 * i, src + 3 * i, 4);
    std::memcpy(dst + 4 * (count - 1), src + 3 * (count - 1), 3);
  } else if (pixel_stride == 1) {
    move(Fixed<1>{}, channel_stride);
  } else {
    move(pixel_stride, channel_stride);
  }
}

template <class T>
void look_up_as(char* __restrict dst, size_t step, const Tile& tile, const char* __restrict table) {
  constexpr ptrdiff_t size = sizeof(T);
  const ptrdiff_t rows = tile.rows, cols = tile.cols, row_stride = tile.row_stride;
  const auto* __restrict src = reinterpret_cast<const uint8_t*>(tile.data);
  const auto move = [&](auto from, auto to) {
    for (ptrdiff_t r = 0; r < rows; ++r) {
      for (ptrdiff_t c = 0; c < cols; ++c) {
        store(dst + (r * cols + c) * to * size,
              load<T>(table + src[r * row_stride + c * from] * size));
      }
    }
  };
  move(tile.col_stride, static_cast<ptrdiff_t>(step));
}

#ifdef __AVX512BW__
// For rows of four-byte pixels, in either direction. The whole table lies in 16 registers.
void look_up_words(char* dst, const Tile& tile, const char* table) {
  constexpr ptrdiff_t kLanes = 16;
  __m512i entries[16];
  std::memcpy(entries, table, sizeof entries);
  const __m512i backwards = _mm512_set_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const ptrdiff_t rows = tile.rows, cols = tile.cols, row_stride = tile.row_stride;
  const bool reversed = tile.col_stride < 0;
  const char* const src = tile.data;
  for (ptrdiff_t r = 0; r < rows; ++r) {
    for (ptrdiff_t next = 0; next < cols; next += kLanes) {
      const ptrdiff_t c = next + kLanes < cols ? next : cols - kLanes;
      const char* lowest = src + r * row_stride + 4 * (reversed ? 1 - c - kLanes : c);
      __m512i bytes = _mm512_maskz_loadu_epi8(0x1111111111111111, lowest);
      if (reversed) bytes = _mm512_maskz_permutexvar_epi32(0xffff, backwards, bytes);
      __m512i found[8];  // by the low five bits. Each of the other three halves these
      for (int i = 0; i < 8; ++i)
        found[i] = _mm512_permutex2var_epi32(entries[2 * i], bytes, entries[2 * i + 1]);
      for (int left = 4, bit = 32; left > 0; left /= 2, bit *= 2) {
        const __mmask16 set = _mm512_test_epi32_mask(bytes, _mm512_set1_epi32(bit));
        for (int i = 0; i < left; ++i)
          found[i] = _mm512_mask_blend_epi32(set, found[2 * i], found[2 * i + 1]);
      }
      _mm512_storeu_si512(dst + 4 * (r * cols + c), found[0]);
    }
  }
}
#endif

void look_up(char* dst, size_t step, const Tile& tile, const char* table, size_t item) {
#ifdef __AVX512BW__
  if (item == 4 && step == 1 && tile.cols >= 16 &&
      (tile.col_stride == 4 || tile.col_stride == -4)) {
    return look_up_words(dst, tile, table);
  }
#endif
  if (item == 1) return look_up_as<uint8_t>(dst, step, tile, table);
  if (item == 2) return look_up_as<uint16_t>(dst, step, tile, table);
  if (item == 4) return look_up_as<uint32_t>(dst, step, tile, table);
  look_up_as<uint64_t>(dst, step, tile, table);
}

}  // namespace
}  // namespace fastcollate
