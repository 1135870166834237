// The entry points: each checks its arguments, plans the mask and calls the back end.
#include <maskwise/maskwise.h>
#include <maskwise/pairs.h>

#include "base/error.h"
#include "base/parallel.h"
#include "check.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "gpu_check.h"
#include "mask/gpu/planner.h"
#include "mask/planner.h"
#include "plan/expand.h"
#include "report/report.h"

namespace maskwise {
namespace {

using detail::Problem;

/// Says what the memory was for if `step` runs out of it.
template <class Step>
auto needing_memory(const char* purpose, const Shape& shape, const Step& step) {
  try {
    return step();
  } catch (const std::bad_alloc&) {
    throw detail::OutOfMemory(
        detail::text("attention: not enough memory for ", purpose,
                     " with (batch, heads, queries, keys) = ", detail::shape_text(shape), "."));
  }
}

Plan make_plan(const MaskOrPlan& mask, const Shape& shape, const detail::Tensor& call_bias,
               bool owns_biases, const Runtime& runtime) {
  detail::check_mask(mask, shape, runtime);
  if (runtime.gpu) detail::gpu::require_usable(*runtime.gpu);
  const detail::PlanRequest request{shape, call_bias, owns_biases, runtime,
                                    detail::cpu::scanner(runtime)};
  return needing_memory("the plan", shape, [&] {
    return runtime.gpu ? detail::gpu::make_plan(mask, request) : detail::make_plan(mask, request);
  });
}

/// The problem points into the result.
[[nodiscard]] Plan attach_plan(Problem& problem, const MaskOrPlan& mask, const Runtime& runtime,
                               bool is_backward = false) {
  const auto* given = std::get_if<Plan>(&mask);
  const bool bias_is_planned = is_backward && given != nullptr && given->data().covers_call_bias;
  const detail::Tensor bias =
      problem.biases.empty() || bias_is_planned ? detail::Tensor{} : problem.biases[0];
  Plan plan = make_plan(mask, problem.shape, bias, false, runtime);
  problem.plan = &plan.data();
  for (const detail::Bias& planned : plan.data().biases) {
    if (planned.listed) {
      problem.listed_biases.push_back(planned.listed.get());
    } else {
      problem.biases.push_back(planned.values);
    }
  }
  return plan;
}

void log(const char* pass, const Problem& problem, const Runtime& runtime) {
  if (!runtime.log) return;
  if (runtime.gpu) {
    detail::log_once(pass, problem, detail::gpu::kernel_family(problem, *runtime.gpu));
  } else {
    detail::log_once(pass, problem, detail::cpu::workload_of(problem, runtime));
  }
}

Explanation explanation_of(const Problem& problem, detail::Survey survey) {
  const detail::Workload& workload = survey.workload;
  return {workload.kernel,
          workload.visible,
          workload.tiled + workload.listed,
          detail::describe(problem, workload),
          problem.shape,
          std::move(survey.pictures)};
}

}  // namespace

void check(const Inputs& inputs, const Options& options, const MaskOrPlan& mask) {
  detail::check_inputs(inputs, options, mask);
}

Plan plan(const Mask& mask, const Shape& shape, const Runtime& runtime) {
  detail::check_shape(shape);
  detail::check_runtime(runtime);
  return make_plan(mask, shape, {}, true, runtime);
}

DenseMask to_dense(const Plan& plan, const Runtime& runtime) {
  const detail::Interruptible interruptible(runtime);
  return needing_memory("a dense mask", plan.shape(), [&] {
    const detail::PlanData& data = plan.data();
    return data.gpu ? detail::expand(detail::gpu::host_copy(data)) : detail::expand(data);
  });
}

Plan forward(const Inputs& inputs, const MaskOrPlan& mask, const Options& options,
             const Outputs& outputs) {
  Problem problem = detail::check_inputs(inputs, options, mask);
  const detail::ForwardTensors tensors = detail::check_outputs(problem, options.layout, outputs);
  Plan plan = attach_plan(problem, mask, options.runtime);
  log("forward", problem, options.runtime);
  const detail::Buffer table =
      options.runtime.gpu ? detail::Buffer() : detail::cpu::widen_table(problem);
  needing_memory("the forward pass", problem.shape, [&] {
    options.runtime.gpu ? detail::gpu::forward(problem, tensors, *options.runtime.gpu)
                        : detail::cpu::forward(problem, tensors, options.runtime);
  });
  return plan;
}

void backward(const Inputs& inputs, const MaskOrPlan& mask, const Options& options,
              const Upstream& upstream, const Gradients& gradients) {
  Problem problem = detail::check_inputs(inputs, options, mask);
  const detail::BackwardTensors tensors =
      detail::check_gradients(problem, inputs, options.layout, upstream, gradients);
  const Plan plan = attach_plan(problem, mask, options.runtime, true);
  log("backward", problem, options.runtime);
  const detail::Buffer table =
      options.runtime.gpu ? detail::Buffer() : detail::cpu::widen_table(problem);
  needing_memory("the backward pass", problem.shape, [&] {
    options.runtime.gpu ? detail::gpu::backward(problem, tensors, *options.runtime.gpu)
                        : detail::cpu::backward(problem, tensors, options.runtime);
  });
}

Plan detail::host_plan(const Inputs& inputs, const MaskOrPlan& mask, const Options& options) {
  Problem problem = check_inputs(inputs, options, mask);
  Plan plan = attach_plan(problem, mask, options.runtime, true);
  if (!plan.data().gpu) return plan;
  return Plan(std::make_shared<PlanData>(gpu::host_copy_with_biases(plan.data())));
}

Explanation explain(const Inputs& inputs, const MaskOrPlan& mask, const Options& options) {
  Problem problem = detail::check_inputs(inputs, options, mask);
  const Plan plan = attach_plan(problem, mask, options.runtime);
  return needing_memory("the schedule", problem.shape, [&] {
    const Runtime& runtime = options.runtime;
    if (!runtime.gpu) {
      return explanation_of(problem, {detail::cpu::workload_of(problem, runtime),
                                      detail::cpu::draw(problem, runtime)});
    }
    const detail::PlanData shown = detail::gpu::host_copy(plan.data());
    detail::Survey survey = detail::gpu::survey(problem, shown, *runtime.gpu);
    problem.plan = &shown;
    return explanation_of(problem, std::move(survey));
  });
}

}  // namespace maskwise
