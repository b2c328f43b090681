// The box filters of which Pillow makes a Gaussian blur. As in pack.h, everything has internal
// linkage.
#pragma once

#include "core/kernels/channels.h"

namespace fastcollate {
namespace {

// Adjacent values of a line, whose arithmetic wraps around at 16 bits.
#ifdef __AVX2__
struct LineValues {
  static constexpr size_t kCount = 16;
  __m256i lanes;

  static LineValues at(const uint16_t* from) { return {load_vector(from)}; }
  void write(uint16_t* to) const { store_vector(to, lanes); }
  LineValues operator+(LineValues other) const { return {_mm256_add_epi16(lanes, other.lanes)}; }
  LineValues operator-(LineValues other) const { return {_mm256_sub_epi16(lanes, other.lanes)}; }
};

// Returns (sum * inner + ends * outer) / 2^24, rounded. It is worked out in 16-bit halves, of which
// a vector holds twice as many as it would whole products.
inline LineValues weigh_box(LineValues sum, LineValues ends, const BoxFilter& box) {
  const auto half = [](uint32_t bits) { return _mm256_set1_epi16(static_cast<short>(bits)); };
  const auto upper_half = [&](__m256i values, uint32_t weight) {
    return _mm256_add_epi16(_mm256_mullo_epi16(values, half(weight >> 16)),
                            _mm256_mulhi_epu16(values, half(weight)));
  };
  const __m256i first = _mm256_mullo_epi16(sum.lanes, half(box.inner));
  const __m256i second = _mm256_mullo_epi16(ends.lanes, half(box.outer));
  // This is -1 where adding the lower halves carries nothing, and otherwise 0.
  const __m256i carry_less_one =
      _mm256_cmpeq_epi16(_mm256_adds_epu16(first, second), _mm256_add_epi16(first, second));
  const __m256i upper =
      _mm256_add_epi16(upper_half(sum.lanes, box.inner), upper_half(ends.lanes, box.outer));
  return {
      _mm256_srli_epi16(_mm256_add_epi16(upper, _mm256_add_epi16(carry_less_one, half(129))), 8)};
}
#else
struct LineValues {
  static constexpr size_t kCount = 1;
  uint16_t value;

