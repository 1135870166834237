// The kernels that use no tensor cores, compiled for the host.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "cuda/kernels/plain_backward.cu"
#include "cuda/kernels/plain_forward.cu"
#include "cuda/kernels/preparation.cu"
#include "cuda/kernels/row_passes.cu"
#include "cuda/kernels/splits.cu"
// NOLINTEND(bugprone-suspicious-include)
