// Marks a function that both the host and a GPU run. A constexpr function needs no mark.
#pragma once

#ifdef __CUDACC__
#define MASKWISE_HOST_DEVICE __host__ __device__
#else
#define MASKWISE_HOST_DEVICE
#endif
