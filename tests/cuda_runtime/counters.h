// What the tests read and set. tests/helpers/stand_in.py mirrors both structs, field for field.
#pragma once

#include <cstdint>

#include "call.h"

namespace stand_in {

struct Counters {
  int64_t contexts[kDevices];  // 1 once the device has a context
  int64_t calls_off_main_thread;
  int64_t pinned_allocations;
  int64_t pinned_bytes;          // held now
  int64_t registrations;         // attempts, refused ones included
  int64_t registered_ranges;     // held now
  int64_t copies_from_pageable;  // these three count copies from the host to a device
  int64_t copies_from_pinned;
  int64_t copies_from_registered;
};

struct Switches {
  bool refuse_registration;
};

extern Counters counters asm("stand_in_counters");
extern Switches switches asm("stand_in_switches");

}  // namespace stand_in
