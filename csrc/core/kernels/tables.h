// Tables from bytes to bytes, and the ranges that some are made from. As in pack.h, everything has
// internal linkage.
#pragma once

#include "core/kernels/channels.h"

namespace fastcollate {
namespace {

#ifdef __AVX2__
// A byte shuffle looks up 16 entries, and gives zero for a negative index. So a table is kept as
// rows of 16, each XORed with the row before it in its half. As the index falls by 16 for each row,
// the rows up to its own are found, and XORing them leaves its entry.
struct ByteTable {
  __m128i rows[16];

  explicit ByteTable(const uint8_t* entries) {
    std::memcpy(rows, entries, sizeof rows);
    for (int i = 15; i > 0; --i) {
      if (i != 8) rows[i] = _mm_xor_si128(rows[i], rows[i - 1]);
    }
  }

  __m256i operator[](__m256i bytes) const {
    __m256i index = _mm256_and_si256(bytes, _mm256_set1_epi8(127));
    __m256i low = _mm256_setzero_si256(), high = low;
    for (int i = 0; i < 8; ++i) {
      low = _mm256_xor_si256(low, _mm256_shuffle_epi8(load_twice(rows + i), index));
      high = _mm256_xor_si256(high, _mm256_shuffle_epi8(load_twice(rows + 8 + i), index));
      index = _mm256_subs_epi8(index, _mm256_set1_epi8(16));
    }
    return _mm256_blendv_epi8(low, high, bytes);
  }
};

void map_bytes(uint8_t* pixels, size_t count, int channels, const uint8_t* tables) {
  const ByteTable first(tables);
  if (channels == 1) {
    return edit_blocks<32>(pixels, count,
                           [&](uint8_t* block) { store_vector(block, first[load_vector(block)]); });
  }
  const ByteTable second(tables + 256), third(tables + 512);
  edit_blocks<128>(pixels, 4 * count, [&](uint8_t* block) {
    const Channels old = load_channels(block);
    store_channels(block, {first[old.red], second[old.green], third[old.blue]});
  });
}
#elif defined(FASTCOLLATE_NEON)
// One instruction looks up 64 entries, and leaves its result alone for an index beyond them.
uint8x16_t find_entries(const uint8_t* table, uint8x16_t bytes) {
  uint8x16_t found = vqtbl4q_u8(vld1q_u8_x4(table), bytes);
  for (int start = 64; start < 256; start += 64) {
    bytes = vsubq_u8(bytes, vdupq_n_u8(64));
    found = vqtbx4q_u8(found, vld1q_u8_x4(table + start), bytes);
  }
  return found;
}

void map_bytes(uint8_t* pixels, size_t count, int channels, const uint8_t* tables) {
  if (channels == 1) {
    return edit_blocks<16>(pixels, count, [&](uint8_t* block) {
      vst1q_u8(block, find_entries(tables, vld1q_u8(block)));
    });
  }
  edit_blocks<64>(pixels, 4 * count, [&](uint8_t* block) {
    uint8x16x4_t bytes = vld4q_u8(block);
    for (int c = 0; c < 3; ++c) bytes.val[c] = find_entries(tables + 256 * c, bytes.val[c]);
    vst4q_u8(block, bytes);
  });
}
#else
void map_bytes(uint8_t* __restrict pixels, size_t count, int channels,
               const uint8_t* __restrict tables) {
  if (channels == 1) {
    for (size_t i = 0; i < count; ++i) pixels[i] = tables[pixels[i]];
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    for (size_t c = 0; c < 3; ++c) pixels[4 * i + c] = tables[256 * c + pixels[4 * i + c]];
  }
}
#endif

void widen_ranges(const uint8_t* pixels, size_t count, int channels, uint8_t* least,
                  uint8_t* most) {
  constexpr size_t kLanes = 32;
  const size_t step = channels == 1 ? 1 : 4, bytes = count * step;
  uint8_t lows[kLanes], highs[kLanes];
  for (size_t i = 0; i < kLanes; ++i) lows[i] = 255, highs[i] = 0;
  const auto take = [&](const uint8_t* block, size_t length) {
    for (size_t i = 0; i < length; ++i) {
      lows[i] = block[i] < lows[i] ? block[i] : lows[i];
      highs[i] = block[i] > highs[i] ? block[i] : highs[i];
    }
  };
  size_t at = 0;
  for (; at + kLanes <= bytes; at += kLanes) take(pixels + at, kLanes);
  take(pixels + at, bytes - at);
  for (size_t c = 0; c < static_cast<size_t>(channels); ++c) {
    for (size_t i = c; i < kLanes; i += step) {
      least[c] = lows[i] < least[c] ? lows[i] : least[c];
      most[c] = highs[i] > most[c] ? highs[i] : most[c];
    }
  }
}

}  // namespace
}  // namespace fastcollate
