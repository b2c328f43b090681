// The code of resize_kernels.h. As in pack.h, everything has internal linkage.
//
// A line is the 16 words that share a position along the resized axis. Each line of the source is
// widened once, into a ring that stays in the first-level cache. A tap then costs one multiply-add
// and one addition for eight bytes, and the unused byte of a colour pixel costs nothing.
#pragma once

#include <cstring>

#include "core/kernels/intrinsics.h"
#include "core/kernels/resize_kernels.h"

namespace fastcollate {
namespace {

#ifdef __AVX2__
constexpr int32_t kRingLines = kMostResizeTaps + 8;

// `Planes` is how many bytes of each word have a meaning.
template <int Planes>
struct WideLine {
  __m256i halves[2][Planes];
};

template <int Planes>
inline void widen(__m256i (&planes)[Planes], __m256i words) {
  for (int plane = 0; plane < Planes; ++plane) {
    const int first = 0x00808000 + plane * 0x01000001, step = 0x04000004;
    const __m256i both_ends = _mm256_broadcastsi128_si256(
        _mm_setr_epi32(first, first + step, first + 2 * step, first + 3 * step));
    planes[plane] =
        _mm256_xor_si256(_mm256_shuffle_epi8(words, both_ends), _mm256_set1_epi32(INT32_MIN));
  }
}

template <int Planes>
inline __m256i narrow(const __m256i (&sums)[Planes], __m256i shift) {
  const auto plane = [&](int i) { return _mm256_srav_epi32(sums[i], shift); };
  const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(plane(0), plane(1)),
                                            _mm256_packs_epi32(plane(2), plane(Planes - 1)));
  const __m128i interleave = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(interleave));
}

// Makes results `begin` to `end` of one strip. read(lines, at) widens `Group` lines from `at` on,
// and write(i, low, high) takes the words of result i.
template <int Planes, int Group, class Read, class Write>
inline void weigh_strip(const SplitWeights& given, size_t begin, size_t end, Read read,
                        Write write) {
  const SplitWeights all = given;  // a copy that the stores cannot change
  const __m256i shift = _mm256_set1_epi32(all.shift);
  const int32_t last = all.first[end - 1] + all.taps[end - 1];
  WideLine<Planes> ring[kRingLines];
  int32_t widened = all.first[begin], lap = widened;  // `lap` is the line that ring[0] stands for
  WideLine<Planes>* next = ring;
  for (size_t i = begin; i < end; ++i) {
    const int32_t first = all.first[i], taps = all.taps[i];
    if (first + taps > widened) {
      const int32_t ahead = first + taps + 16 < last ? first + taps + 16 : last;
      for (; widened < ahead && widened + Group <= first + kRingLines; widened += Group) {
        read(next, widened);
        next = next + Group == ring + kRingLines ? ring : next + Group;
      }
    }
    if (first - lap >= kRingLines) lap += kRingLines;
    const WideLine<Planes>* line = ring + (first - lap);
    const uint32_t* pairs = all.pairs + i * all.most_taps;
    __m256i sums[2][Planes];
    for (auto& half : sums) {
      for (__m256i& sum : half) sum = _mm256_set1_epi32(static_cast<int>(all.starts[i]));
    }
    const auto add = [&](const WideLine<Planes>& from, uint32_t pair) {
      const __m256i weight = _mm256_set1_epi32(static_cast<int>(pair));
      for (int half = 0; half < 2; ++half) {
        for (int plane = 0; plane < Planes; ++plane) {
          const __m256i product = _mm256_madd_epi16(from.halves[half][plane], weight);
          sums[half][plane] = _mm256_add_epi32(sums[half][plane], product);
        }
      }
    };
    if (first - lap + taps <= kRingLines) {
      int32_t tap = taps & 1;
      if (tap) add(line[0], pairs[0]);
      for (; tap < taps; tap += 2) {
        add(line[tap], pairs[tap]);
        add(line[tap + 1], pairs[tap + 1]);
      }
    } else {
      for (int32_t tap = 0; tap < taps; ++tap) {
        add(*line, pairs[tap]);
        if (++line == ring + kRingLines) line = ring;
      }
    }
    write(i, narrow(sums[0], shift), narrow(sums[1], shift));
  }
}

// Transposes four rows of four words, in each half of the vectors.
inline void transpose_halves(__m256i (&words)[4]) {
  const __m256i a = _mm256_unpacklo_epi32(words[0], words[1]);
  const __m256i b = _mm256_unpacklo_epi32(words[2], words[3]);
  const __m256i c = _mm256_unpackhi_epi32(words[0], words[1]);
  const __m256i d = _mm256_unpackhi_epi32(words[2], words[3]);
  words[0] = _mm256_unpacklo_epi64(a, b);
  words[1] = _mm256_unpackhi_epi64(a, b);
  words[2] = _mm256_unpacklo_epi64(c, d);
  words[3] = _mm256_unpackhi_epi64(c, d);
}

