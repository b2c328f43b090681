// Carries out copy plans. Safe to call from any number of threads at once.
#pragma once

#include <cstddef>

#include "core/copy/plan.h"

namespace fastcollate {

struct CopyOptions {
  int threads = 1;         // at most; small copies use fewer
  bool streaming = false;  // write past the cache
};

// Whether a batch of this size is better written past the cache than through it.
bool exceeds_cache(size_t batch_bytes);

// On return, the output is complete and may be handed to any thread or process.
void run(const Plan& plan, char* output, CopyOptions options);
void run(const Gather& gather, char* output, CopyOptions options);

}  // namespace fastcollate
