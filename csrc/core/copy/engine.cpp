#include "core/copy/engine.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/copy/thread_pool.h"
#include "core/kernels/dispatch.h"
#include "core/kernels/intrinsics.h"
#include "core/platform/platform.h"

namespace fastcollate {
namespace {

// With less work than this, a helper wakes up to find the copy finished.
constexpr size_t kBytesPerThread = size_t{128} << 10;
// Chunks are handed out one by one, so a thread that loses its core holds up little work.
constexpr size_t kSmallestChunk = size_t{64} << 10, kLargestChunk = size_t{1} << 20;
// A shorter run is mostly partial cache lines, and not worth a call of its own.
constexpr size_t kShortRun = 256;
// Scattered sources are asked for this many pieces ahead, to have several cache misses in flight.
constexpr size_t kLookAhead = 8;

constexpr size_t kShortBlock = 1024;

// The start of a run. The hardware follows on from there.
void prefetch(const char* data, size_t bytes, size_t most = 8 * kCacheLine) {
  const size_t span = std::min(bytes, most);
  for (size_t at = 0; at < span; at += kCacheLine) prefetch_line(data + at);
  prefetch_line(data + span - 1);
}

size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

// One thread's way to the output for the length of a chunk.
class Writer {
 public:
  explicit Writer(bool streaming) : streaming_(streaming) {}

  // Streaming stores are weakly ordered: fence before the chunk counts as done.
  ~Writer() {
    if (streaming_) kernels_.fence();
  }

  void copy(char* dst, const char* src, size_t bytes) const {
    if (streaming_ && bytes >= kShortRun) {
      kernels_.stream(dst, src, bytes);
    } else {
      std::memcpy(dst, src, bytes);
    }
  }

  // `offset` is from the start of the piece.
  void write_tile(char* piece, int64_t offset, int64_t dst_row_stride, Tile tile,
                  const Element& element) {
    char* const dst = piece + offset;
    const auto row_bytes = static_cast<int64_t>(tile.cols * tile.item);
    const bool rows_ready = tile.col_stride == static_cast<ptrdiff_t>(tile.item) &&
                            row_bytes >= static_cast<int64_t>(kCacheLine) && !element.swap_width;
    const bool gapless =
        tile.rows == 1 || dst_row_stride == static_cast<int64_t>(tile.cols * element.dst_size());
    if (!rows_ready) {
      if (gapless && !streaming_ && element.unchanged()) return kernels_.pack(dst, tile);
      kernels_.pack(stage_, tile);
      if (element.swap_width) kernels_.swap(stage_, tile.rows * row_bytes, element.swap_width);
      tile.data = stage_;
      tile.row_stride = row_bytes;
    }
    if (gapless && tile.row_stride == row_bytes) {
      tile.cols *= tile.rows;
      tile.rows = 1;
    }
    for (int64_t r = 0; r < static_cast<int64_t>(tile.rows); ++r) {
      const char* src = tile.data + r * tile.row_stride;
      if (element.conversion) {
        convert(piece, offset + r * dst_row_stride, src, tile.cols, *element.conversion);
      } else {
        copy(dst + r * dst_row_stride, src, tile.cols * tile.item);
      }
    }
  }

  // Rows [first, last), each shorter than a tile. Streamed a tile at a time, so in whole lines.
  template <size_t KnownBytes>
  void gather(char* output, const Gather& from, size_t first, size_t last) {
    const size_t bytes = KnownBytes ? KnownBytes : from.row_bytes;
    const size_t ahead = (KnownBytes ? 8 : 2) * kLookAhead;  // a lone number is one cache line
    const Conversion* how = from.conversion;
    for (size_t start = first, stop; start < last; start = stop) {
      stop = std::min(last, start + kTileBytes / bytes);
      char* dst = streaming_ || how ? stage_ : output + start * bytes;
      for (size_t i = start; i < stop; ++i, dst += bytes) {
        if (i + ahead < last) prefetch(from.row(i + ahead), KnownBytes ? 1 : bytes);
        std::memcpy(dst, from.row(i), bytes);
      }
      if (how) {
        const size_t count = (stop - start) * bytes / how->src_size;
        convert(output + start * from.dst_row_bytes(), 0, stage_, count, *how, kShortBlock);
      } else if (streaming_) {
        copy(output + start * bytes, stage_, (stop - start) * bytes);
      }
    }
  }

  // A source that is not in cache yet goes in short `block`s, whose loads overlap the stores of the
  // block before. `next` is the source that follows, and is at least as long: it is fetched ahead.
  void convert(char* piece, size_t offset, const char* src, size_t count, const Conversion& how,
               size_t block = sizeof converted_, const char* next = nullptr) {
    const size_t size = how.dst_size;
    if (!streaming_) return kernels_.convert(piece + offset, src, count, how, offset / size);
    for (size_t span; count > 0; count -= span, src += span * how.src_size, offset += span * size) {
      // Each block but the last ends on a cache line.
      const size_t past_line = reinterpret_cast<uintptr_t>(piece + offset) % kCacheLine;
      span = std::min(count, (block - past_line) / size);
      if (next)
        prefetch(std::exchange(next, next + span * how.src_size), span * how.src_size, SIZE_MAX);
      kernels_.convert(converted_, src, span, how, offset / size);
      copy(piece + offset, converted_, span * size);
    }
  }