// Widens four columns of 16 rows.
inline void read_columns(WideLine<3>* lines, const uint8_t* src, ptrdiff_t stride) {
  for (int half = 0; half < 2; ++half, src += 4 * stride) {
    __m256i words[4];
    for (int row = 0; row < 4; ++row, src += stride) {
      words[row] = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(src + 4 * stride),
                                       reinterpret_cast<const __m128i*>(src));
    }
    transpose_halves(words);
    for (int col = 0; col < 4; ++col) widen(lines[col].halves[half], words[col]);
  }
}

// Writes four columns of 16 rows.
inline void write_columns(uint8_t* dst, ptrdiff_t stride, const __m256i (*columns)[2]) {
  for (int half = 0; half < 2; ++half, dst += 4 * stride) {
    __m256i words[4] = {columns[0][half], columns[1][half], columns[2][half], columns[3][half]};
    transpose_halves(words);
    for (int row = 0; row < 4; ++row, dst += stride) {
      _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(dst + 4 * stride),
                           reinterpret_cast<__m128i*>(dst), words[row]);
    }
  }
}

// Copies up to three words of each of 16 rows.
inline void copy_ends(uint8_t* dst, ptrdiff_t dst_stride, const uint8_t* src, ptrdiff_t src_stride,
                      ptrdiff_t bytes) {
  for (ptrdiff_t at = 0; at < bytes; at += 4) {
    for (ptrdiff_t row = 0; row < 16; ++row)
      std::memcpy(dst + row * dst_stride + at, src + row * src_stride + at, 4);
  }
}

void resize_across(uint8_t* dst, const Words& source, const SplitWeights& weights) {
  const ptrdiff_t stride = source.stride, bytes = static_cast<ptrdiff_t>(source.bytes);
  const size_t count = weights.count;
  const auto dst_stride = static_cast<ptrdiff_t>(4 * count);
  uint8_t ends[16 * kResizeLanes] = {};
  __m256i columns[4][2] = {};
  for (size_t next = 0; next < source.rows; next += kResizeLanes) {  // the last may overlap
    const auto row = static_cast<ptrdiff_t>(
        next + kResizeLanes < source.rows ? next : source.rows - kResizeLanes);
    const uint8_t* from = source.data + row * stride;
    uint8_t* to = dst + row * dst_stride;
    const auto read = [&](WideLine<3>* lines, ptrdiff_t col) {
      const bool whole = 4 * col + 16 <= bytes;
      if (!whole) copy_ends(ends, 16, from + 4 * col, stride, bytes - 4 * col);
      read_columns(lines, whole ? from + 4 * col : ends, whole ? stride : 16);
    };
    const auto write = [&](size_t col, __m256i low, __m256i high) {
      columns[col % 4][0] = low;
      columns[col % 4][1] = high;
      if (col % 4 == 3) write_columns(to + 4 * (col - 3), dst_stride, columns);
    };
    weigh_strip<3, 4>(weights, 0, count, read, write);
    if (count % 4) {
      write_columns(ends, 16, columns);
      copy_ends(to + count / 4 * 16, dst_stride, ends, 16, dst_stride % 16);
    }
  }
}

template <int Planes>
void resize_down_as(uint8_t* dst, const Words& source, const SplitWeights& weights) {
  constexpr size_t kLine = 4 * kResizeLanes;
  constexpr size_t kBand = 64;  // results, so that the next strip finds their rows in the cache
  const ptrdiff_t stride = source.stride;
  const size_t bytes = source.bytes;
  for (size_t begin = 0; begin < weights.count; begin += kBand) {
    const size_t end = begin + kBand < weights.count ? begin + kBand : weights.count;
    for (size_t next = 0; next < bytes; next += kLine) {  // the last may overlap
      const size_t at = next + kLine < bytes ? next : bytes - kLine;
      const auto read = [from = source.data + at, stride](WideLine<Planes>* line, ptrdiff_t row) {
        const auto* words = reinterpret_cast<const __m256i*>(from + row * stride);
        for (int half = 0; half < 2; ++half)
          widen(line->halves[half], _mm256_loadu_si256(words + half));
      };
      const auto write = [to = dst + at, bytes](size_t row, __m256i low, __m256i high) {
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + row * bytes), low);
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + row * bytes + 32), high);
      };
      weigh_strip<Planes, 1>(weights, begin, end, read, write);
    }
  }
}

void resize_down(uint8_t* dst, const Words& source, int channels, const SplitWeights& weights) {
  (channels == 1 ? resize_down_as<4> : resize_down_as<3>)(dst, source, weights);
}

constexpr ResizeKernels kResizeKernels{resize_across, resize_down};
#else
constexpr ResizeKernels kResizeKernels{nullptr, nullptr};
#endif

}  // namespace
}  // namespace fastcollate
