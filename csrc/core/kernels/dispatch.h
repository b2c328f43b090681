// Chooses among the builds of the kernels.
#pragma once

#include <string_view>
#include <vector>

#include "core/kernels/kernels.h"

namespace fastcollate {

// The builds that this CPU can run, best first. The portable one is always there.
std::vector<const Kernels*> supported_kernels();

const Kernels& active_kernels();

// For tests and comparisons. Throws std::invalid_argument unless the build is supported.
void use_kernels(std::string_view name);

}  // namespace fastcollate
