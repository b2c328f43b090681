#include "core/copy/plan.h"

#include <algorithm>
#include <cstdlib>

namespace fastcollate {
namespace {

// Drops dimensions of size 1, and merges neighbours that step alike on both sides.
void coalesce(std::vector<Dim>& dims) {
  size_t kept = 0;
  for (const Dim dim : dims) {
    if (dim.size == 1) continue;
    if (kept && dims[kept - 1].src_stride == dim.size * dim.src_stride &&
        dims[kept - 1].dst_stride == dim.size * dim.dst_stride) {
      dims[kept - 1] = {dims[kept - 1].size * dim.size, dim.src_stride, dim.dst_stride};
    } else {
      dims[kept++] = dim;
    }
  }
  dims.resize(kept);
}

Dim take(std::vector<Dim>& dims, size_t index) {
  const Dim dim = dims[index];
  dims.erase(dims.begin() + static_cast<ptrdiff_t>(index));
  return dim;
}

// The dimension along which the source is densest, if that is denser than along the columns.
// Otherwise dims.size().
size_t transposed_dim(const std::vector<Dim>& dims, const Dim& cols) {
  size_t best = dims.size();
  int64_t smallest = std::abs(cols.src_stride);
  for (size_t d = 0; d < dims.size(); ++d) {
    const int64_t stride = std::abs(dims[d].src_stride);
    if (stride != 0 && stride < smallest) best = d, smallest = stride;
  }
  return best;
}

// Takes the rows and columns out of `dims`, and sizes the tiles.
Tiling choose_tiling(std::vector<Dim>& dims, const Element& element) {
  const auto size = static_cast<int64_t>(element.size);
  const auto dst_size = static_cast<int64_t>(element.dst_size());
  constexpr auto line = static_cast<int64_t>(kCacheLine);

  Tiling tiling{element, {1, 0, 0}, {1, size, dst_size}, 1, 1, 0, 0};
  if (!dims.empty() && dims.back().dst_stride == dst_size) {
    tiling.cols = take(dims, dims.size() - 1);
  }
  int64_t least_rows = 1;
  if (const size_t across = transposed_dim(dims, tiling.cols); across < dims.size()) {
    tiling.rows = take(dims, across);
    least_rows = std::min(tiling.rows.size, std::max<int64_t>(line / size, 16));
  } else if (!dims.empty()) {
    tiling.rows = take(dims, dims.size() - 1);
  }
  const int64_t capacity = static_cast<int64_t>(kTileBytes) / size;
  tiling.tile_cols = std::min(tiling.cols.size, capacity / least_rows / line * line);
  tiling.tile_rows = std::min(tiling.rows.size, capacity / tiling.tile_cols);
  return tiling;
}

}  // namespace

void Plan::add(const char* src, size_t dst, std::vector<Dim>& dims, const Element& element) {
  if (std::any_of(dims.begin(), dims.end(), [](const Dim& dim) { return dim.size == 0; })) return;
  coalesce(dims);
  if (element.unchanged()) {
    const auto size = static_cast<int64_t>(element.size);
    if (dims.empty()) return add_bytes(src, dst, element.size);
    if (dims.size() == 1 && dims[0].src_stride == size && dims[0].dst_stride == size) {
      return add_bytes(src, dst, static_cast<size_t>(dims[0].size * size));
    }
  }

  Tiling tiling = choose_tiling(dims, element);
  tiling.first_outer = outer_dims_.size();
  tiling.outer_count = dims.size();
  size_t tiles = tiling.row_tiles() * tiling.col_tiles();
  for (const Dim& dim : dims) tiles *= dim.size;
  outer_dims_.insert(outer_dims_.end(), dims.begin(), dims.end());
  tilings_.push_back(tiling);
  pieces_.push_back({src, dst, weight() + tiles * tiling.tile_weight(), tilings_.size() - 1});
}

}  // namespace fastcollate
