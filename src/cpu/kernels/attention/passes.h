// Puts the kernels of one arithmetic into the table that the scheduler calls.
#pragma once

#include "cpu/kernels/attention/forward.h"
#include "cpu/kernels/attention/key_gradients.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// Each task makes a `Unit`, whose `arithmetic()` holds while it lives.
template <class Unit>
constexpr Passes passes_on(InstructionSet set, double multiply_add_cost) {
  using Arithmetic = decltype(Unit().arithmetic());
  using T = typename Arithmetic::Sum;
  return {.set = set,
          .vector_lanes = Vec<T>::kLanes,
          .panel_strips = Forward<Arithmetic>::kPanel / kStripRows,
          .multiply_add_cost = multiply_add_cost,
          .forward =
              [](const Problem& problem, const ForwardTensors& tensors, const ForwardTask& task) {
                Forward<Arithmetic>::run(problem, tensors, task, Unit().arithmetic());
              },
          .join_forward = Forward<Arithmetic>::join,
          .backward =
              [](const Problem& problem, const BackwardTensors& tensors, const BackwardTask& task) {
                run_backward(problem, tensors, task, Unit().arithmetic());
              },
          .join_backward = join_backward<T>};
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