  static LineValues at(const uint16_t* from) { return {*from}; }
  void write(uint16_t* to) const { *to = value; }
  LineValues operator+(LineValues other) const {
    return {static_cast<uint16_t>(value + other.value)};
  }
  LineValues operator-(LineValues other) const {
    return {static_cast<uint16_t>(value - other.value)};
  }
};

inline LineValues weigh_box(LineValues sum, LineValues ends, const BoxFilter& box) {
  return {
      static_cast<uint16_t>((sum.value * box.inner + ends.value * box.outer + (1 << 23)) >> 24)};
}
#endif
static_assert(kBlurBlock % LineValues::kCount == 0);

void to_line(uint16_t* __restrict line, const uint8_t* __restrict pixels, size_t count,
             int channels) {
  size_t i = 0;
  if (channels == 1) {
    for (; i < count; ++i) line[i] = pixels[i];
    return;
  }
#ifdef __AVX2__
  static constexpr int8_t kWiden[32] = {0, -1, 1, -1, 2,  -1, 4,  -1, 5,  -1, 6,  -1,
                                        8, -1, 9, -1, 10, -1, 12, -1, 13, -1, 14, -1};
  for (; i + 4 <= count; i += 4) {  // Each store runs on by four values.
    store_vector(line + 3 * i,
                 _mm256_shuffle_epi8(load_twice(pixels + 4 * i), load_vector(kWiden)));
  }
#endif
  for (; i < count; ++i) {
    for (size_t c = 0; c < 3; ++c) line[3 * i + c] = pixels[4 * i + c];
  }
}

void from_line(uint8_t* __restrict pixels, const uint16_t* __restrict line, size_t count,
               int channels) {
  size_t i = 0;
  if (channels == 1) {
    for (; i < count; ++i) pixels[i] = static_cast<uint8_t>(line[i]);
    return;
  }
#ifdef __AVX2__
  static constexpr uint8_t kSpread[32] = {0, 1, 2, 0, 3, 4, 5, 0, 6,  7,  8,  0, 9,  10, 11, 0,
                                          4, 5, 6, 0, 7, 8, 9, 0, 10, 11, 12, 0, 13, 14, 15, 0};
  for (; i + 8 <= count; i += 8) {
    // One half gets values 0 to 15 of these 24, and the other gets values 8 to 23.
    const __m256i bytes =
        _mm256_packus_epi16(load_vector(line + 3 * i), load_vector(line + 3 * i + 8));
    store_vector(pixels + 4 * i, _mm256_shuffle_epi8(bytes, load_vector(kSpread)));
  }
#endif
  for (; i < count; ++i) {
    for (size_t c = 0; c < 3; ++c) pixels[4 * i + c] = static_cast<uint8_t>(line[3 * i + c]);
    pixels[4 * i + 3] = 0;  // A loop that leaves gaps is not vectorised.
  }
}

// Writes the sums of `length` values that lie `step` apart, from each of the first `count` on.
// Each pass doubles the length of the sums, and adds one more value if `length` has that bit.
inline void sum_runs(uint16_t* __restrict sums, const uint16_t* __restrict src, size_t count,
                     size_t step, size_t length) {
  size_t bit = 1;
  while (2 * bit <= length) bit *= 2;
  std::memcpy(sums, src, (count + (length - 1) * step) * sizeof(uint16_t));
  for (; bit > 1; bit /= 2) {
    const size_t done = length / bit, next = length / (bit / 2);
    const size_t needed = count + (length - next) * step;
    const uint16_t extra = next % 2 ? 0xffff : 0;
    const uint16_t* last = src + (next - 1) * step;
    for (size_t i = 0; i < needed; ++i) {
      sums[i] = static_cast<uint16_t>(sums[i] + sums[i + done * step] + (last[i] & extra));
    }
  }
}

void blur_across(uint16_t* __restrict dst, const uint16_t* __restrict src, size_t count,
                 int channels, BoxFilter box, uint16_t* scratch) {
  const auto step = static_cast<size_t>(channels);
  const size_t length = 2 * box.radius + 1;
  const uint16_t *inside = src + step, *after = inside + length * step;
  const auto filter = [&](auto sum_at) {
    for (size_t i = 0; i < count; i += LineValues::kCount) {
      weigh_box(sum_at(i), LineValues::at(src + i) + LineValues::at(after + i), box).write(dst + i);
    }
  };
  if (length == 3) {
    return filter([&](size_t i) {
      return LineValues::at(inside + i) + LineValues::at(inside + i + step) +
             LineValues::at(inside + i + 2 * step);
    });
  }
  if (length > 1) sum_runs(scratch, inside, count, step, length);
  filter([sums = length > 1 ? scratch : inside](size_t i) { return LineValues::at(sums + i); });
}

void blur_down(uint16_t* __restrict dst, uint16_t* __restrict sums, const uint16_t* leaving,
               const uint16_t* entering, const uint16_t* next, size_t count, BoxFilter box) {
  if (box.radius == 0) {
    for (size_t i = 0; i < count; i += LineValues::kCount) {
      weigh_box(LineValues::at(entering + i),
                LineValues::at(leaving + i) + LineValues::at(next + i), box)
          .write(dst + i);
    }
    return;
  }
  for (size_t i = 0; i < count; i += LineValues::kCount) {
    const auto left = LineValues::at(leaving + i);
    const auto sum = LineValues::at(sums + i) + LineValues::at(entering + i) - left;
    sum.write(sums + i);
    weigh_box(sum, left + LineValues::at(next + i), box).write(dst + i);
  }
}

}  // namespace
}  // namespace fastcollate
