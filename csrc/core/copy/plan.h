// A copy plan: which source elements go where in one output buffer.
//
// Destinations are offsets, so a batch is checked and planned before any memory is taken for it.
// The pieces lie end to end on a scale of bytes, which lets the engine cut the work anywhere,
// also inside one huge sample.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/kernels/kernels.h"

namespace fastcollate {

// A tile passes through a buffer of this size, which stays in the first-level cache.
inline constexpr size_t kTileBytes = 16384;

struct Dim {
  int64_t size;
  int64_t src_stride, dst_stride;  // in bytes
};

// What happens to an element on its way.
struct Element {
  size_t size;                             // in the source: 1, 2, 4, 8 or 16 bytes
  size_t swap_width = 0;                   // if not 0, reverse each group of this many bytes
  const Conversion* conversion = nullptr;  // then apply this

  size_t dst_size() const { return conversion ? conversion->dst_size : size; }
  bool unchanged() const { return swap_width == 0 && !conversion; }
};

// How a strided piece is cut into tiles. Columns are adjacent in the destination.
struct Tiling {
  Element element;
  Dim rows, cols;
  int64_t tile_rows, tile_cols;
  size_t first_outer, outer_count;  // the other dimensions, in Plan::outer_dims()

  int64_t row_tiles() const { return (rows.size + tile_rows - 1) / tile_rows; }
  int64_t col_tiles() const { return (cols.size + tile_cols - 1) / tile_cols; }
  size_t tile_weight() const { return tile_rows * tile_cols * element.dst_size(); }
};

struct Piece {
  static constexpr size_t kFlat = SIZE_MAX;

  const char* src;
  size_t dst;     // offset in the output
  size_t end;     // on the plan's scale, where the next piece starts
  size_t tiling;  // index in Plan::tilings(), or kFlat for a run of bytes
};

// An address at that distance, which may lie in another array.
inline const char* moved(const char* data, int64_t bytes) {
  return reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(data) +
                                       static_cast<uintptr_t>(bytes));
}

// Rows picked by index, written end to end. It stands in for a plan of equal, flat
// pieces, which for short rows would take longer to build than to carry out.
struct Gather {
  const char* base;
  int64_t stride;  // in bytes, between the array's rows
  size_t row_bytes;
  const int64_t* indices;  // each leads to a whole row
  size_t count;
  const Conversion* conversion = nullptr;  // whose channels must start over with each row

  size_t dst_row_bytes() const {
    return conversion ? row_bytes / conversion->src_size * conversion->dst_size : row_bytes;
  }
  const char* row(size_t i) const { return moved(base, indices[i] * stride); }
  // Finding a row costs a cache miss, which takes about as long as copying several lines.
  size_t row_weight() const { return row_bytes ? std::max(dst_row_bytes(), 8 * kCacheLine) : 0; }
  size_t weight() const { return count * row_weight(); }
};

class Plan {
 public:
  void reserve(size_t pieces) { pieces_.reserve(pieces); }

  void add_bytes(const char* src, size_t dst, size_t bytes) {
    if (bytes) pieces_.push_back({src, dst, weight() + bytes, Piece::kFlat});
  }

  // Adds a strided array. `dims` runs from the largest destination stride to the smallest, and is
  // used as scratch space. Destinations must overlap neither each other nor any source.
  void add(const char* src, size_t dst, std::vector<Dim>& dims, const Element& element);

  // About the number of bytes that the plan writes.
  size_t weight() const { return pieces_.empty() ? 0 : pieces_.back().end; }

  const std::vector<Piece>& pieces() const { return pieces_; }
  const std::vector<Tiling>& tilings() const { return tilings_; }
  const std::vector<Dim>& outer_dims() const { return outer_dims_; }

 private:
  std::vector<Piece> pieces_;
  std::vector<Tiling> tilings_;
  std::vector<Dim> outer_dims_;
};

}  // namespace fastcollate
