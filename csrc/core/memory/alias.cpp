#include "core/memory/alias.h"

namespace fastcollate {

Alias::Alias(const SlabFileView& slab)
    : slab_{slab.address, platform::map_again(slab.address, slab.data, slab.bytes()), slab.capacity,
            slab.slabs} {}

Alias::~Alias() {
  if (pid_ == platform::process_id()) platform::unmap_shared(data(), slab_.bytes());
}

bool Alias::finished() const {
  const SlabHeader& header = slab_.header(0);
  return header.closed || header.retired || !platform::is_open(slab_.address);
}

}  // namespace fastcollate
