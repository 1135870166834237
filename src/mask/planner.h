// Compiles a mask into a plan.
#pragma once

#include <maskwise/plan.h>

#include "base/tensor.h"
#include "plan/scanner.h"

namespace maskwise::detail {

struct PlanRequest {
  Shape shape;
  Tensor call_bias;  // Optional. Its very negative entries hide pairs, as a float mask's do.
  bool owns_biases;  // Copy float masks that are needed later, instead of pointing into them.
  const Runtime& runtime;
  const Scanner& scanner;
};

/// A plan is returned as it is unless there is a bias to add.
Plan make_plan(const MaskOrPlan& mask, const PlanRequest& request);

}  // namespace maskwise::detail
