// Stands for the CUDA back end and planner in a build that has neither.
#include "base/error.h"
#include "cuda/backend.h"
#include "gpu_check.h"
#include "mask/gpu/planner.h"

// clang-tidy reads this file in builds with CUDA too, where CMake has no reason to give.
#ifndef MASKWISE_WHY_NO_CUDA
#define MASKWISE_WHY_NO_CUDA "they were left out"
#endif

namespace maskwise::detail::gpu {
namespace {

constexpr const char* kObstacle =
    "this build of maskwise has no CUDA kernels, because " MASKWISE_WHY_NO_CUDA
    ". With nvcc 12.0 or later on the PATH, build it again with MASKWISE_CUDA=ON in the "
    "environment: for Python, by pip install --force-reinstall --no-deps --no-cache-dir and its "
    "source.";

[[noreturn]] void refuse() {
  fail("attention: the inputs are on a GPU, but ", kObstacle, " Or move the inputs to the CPU.");
}

}  // namespace

void require_usable(const Gpu& /*gpu*/) { refuse(); }
Plan make_plan(const MaskOrPlan& /*mask*/, const PlanRequest& /*request*/) { refuse(); }
void forward(const Problem& /*problem*/, const ForwardTensors& /*tensors*/, const Gpu& /*gpu*/) {
  refuse();
}
void backward(const Problem& /*problem*/, const BackwardTensors& /*tensors*/, const Gpu& /*gpu*/) {
  refuse();
}
std::string kernel_family(const Problem& /*problem*/, const Gpu& /*gpu*/) { refuse(); }
PlanData host_copy(const PlanData& /*plan*/) { refuse(); }
PlanData host_copy_with_biases(const PlanData& /*plan*/) { refuse(); }
Survey survey(const Problem& /*problem*/, const PlanData& /*shown*/, const Gpu& /*gpu*/) {
  refuse();
}

}  // namespace maskwise::detail::gpu

namespace maskwise {

std::string_view cuda_architectures() { return ""; }
CudaVersions cuda_versions() { return {}; }
std::string gpu_obstacle(const Gpu& /*gpu*/) { return detail::gpu::kObstacle; }

}  // namespace maskwise
