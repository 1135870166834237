// Which kernels a problem gets, and the arguments that all of them take.
#pragma once

#include "cuda/kernels.h"
#include "plan/problem.h"

namespace maskwise::detail::gpu {

bool uses_tensor_cores(const Problem& problem, const Gpu& gpu);

/// The density of a block below which it goes to the row kernel; 0 if none does.
float sparse_below(const Problem& problem, const Gpu& gpu);

/// How many heads share a block of rows in the forward pass. See Call.
int packed_heads(const Problem& problem);

/// Between how many thread blocks the forward pass splits each row's keys.
int splits(const Problem& problem, const Gpu& gpu);

/// A tensor that the tensor-core kernels can copy from: itself, or else an aligned copy whose rows
/// are filled up with zeros.
Tensor aligned(const Tensor& tensor, Stream& stream);

Call make_call(const Problem& problem, const Gpu& gpu, Stream& stream);

}  // namespace maskwise::detail::gpu
