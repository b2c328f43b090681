// Shifts hues by way of Pillow's bytes of hue, saturation and value. As in pack.h, everything has
// internal linkage.
//
// Pillow works in floats and doubles. For every colour, its results are these exact ones, where
// `chroma` is the greatest channel less the least, and a hue of 255 is a full turn:
//
//   value       the greatest channel
//   saturation  floor(255 * chroma / value)
//   hue         0, 85 or 170 for the greatest channel, plus floor(42.5 * (next - previous) /
//   chroma),
//               but see `kRoundsBelow`
//
// And on the way back, where `offset` is twice the hue's distance from the nearest of yellow, cyan
// and magenta, which makes it 0 to 85:
//
//   least       value - round(value * saturation / 255)
//   middle      value - round(value * saturation * offset / (255 * 85))
#pragma once

#include "core/kernels/channels.h"

namespace fastcollate {
namespace {

// Where a hue is a whole number before it is rounded down, Pillow's floats may fall just short of
// it. Whether they do depends only on the hue. This repeats their roundings to find out.
constexpr bool rounds_below(int hue) {
  const int primary = (hue + 42) / 85, offset = 2 * (hue - 85 * primary);
  const double gap = static_cast<float>(85 - (offset < 0 ? -offset : offset)) / 85.0f;
  const auto sixths = static_cast<float>(2 * (primary % 3) + (offset < 0 ? gap - 1 : 1 - gap));
  const double turns = sixths / 6.0 + 1;
  return static_cast<float>(turns < 1 ? turns : turns - 1) * 255.0 < hue;
}

struct HueSet {
  uint8_t bits[32];  // Hue h is bit h / 32 of byte h % 32.
};

constexpr HueSet kRoundsBelow = [] {
  HueSet set{};
  for (int hue = 0; hue < 255; ++hue) {
    if (rounds_below(hue)) set.bits[hue % 32] |= static_cast<uint8_t>(1 << hue / 32);
  }
  return set;
}();

// A hue's fraction is a multiple of 1 / (2 * chroma), so nine bits tell whether it is zero.
constexpr int kHueFractionBits = 9;
constexpr int kMiddleDivisor = 255 * 85;

#ifdef __AVX2__
inline __m256i each_byte(int value) { return _mm256_set1_epi8(static_cast<char>(value)); }
inline __m256i each_short(int value) { return _mm256_set1_epi16(static_cast<short>(value)); }

// These compare unsigned bytes, and choose between bytes by such a comparison.
inline __m256i at_least(__m256i a, __m256i b) {
  return _mm256_cmpeq_epi8(_mm256_max_epu8(a, b), a);
}
inline __m256i choose(__m256i condition, __m256i yes, __m256i no) {
  return _mm256_blendv_epi8(no, yes, condition);
}

// Pairs the bytes of one half of two vectors. Packing both halves' results restores their order.
template <int Half>
__m256i pair_bytes(__m256i low, __m256i high) {
  return Half ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
}

// Returns the floats low + 65536 * high, for one half of the 16-bit numbers.
template <int Half>
__m256 pair_to_floats(__m256i low, __m256i high) {
  return _mm256_cvtepi32_ps(Half ? _mm256_unpackhi_epi16(low, high)
                                 : _mm256_unpacklo_epi16(low, high));
}

// Both have 16-bit numbers. The hue counts from the greatest channel's, and has a fraction.
struct Quotients {
  __m256i hue, saturation;
};

template <int Half>
Quotients divide(__m256i next, __m256i previous, __m256i chroma, __m256i value) {
  const __m256i zero = _mm256_setzero_si256(), one = each_byte(1);
  const __m256i lead =
      _mm256_maddubs_epi16(pair_bytes<Half>(next, previous), each_short(85 - 85 * 256));
  const __m256i spread = pair_bytes<Half>(zero, _mm256_max_epu8(chroma, one));
  const __m256i scaled = _mm256_mullo_epi16(pair_bytes<Half>(chroma, zero), each_short(255));
  const __m256i greatest = pair_bytes<Half>(_mm256_max_epu8(value, one), zero);
  const auto quarter = [&](auto part) {
    constexpr int kPart = decltype(part){};
    return Quotients{_mm256_cvtps_epi32(_mm256_div_ps(pair_to_floats<kPart>(zero, lead),
                                                      pair_to_floats<kPart>(spread, zero))),
                     _mm256_cvttps_epi32(_mm256_div_ps(pair_to_floats<kPart>(scaled, zero),
                                                       pair_to_floats<kPart>(greatest, zero)))};
  };
  const Quotients low = quarter(Fixed<0>{}), high = quarter(Fixed<1>{});
  return {_mm256_packs_epi32(low.hue, high.hue),
          _mm256_packs_epi32(low.saturation, high.saturation)};
}

// Returns all ones for each hue in `kRoundsBelow`.
inline __m256i rounding_below(__m256i hue) {
  static constexpr uint8_t kBits[16] = {1, 1, 2, 2, 4, 4, 8, 8, 16, 16, 32, 32, 64, 64, 128, 128};
  const __m256i low = _mm256_and_si256(hue, each_byte(15));
  const __m256i high = _mm256_and_si256(_mm256_srli_epi16(hue, 4), each_byte(15));
  const __m256i bits = choose(_mm256_slli_epi16(hue, 3),
                              _mm256_shuffle_epi8(load_twice(kRoundsBelow.bits + 16), low),
                              _mm256_shuffle_epi8(load_twice(kRoundsBelow.bits), low));
  const __m256i bit = _mm256_shuffle_epi8(load_twice(kBits), high);
  return _mm256_cmpeq_epi8(_mm256_and_si256(bits, bit), bit);
}

struct Hsv {
  __m256i hue, saturation, value;
};

inline Hsv to_hsv(const Channels& rgb) {
  const __m256i value = _mm256_max_epu8(rgb.red, _mm256_max_epu8(rgb.green, rgb.blue));
  const __m256i chroma =
      _mm256_sub_epi8(value, _mm256_min_epu8(rgb.red, _mm256_min_epu8(rgb.green, rgb.blue)));
  const __m256i is_red = _mm256_cmpeq_epi8(rgb.red, value);
  const __m256i is_green = _mm256_cmpeq_epi8(rgb.green, value);
  const auto by_greatest = [&](__m256i red, __m256i green, __m256i blue) {
    return choose(is_red, red, choose(is_green, green, blue));
  };
  const __m256i next = by_greatest(rgb.green, rgb.blue, rgb.red);
  const __m256i previous = by_greatest(rgb.blue, rgb.red, rgb.green);
  const Quotients low = divide<0>(next, previous, chroma, value);
  const Quotients high = divide<1>(next, previous, chroma, value);

  const __m256i change = _mm256_packs_epi16(_mm256_srai_epi16(low.hue, kHueFractionBits),
                                            _mm256_srai_epi16(high.hue, kHueFractionBits));
  const __m256i red_hue = _mm256_cmpgt_epi8(_mm256_setzero_si256(), change);  // 255 or 0
  const __m256i hue = _mm256_add_epi8(by_greatest(red_hue, each_byte(85), each_byte(170)), change);
  const __m256i fraction = each_short((1 << kHueFractionBits) - 1);
  const __m256i is_whole =
      _mm256_cmpeq_epi8(_mm256_packus_epi16(_mm256_and_si256(low.hue, fraction),
                                            _mm256_and_si256(high.hue, fraction)),
                        _mm256_setzero_si256());
  return {_mm256_add_epi8(hue, _mm256_and_si256(is_whole, rounding_below(hue))),
          _mm256_packus_epi16(low.saturation, high.saturation), value};
}

// How far two of the channels lie below the value, as 16-bit numbers.
struct Drops {
  __m256i least, middle;
};

template <int Half>
Drops find_drops(const Hsv& hsv, __m256i offsets) {
  const __m256i zero = _mm256_setzero_si256(), offset = pair_bytes<Half>(offsets, zero);
  const __m256i product =
      _mm256_mullo_epi16(pair_bytes<Half>(hsv.value, zero), pair_bytes<Half>(hsv.saturation, zero));
  // The middle's dividend has 23 bits. So its quotient is estimated, with 771 / 65536 for 1 / 85
  // and 257 / 65536 for 1 / 255, and then rounded by the remainder, which fits 16 bits.
  const __m256i estimate = _mm256_mulhi_epu16(
      _mm256_mulhi_epu16(product, _mm256_mullo_epi16(offset, each_short(771))), each_short(257));
  const __m256i remainder =
      _mm256_sub_epi16(_mm256_mullo_epi16(product, offset),
                       _mm256_mullo_epi16(estimate, each_short(kMiddleDivisor)));
  return {
      _mm256_mulhi_epu16(_mm256_add_epi16(product, each_short(128)), each_short(257)),
      _mm256_sub_epi16(estimate, _mm256_cmpgt_epi16(remainder, each_short(kMiddleDivisor / 2)))};
}

inline Channels to_rgb(const Hsv& hsv) {
  const __m256i past_green = at_least(hsv.hue, each_byte(85));
  const __m256i past_blue = at_least(hsv.hue, each_byte(170));
  const __m256i within =
      _mm256_sub_epi8(_mm256_sub_epi8(hsv.hue, _mm256_and_si256(past_green, each_byte(85))),
                      _mm256_and_si256(past_blue, each_byte(85)));
  const __m256i offset = _mm256_sub_epi8(_mm256_add_epi8(within, within), each_byte(85));
  const Drops low = find_drops<0>(hsv, _mm256_abs_epi8(offset));
  const Drops high = find_drops<1>(hsv, _mm256_abs_epi8(offset));
  const __m256i least = _mm256_sub_epi8(hsv.value, _mm256_packus_epi16(low.least, high.least));
  const __m256i middle = _mm256_sub_epi8(hsv.value, _mm256_packus_epi16(low.middle, high.middle));
  // The channels of the primaries behind and ahead of the hue. Only the offset's sign chooses.
  const __m256i behind = choose(offset, hsv.value, middle);
  const __m256i ahead = choose(offset, middle, hsv.value);
  const auto by_third = [&](__m256i first, __m256i second, __m256i third) {
    return choose(past_blue, third, choose(past_green, second, first));
  };
  return {by_third(behind, least, ahead), by_third(ahead, behind, least),
          by_third(least, ahead, behind)};
}

// Takes blocks of 32 pixels. Each direction has a loop of its own, since the processor overlaps the
// divisions of neighbouring blocks only if a loop is short.
void shift_blocks(uint8_t* pixels, size_t blocks, uint8_t shift) {
  constexpr size_t kAtOnce = 16;
  Hsv hsv[kAtOnce];
  for (size_t first = 0; first < blocks; first += kAtOnce) {
    const size_t count = blocks - first < kAtOnce ? blocks - first : kAtOnce;
    for (size_t i = 0; i < count; ++i) {
      hsv[i] = to_hsv(load_channels(pixels + 128 * (first + i)));
      hsv[i].hue = _mm256_add_epi8(hsv[i].hue, each_byte(shift));
    }
    for (size_t i = 0; i < count; ++i) store_channels(pixels + 128 * (first + i), to_rgb(hsv[i]));
  }
}

void shift_hue(uint8_t* pixels, size_t count, uint8_t shift) {
  shift_blocks(pixels, count / 32, shift);
  edit_blocks<128>(pixels + count / 32 * 128, count % 32 * 4,
                   [shift](uint8_t* block) { shift_blocks(block, 1, shift); });
}
#else
constexpr size_t kHueBlock = 64;

struct Hsv {
  uint8_t hue[kHueBlock], saturation[kHueBlock], value[kHueBlock];
};

inline void to_hsv(Hsv& __restrict hsv, const uint8_t* __restrict pixels) {
  uint8_t is_whole[kHueBlock];
  for (size_t i = 0; i < kHueBlock; ++i) {
    const uint8_t red = pixels[4 * i], green = pixels[4 * i + 1], blue = pixels[4 * i + 2];
    const uint8_t more = green > blue ? green : blue, less = green < blue ? green : blue;
    const uint8_t value = red > more ? red : more;
    const auto chroma = static_cast<uint8_t>(value - (red < less ? red : less));
    const uint8_t next = red == value ? green : green == value ? blue : red;
    const uint8_t previous = red == value ? blue : green == value ? red : green;
    const uint8_t primary = red == value ? (green < blue ? 255 : 0) : green == value ? 85 : 170;
    // Rounding towards zero keeps a fraction from becoming a whole number, on either side.
    const auto change = static_cast<int16_t>(static_cast<int32_t>(
        static_cast<float>(static_cast<int16_t>(next - previous)) * (85 << (kHueFractionBits - 1)) /
        static_cast<float>(static_cast<uint8_t>(chroma + !chroma))));
    is_whole[i] = !(change & ((1 << kHueFractionBits) - 1));
    hsv.hue[i] = static_cast<uint8_t>(primary + (change >> kHueFractionBits));
    hsv.saturation[i] = static_cast<uint8_t>(
        static_cast<int32_t>(static_cast<float>(chroma) * 255 /
                             static_cast<float>(static_cast<uint8_t>(value + !value))));
    hsv.value[i] = value;
  }
  for (size_t i = 0; i < kHueBlock; ++i) {
    const uint8_t hue = hsv.hue[i];
    hsv.hue[i] =
        static_cast<uint8_t>(hue - (kRoundsBelow.bits[hue % 32] >> hue / 32 & is_whole[i]));
  }
}

inline void to_rgb(uint8_t* __restrict pixels, const Hsv& __restrict hsv) {
  for (size_t i = 0; i < kHueBlock; ++i) {
    const uint8_t hue = hsv.hue[i], value = hsv.value[i];
    const bool past_green = hue >= 85, past_blue = hue >= 170;
    const auto within = static_cast<uint8_t>(hue - (past_green ? 85 : 0) - (past_blue ? 85 : 0));
    const auto offset = static_cast<uint8_t>(within < 43 ? 85 - 2 * within : 2 * within - 85);
    const auto product = static_cast<uint16_t>(value * hsv.saturation[i]);
    const auto least = static_cast<uint8_t>(value - static_cast<uint16_t>(product + 127) / 255);
    const auto middle = static_cast<uint8_t>(
        value - static_cast<uint32_t>(product * offset + kMiddleDivisor / 2) / kMiddleDivisor);
    // The channels of the primaries behind and ahead of the hue.
    const uint8_t behind = within < 43 ? value : middle, ahead = within < 43 ? middle : value;
    pixels[4 * i] = past_blue ? ahead : past_green ? least : behind;
    pixels[4 * i + 1] = past_blue ? least : past_green ? behind : ahead;
    pixels[4 * i + 2] = past_blue ? behind : past_green ? ahead : least;
    pixels[4 * i + 3] = 0;  // A loop that leaves gaps is not vectorised.
  }
}

void shift_hue(uint8_t* pixels, size_t count, uint8_t shift) {
  edit_blocks<4 * kHueBlock>(pixels, 4 * count, [shift](uint8_t* block) {
    Hsv hsv;
    to_hsv(hsv, block);
    for (uint8_t& hue : hsv.hue) hue = static_cast<uint8_t>(hue + shift);
    to_rgb(block, hsv);
  });
}
#endif

}  // namespace
}  // namespace fastcollate
