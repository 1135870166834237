// Compiles a mask into a plan on a GPU, without waiting for it.
#pragma once

#include "mask/planner.h"

namespace maskwise::detail::gpu {

/// As the host's `make_plan`, for a request whose runtime has a GPU. A host's plan is copied there.
Plan make_plan(const MaskOrPlan& mask, const PlanRequest& request);

}  // namespace maskwise::detail::gpu
