// The CUDA back end. A problem's plan is on the runtime's GPU.
#pragma once

#include <maskwise/runtime.h>

#include <string>

#include "plan/problem.h"
#include "plan/workload.h"

namespace maskwise::detail::gpu {

void forward(const Problem& problem, const ForwardTensors& tensors, const Gpu& gpu);
void backward(const Problem& problem, const BackwardTensors& tensors, const Gpu& gpu);

/// Such as "cuda sm_90 tensor-core". Which paths it takes is known only on the device.
std::string kernel_family(const Problem& problem, const Gpu& gpu);

// These wait for the device.

/// The pairs that a GPU's plan shows, as a host plan.
PlanData host_copy(const PlanData& plan);
/// The same with what it adds to the scores, but for the call's bias.
PlanData host_copy_with_biases(const PlanData& plan);
/// `shown` is the host's copy of the plan.
Survey survey(const Problem& problem, const PlanData& shown, const Gpu& gpu);

}  // namespace maskwise::detail::gpu
