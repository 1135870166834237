// Which kernels a problem gets, and the arguments that all of them take.
#pragma once

#include "cuda/kernels.h"
#include "plan/problem.h"

namespace maskwise::detail::gpu {

bool uses_tensor_cores(const Problem& problem);

/// The density of a block below which it goes to the row kernel; 0 if none does.
float sparse_below(const Problem& problem);

/// A tensor that the tensor-core kernels can copy from: itself, or else an aligned copy.
Tensor aligned(const Tensor& tensor, Stream& stream);

Call make_call(const Problem& problem, Stream& stream);

}  // namespace maskwise::detail::gpu
