// All that kernels use of a GPU. Outside nvcc, the tests' emulator supplies a twin of each.
#pragma once

#ifndef __CUDACC__
#include "emulator/instructions.h"
#else

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "base/dtype.h"
#include "base/gpu/driver.h"

#define MASKWISE_DEVICE __device__ __forceinline__
#define MASKWISE_PRAGMA(text) _Pragma(#text)
#define MASKWISE_UNROLLED _Pragma("unroll")
#define MASKWISE_UNROLLED_BY(count) MASKWISE_PRAGMA(unroll count)

namespace maskwise::detail::gpu {

MASKWISE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
MASKWISE_DEVICE unsigned block_index() { return blockIdx.x; }

MASKWISE_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(128) std::byte memory[];
  return memory;
}

MASKWISE_DEVICE void sync_block() { __syncthreads(); }
/// A barrier that also tells whether the condition holds for any thread.
MASKWISE_DEVICE bool sync_block_any(bool condition) { return __syncthreads_or(condition) != 0; }
MASKWISE_DEVICE void sync_warp() { __syncwarp(); }

// All 32 lanes of a warp take part in these.
MASKWISE_DEVICE std::uint32_t ballot(bool condition) { return __ballot_sync(~0U, condition); }
template <class T>
MASKWISE_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}
/// The value of the lane whose number differs in the bits of `distance`.
template <class T>
MASKWISE_DEVICE T shuffle_across(T value, int distance) {
  return __shfl_xor_sync(~0U, value, distance);
}

template <class T>
MASKWISE_DEVICE void atomic_add(T* address, T value) {
  atomicAdd(address, value);
}

/// `address` is in global memory, and aligned to 8 bytes.
MASKWISE_DEVICE void atomic_add_two(float* address, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(address), float2{first, second});
#else
  atomicAdd(address, first);
  atomicAdd(address + 1, second);
#endif
}

/// Hides a value's origin from the compiler, which would otherwise compute all that follows from it
/// ahead of the main loop, and keep that in registers.
MASKWISE_DEVICE std::int64_t afresh(std::int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}
MASKWISE_DEVICE int thread_index_afresh() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

MASKWISE_DEVICE int count_bits(std::uint32_t word) { return __popc(word); }
/// `word` is not 0.
MASKWISE_DEVICE int lowest_bit(std::uint32_t word) { return __ffs(static_cast<int>(word)) - 1; }
MASKWISE_DEVICE int highest_bit(std::uint32_t word) { return 31 - __clz(static_cast<int>(word)); }

MASKWISE_DEVICE float quick_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Rounds two numbers to 16 bits each. The first goes into the low half.
template <class Half>
MASKWISE_DEVICE std::uint32_t pack(float first, float second) {
  std::uint32_t both;
  if constexpr (std::is_same_v<Half, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
  }
  return both;
}

MASKWISE_DEVICE std::uint32_t shared_address(int offset) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared_memory())) + offset;
}

/// Starts to copy `bytes` bytes, at most 16, to an offset in shared memory, and fills up to 16 with
/// zeros. Both ends are aligned to 16.
MASKWISE_DEVICE void start_copy(int to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}

/// Waits for this thread's copies. Other threads see them only after a barrier.
MASKWISE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Loads four 8 x 8 matrices of 16-bit numbers. Lane 8 m + r gives the offset of row r of matrix m.
/// Lane 4 r + t gets columns 2 t and 2 t + 1 of row r of each matrix, or of its transpose.
template <bool kTransposed>
MASKWISE_DEVICE void load_matrices(std::uint32_t (&to)[4], int offset) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(offset))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(offset))
                 : "memory");
  }
}

/// C[16 x 8] += A[16 x 16] B[16 x 8], on the tensor cores. Lane 4 g + t holds pairs of neighbours:
///   a[0] = A[g][2t]   a[1] = A[g + 8][2t]   a[2] = A[g][2t + 8]   a[3] = A[g + 8][2t + 8]
///   b0 = B[2t][g]     b1 = B[2t + 8][g]     upper = C[g][2t]      lower = C[g + 8][2t]
template <class Half>
MASKWISE_DEVICE void multiply_add(float* upper, float* lower, const std::uint32_t (&a)[4],
                                  std::uint32_t b0, std::uint32_t b1) {
#define MASKWISE_MMA(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Half, BFloat16>) {
    MASKWISE_MMA("bf16");
  } else {
    MASKWISE_MMA("f16");
  }
#undef MASKWISE_MMA
}

// Left to choose, the compiler spills registers to make room for one more thread block.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    run_kernel(const __grid_constant__ typename Kernel::Arguments arguments) {
  Kernel::run(arguments);
}

template <class Kernel>
void start_kernel(const Grid& grid, const typename Kernel::Arguments& arguments) {
  driver::launch(reinterpret_cast<const void*>(&run_kernel<Kernel>), grid, &arguments);
}

}  // namespace maskwise::detail::gpu

#endif
