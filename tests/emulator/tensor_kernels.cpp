// The tensor-core kernels, compiled for the host.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "cuda/kernels/tensor_backward.cu"
#include "cuda/kernels/tensor_forward.cu"
// NOLINTEND(bugprone-suspicious-include)
