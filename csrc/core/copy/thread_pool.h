// The copy threads: started on first need, shared by all callers, abandoned in a forked child.
#pragma once

#include <cstddef>
#include <functional>

namespace fastcollate {

// Calls `body(i)` exactly once for each i below `count`, on at most `threads` threads, of which the
// caller is one. Whatever the calls wrote is visible on return. `body` must not throw.
// If helpers are busy, slow to wake or cannot be started, the caller does their share.
void parallel_for(size_t count, int threads, const std::function<void(size_t)>& body);

}  // namespace fastcollate
