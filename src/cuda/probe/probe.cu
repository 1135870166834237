// Asks of nvcc, its host compiler and its runtime library what the kernels do.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "CUDAARCHS stands for a GPU older than sm_80, or is native on a machine with no GPU"
#endif

#include "base/gpu/kernel.h"

__global__ void kernel() {}

int main() { kernel<<<1, 1>>>(); }
