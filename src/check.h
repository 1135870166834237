// Checks a call's arguments, and restates them as a back end wants them.
#pragma once

#include <maskwise/attention.h>

#include "plan/problem.h"

namespace maskwise::detail {

void check_shape(const Shape& shape);
void check_runtime(const Runtime& runtime);
/// Of a plan, its shape and device; of a mask, the device of its arrays, which may also be the
/// host.
void check_mask(const MaskOrPlan& mask, const Shape& shape, const Runtime& runtime);

/// That of a relative bias.
Tensor check_table(const std::optional<ConstView>& given, const Shape& shape);

/// The result has no plan yet, and the call's bias, if any, is its only one.
Problem check_inputs(const Inputs& inputs, const Options& options, const MaskOrPlan& mask);

ForwardTensors check_outputs(const Problem& problem, Layout layout, const Outputs& outputs);

BackwardTensors check_gradients(const Problem& problem, const Inputs& inputs, Layout layout,
                                const Upstream& upstream, const Gradients& gradients);

}  // namespace maskwise::detail
