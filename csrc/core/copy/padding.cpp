#include "core/copy/padding.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace fastcollate {

Padding::Padding(const std::vector<int64_t>& box, const char* value, size_t size, bool left)
    : box_(box.size()), size_(size), left_(left), box_bytes_(size) {
  for (size_t d = box.size(); d-- > 0;) {
    box_[d] = {box[d], 0, static_cast<int64_t>(box_bytes_)};
    box_bytes_ *= static_cast<size_t>(box[d]);
  }
  values_.resize(std::clamp(box_bytes_, size, kTileBytes));
  std::memcpy(values_.data(), value, size);
  for (size_t done = size; done < values_.size(); done *= 2) {
    std::memcpy(&values_[done], values_.data(), std::min(done, values_.size() - done));
  }
}

void Padding::add(Plan& plan, const char* src, size_t dst, const std::vector<Dim>& dims,
                  const Element& element) {
  const auto fits = [](const Dim& dim, const Dim& box) {
    return dim.size >= 0 && dim.size <= box.size;
  };
  if (!std::equal(dims.begin(), dims.end(), box_.begin(), box_.end(), fits)) {
    throw std::invalid_argument("the array does not fit the padded shape");
  }

  // The margin of dimension d spans the data in the dimensions before d, and the box in those
  // after.
  const auto add_margin = [&](size_t d, size_t at) {
    const auto bytes = static_cast<size_t>((box_[d].size - dims[d].size) * box_[d].dst_stride);
    if (d == 0 && bytes <= values_.size()) return plan.add_bytes(values_.data(), at, bytes);
    scratch_ = box_;
    for (size_t before = 0; before < d; ++before) scratch_[before].size = dims[before].size;
    scratch_[d].size -= dims[d].size;
    plan.add(values_.data(), at, scratch_, {size_});
  };
  for (size_t d = 0; left_ && d < dims.size(); ++d) {
    if (dims[d].size < box_[d].size) add_margin(d, dst);
    dst += static_cast<size_t>((box_[d].size - dims[d].size) * box_[d].dst_stride);
  }
  scratch_ = dims;
  for (size_t d = 0; d < dims.size(); ++d) scratch_[d].dst_stride = box_[d].dst_stride;
  plan.add(src, dst, scratch_, element);
  for (size_t d = dims.size(); !left_ && d-- > 0;) {
    if (dims[d].size < box_[d].size) {
      add_margin(d, dst + static_cast<size_t>(dims[d].size * box_[d].dst_stride));
    }
  }
}

}  // namespace fastcollate
