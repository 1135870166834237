// Orders backward tasks so that those adding to the same entries of a broadcast bias never race.
#pragma once

#include <functional>
#include <vector>

#include "cpu/kernels.h"

namespace maskwise::detail::cpu {

/// Calls `run` for every task, with its `bias_gradient` set, and leaves the total in `gradient`,
/// which is row-major and of the sum type.
void run_with_bias_gradient(const Problem& problem, const Tensor& gradient,
                            const std::vector<BackwardTask>& tasks, const Runtime& runtime,
                            const std::function<void(const BackwardTask&)>& run);

}  // namespace maskwise::detail::cpu
