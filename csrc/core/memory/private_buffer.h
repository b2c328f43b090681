// Buffers that only this process sees.
#pragma once

#include <cstddef>
#include <memory>

#include "core/memory/buffer_pool.h"

namespace fastcollate {

// A BufferPool::Factory. Throws std::bad_alloc.
std::unique_ptr<Buffer> make_private_buffer(size_t capacity, int threads);

// Faults a fresh, page-aligned mapping in, on up to `threads` threads.
void prefault(char* data, size_t bytes, int threads);

}  // namespace fastcollate
