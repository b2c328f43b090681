// Takes packed colour pixels apart into a vector for each channel, and puts them together again.
// As in pack.h, everything has internal linkage.
#pragma once

#include "core/kernels/intrinsics.h"
#include "core/kernels/pack.h"

namespace fastcollate {
namespace {

#ifdef __AVX2__
inline __m256i load_vector(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

inline void store_vector(void* to, __m256i vector) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), vector);
}

// Returns 16 bytes in both halves of a vector, as a byte shuffle needs them.
inline __m256i load_twice(const void* from) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

// The channels of 32 pixels. The pixels are out of order, which `store_channels` undoes.
struct Channels {
  __m256i red, green, blue;
};

inline Channels load_channels(const uint8_t* pixels) {
  static constexpr uint8_t kByChannel[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const auto part = [&](int i) {
    return _mm256_shuffle_epi8(load_vector(pixels + 32 * i), load_twice(kByChannel));
  };
  const __m256i a = part(0), b = part(1), c = part(2), d = part(3);
  const __m256i first = _mm256_unpacklo_epi32(a, b), second = _mm256_unpacklo_epi32(c, d);
  return {_mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second),
          _mm256_unpacklo_epi64(_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d))};
}

inline void store_channels(uint8_t* pixels, const Channels& channels) {
  const auto store_half = [](uint8_t* to, __m256i red_green, __m256i blue) {
    store_vector(to, _mm256_unpacklo_epi16(red_green, blue));
    store_vector(to + 32, _mm256_unpackhi_epi16(red_green, blue));
  };
  store_half(pixels, _mm256_unpacklo_epi8(channels.red, channels.green),
             _mm256_unpacklo_epi8(channels.blue, channels.blue));
  store_half(pixels + 64, _mm256_unpackhi_epi8(channels.red, channels.green),
             _mm256_unpackhi_epi8(channels.blue, channels.blue));
}
#endif

// Calls `edit` on each block of `Bytes` bytes. A last, short block is edited in a padded copy.
template <size_t Bytes, class Edit>
void edit_blocks(uint8_t* data, size_t bytes, Edit edit) {
  const size_t rest = bytes % Bytes;
  uint8_t* const end = data + (bytes - rest);
  uint8_t padded[Bytes] = {};
  if (rest) std::memcpy(padded, end, rest);
  // One call serves both kinds of block, so that the compiler inlines it.
  for (size_t at = 0; at < bytes; at += Bytes) edit(data + at == end ? padded : data + at);
  if (rest) std::memcpy(end, padded, rest);
}

}  // namespace
}  // namespace fastcollate
