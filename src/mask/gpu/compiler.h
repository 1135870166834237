// Turns a mask expression into a GPU plan's formula.
#pragma once

#include <maskwise/plan.h>

#include "mask/gpu/kernels.h"
#include "mask/node.h"
#include "mask/planner.h"
#include "mask/terms.h"

namespace maskwise::detail::gpu {

struct Compiled {
  Structure structure{};
  Axes axes;                      // Along which the rules' rows differ.
  bool may_be_scattered = false;  // As in GpuPlan.
};

/// Fills `plan`'s formula and biases, and starts the kernels that read arrays. The tables of the
/// rules have no memory yet: the nth that has none belongs to the nth rule that is no anchor.
Compiled compile(const Mask& mask, const PlanRequest& request, Stream& stream, PlanView& plan);

}  // namespace maskwise::detail::gpu
