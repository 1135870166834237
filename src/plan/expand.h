// Writes a plan out pair by pair.
#pragma once

#include "plan/plan_data.h"

namespace maskwise::detail {

DenseMask expand(const PlanData& plan);

}  // namespace maskwise::detail
