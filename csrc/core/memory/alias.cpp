#include "core/memory/alias.h"

namespace fastcollate {

Alias::Alias(const MappedSlab& slab)
    : slab_{slab.file, platform::map_again(slab.data, SlabHeader::file_size(slab.capacity)),
            slab.capacity} {}

Alias::~Alias() {
  if (pid_ == platform::process_id()) platform::unmap(data(), SlabHeader::file_size(capacity()));
}

bool Alias::finished() const {
  const SlabHeader& header = slab_.header();
  return header.closed || header.retired || !platform::is_open(slab_.file);
}

}  // namespace fastcollate