 private:
  const Kernels& kernels_ = active_kernels();
  const bool streaming_;
  alignas(kCacheLine) char stage_[kTileBytes];
  alignas(kCacheLine) char converted_[kTileBytes / 4];
};

// Writes the piece's tiles that start within [begin, end) of its weight.
void write_tiles(Writer& writer, const Plan& plan, const Piece& piece, char* output, size_t begin,
                 size_t end) {
  const Tiling& tiling = plan.tilings()[piece.tiling];
  const Dim &rows = tiling.rows, &cols = tiling.cols;
  const int64_t row_tiles = tiling.row_tiles(), col_tiles = tiling.col_tiles();
  const size_t last = divide_up(end, tiling.tile_weight());
  for (size_t index = divide_up(begin, tiling.tile_weight()); index < last; ++index) {
    auto rest = static_cast<int64_t>(index);
    const int64_t col = rest % col_tiles * tiling.tile_cols;
    rest /= col_tiles;
    const int64_t row = rest % row_tiles * tiling.tile_rows;
    rest /= row_tiles;
    int64_t src = row * rows.src_stride + col * cols.src_stride;
    int64_t dst = row * rows.dst_stride + col * cols.dst_stride;
    for (size_t d = tiling.outer_count; d-- > 0;) {
      const Dim& dim = plan.outer_dims()[tiling.first_outer + d];
      src += rest % dim.size * dim.src_stride;
      dst += rest % dim.size * dim.dst_stride;
      rest /= dim.size;
    }
    const Tile tile{piece.src + src,
                    rows.src_stride,
                    cols.src_stride,
                    static_cast<size_t>(std::min(tiling.tile_rows, rows.size - row)),
                    static_cast<size_t>(std::min(tiling.tile_cols, cols.size - col)),
                    tiling.element.size};
    writer.write_tile(output + piece.dst, dst, rows.dst_stride, tile, tiling.element);
  }
}

void write_range(Writer& writer, const Plan& plan, char* output, size_t begin, size_t end) {
  const auto& pieces = plan.pieces();
  auto piece = std::partition_point(pieces.begin(), pieces.end(),
                                    [&](const Piece& p) { return p.end <= begin; });
  for (size_t start = piece == pieces.begin() ? 0 : piece[-1].end; start < end; ++piece) {
    const size_t from = std::max(begin, start) - start, to = std::min(end, piece->end) - start;
    if (piece->tiling == Piece::kFlat) {
      if (static_cast<size_t>(pieces.end() - piece) > kLookAhead) {
        const Piece& later = piece[kLookAhead];
        if (later.tiling == Piece::kFlat)
          prefetch(later.src, later.end - piece[kLookAhead - 1].end);
      }
      writer.copy(output + piece->dst + from, piece->src + from, to - from);
    } else {
      write_tiles(writer, plan, *piece, output, from, to);
    }
    start = piece->end;
  }
}

void write_range(Writer& writer, const Gather& gather, char* output, size_t begin, size_t end) {
  if (gather.row_bytes <= kTileBytes / 16) {
    const size_t first = divide_up(begin, gather.row_weight()),
                 last = divide_up(end, gather.row_weight());
    if (gather.row_bytes == 4) return writer.gather<4>(output, gather, first, last);
    if (gather.row_bytes == 8) return writer.gather<8>(output, gather, first, last);
    return writer.gather<0>(output, gather, first, last);
  }
  const size_t weight = gather.row_weight(), bytes = gather.dst_row_bytes();
  for (size_t row = begin / weight; row * weight < end; ++row) {
    if (row + 2 < gather.count) prefetch(gather.row(row + 2), gather.row_bytes);
    const size_t from = std::min(bytes, std::max(begin, row * weight) - row * weight),
                 to = std::min(bytes, end - row * weight);
    if (const Conversion* how = gather.conversion) {
      writer.convert(
          output + row * bytes, from, gather.row(row) + from / how->dst_size * how->src_size,
          (to - from) / how->dst_size, *how, kShortBlock,
          row + 1 < gather.count && gather.row_bytes <= kTileBytes ? gather.row(row + 1) : nullptr);
    } else {
      writer.copy(output + row * bytes + from, gather.row(row) + from, to - from);
    }
  }
}

template <class Work>
void split(const Work& work, char* output, CopyOptions options) {
  const size_t bytes = work.weight();
  if (bytes == 0) return;
  const size_t threads = std::min<size_t>(std::max(options.threads, 1), bytes / kBytesPerThread);
  if (threads <= 1) {
    Writer writer(options.streaming);
    return write_range(writer, work, output, 0, bytes);
  }
  const size_t share = bytes / (8 * threads) / kSmallestChunk * kSmallestChunk;
  const size_t chunk = std::clamp(share, kSmallestChunk, kLargestChunk);
  parallel_for(divide_up(bytes, chunk), static_cast<int>(threads), [&](size_t i) {
    Writer writer(options.streaming);
    write_range(writer, work, output, i * chunk, std::min(bytes, (i + 1) * chunk));
  });
}

// The samples, the batch in use and the batch being built all compete for the cache. A virtual
// machine sees the size of a cache that it shares with others, hence the cap.
const size_t kStreamingBytes = std::min(platform::cache_size() / 4, size_t{16} << 20);

}  // namespace

bool exceeds_cache(size_t batch_bytes) { return batch_bytes >= kStreamingBytes; }

void run(const Plan& plan, char* output, CopyOptions options) { split(plan, output, options); }
void run(const Gather& gather, char* output, CopyOptions options) {
  split(gather, output, options);
}

}  // namespace fastcollate
