#include "counters.h"

namespace stand_in {

Counters counters{};
Switches switches{};

}  // namespace stand_in
