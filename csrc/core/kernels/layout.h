// The loops that bring an image into packed pixels, and write it out through a table. As in pack.h,
// everything has internal linkage.
#pragma once

#include "core/kernels/channels.h"

namespace fastcollate {
namespace {

#ifdef __AVX2__
// Packs eight pixels from the 16 bytes at either end of them, so that nothing beyond is read.
template <ptrdiff_t Stride>
void pack_eight(uint8_t* dst, const uint8_t* src) {
  // The offsets from `src` of the bytes that hold the first four pixels, and the last four.
  constexpr ptrdiff_t kFirst = Stride > 0 ? 0 : 3 - 16,
                      kLast = 7 * Stride + (Stride > 0 ? 3 - 16 : 0);
  const auto from = [](int pixel) {
    return static_cast<int>(pixel * Stride - (pixel < 4 ? kFirst : kLast)) * 0x010101 + 0x020100;
  };
  const __m256i bytes = _mm256_blend_epi32(load_twice(src + kFirst), load_twice(src + kLast), 0xf0);
  store_vector(
      dst, _mm256_shuffle_epi8(bytes, _mm256_setr_epi32(from(0), from(1), from(2), from(3), from(4),
                                                        from(5), from(6), from(7))));
}
#endif

// For pixels whose three channels are adjacent.
template <ptrdiff_t Stride>
void pack_interleaved(uint8_t* __restrict dst, const uint8_t* __restrict src, ptrdiff_t count) {
  ptrdiff_t i = 0;
#ifdef __AVX2__
  if (count >= 8) {
    for (; i + 8 < count; i += 8) pack_eight<Stride>(dst + 4 * i, src + Stride * i);
    return pack_eight<Stride>(dst + 4 * (count - 8), src + Stride * (count - 8));
  }
#elif defined(FASTCOLLATE_NEON)
  for (; Stride == 3 && i + 16 <= count; i += 16) {
    const uint8x16x3_t rgb = vld3q_u8(src + 3 * i);
    const uint8x16x4_t padded = {{rgb.val[0], rgb.val[1], rgb.val[2], vdupq_n_u8(0)}};
    vst4q_u8(dst + 4 * i, padded);
  }
#endif
  // Each pixel is moved as a word, but for the last in memory, which may have no byte after it.
  const ptrdiff_t last = Stride > 0 ? count - 1 : 0;
  for (i += Stride < 0; i < count - (Stride > 0); ++i)
    std::memcpy(dst + 4 * i, src + Stride * i, 4);
  std::memcpy(dst + 4 * last, src + Stride * last, 3);
}

void pack_pixels(uint8_t* __restrict dst, const uint8_t* __restrict src, ptrdiff_t pixel_stride,
                 ptrdiff_t channel_stride, size_t pixels, int channels) {
  const auto count = static_cast<ptrdiff_t>(pixels);
  if (channels == 3 && channel_stride == 1) {
    if (pixel_stride == 3) return pack_interleaved<3>(dst, src, count);
    if (pixel_stride == 4) return pack_interleaved<4>(dst, src, count);
    if (pixel_stride == -3) return pack_interleaved<-3>(dst, src, count);
    if (pixel_stride == -4) return pack_interleaved<-4>(dst, src, count);
  }
  const auto move = [&](auto between_pixels) {
    if (channels == 1) {
      for (ptrdiff_t i = 0; i < count; ++i) dst[i] = src[i * between_pixels];
      return;
    }
    for (ptrdiff_t i = 0; i < count; ++i) {
      for (ptrdiff_t c = 0; c < 3; ++c)
        dst[4 * i + c] = src[i * between_pixels + c * channel_stride];
      dst[4 * i + 3] = 0;
    }
  };
  if (pixel_stride == 1) return move(Fixed<1>{});
  if (pixel_stride == -1) return move(Fixed<-1>{});
  move(pixel_stride);
}

void split_pixels(uint8_t* __restrict red, uint8_t* __restrict green, uint8_t* __restrict blue,
                  const uint8_t* __restrict pixels, size_t count) {
  size_t i = 0;
#ifdef __AVX2__
  const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  for (; i + 32 <= count; i += 32) {
    const Channels channels = load_channels(pixels + 4 * i);
    store_vector(red + i, _mm256_permutevar8x32_epi32(channels.red, in_order));
    store_vector(green + i, _mm256_permutevar8x32_epi32(channels.green, in_order));
    store_vector(blue + i, _mm256_permutevar8x32_epi32(channels.blue, in_order));
  }
#endif
  for (; i < count; ++i) {
    red[i] = pixels[4 * i];
    green[i] = pixels[4 * i + 1];
    blue[i] = pixels[4 * i + 2];
  }
}

template <class T>
void look_up_as(char* __restrict dst, size_t step, const Tile& tile, const char* __restrict table) {
  constexpr ptrdiff_t size = sizeof(T);
  const ptrdiff_t rows = tile.rows, cols = tile.cols, row_stride = tile.row_stride;
  const auto* __restrict src = reinterpret_cast<const uint8_t*>(tile.data);
  const ptrdiff_t col_stride = tile.col_stride, to = static_cast<ptrdiff_t>(step) * size;
  const auto entry = [&](ptrdiff_t r, ptrdiff_t c) {
    return load<T>(table + src[r * row_stride + c * col_stride] * size);
  };
  // Scalar loads are faster than AVX2's gathers, and four adjacent results can share a store.
  const ptrdiff_t grouped = step == 1 ? cols / 4 * 4 : 0;
  for (ptrdiff_t r = 0; r < rows; ++r) {
    for (ptrdiff_t c = 0; c < grouped; c += 4) {
      const T four[4] = {entry(r, c), entry(r, c + 1), entry(r, c + 2), entry(r, c + 3)};
      std::memcpy(dst + (r * cols + c) * size, four, sizeof four);
    }
  }
  for (ptrdiff_t r = 0; r < rows; ++r) {
    for (ptrdiff_t c = grouped; c < cols; ++c) store(dst + (r * cols + c) * to, entry(r, c));
  }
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
