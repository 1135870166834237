// The CPU back end.
#pragma once

#include <maskwise/explain.h>
#include <maskwise/runtime.h>

#include "plan/problem.h"
#include "plan/scanner.h"
#include "plan/workload.h"

namespace maskwise::detail::cpu {

const Scanner& scanner(const Runtime& runtime);

/// Points the problem's table, if it has one, at a copy in the form that the kernels read.
[[nodiscard]] Buffer widen_table(Problem& problem);

void forward(const Problem& problem, const ForwardTensors& tensors, const Runtime& runtime);
void backward(const Problem& problem, const BackwardTensors& tensors, const Runtime& runtime);

Workload workload_of(const Problem& problem, const Runtime& runtime);
std::vector<Picture> draw(const Problem& problem, const Runtime& runtime);

}  // namespace maskwise::detail::cpu
