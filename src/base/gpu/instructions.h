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
/// A barrier that also tells whether the condition holds for any thread. Without the vote, the
/// compiler would take the lanes of a warp for parted from the first branch on the result.
MASKWISE_DEVICE bool sync_block_any(bool condition) {
  return __any_sync(~0U, __syncthreads_or(condition)) != 0;
}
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

/// A product that is rounded by itself, and never fused with a sum.
MASKWISE_DEVICE float times(float a, float b) { return __fmul_rn(a, b); }
MASKWISE_DEVICE double times(double a, double b) { return __dmul_rn(a, b); }

/// As many values as a word holds Elements, rounded to those. The first goes into the low bits.
template <class Element>
MASKWISE_DEVICE std::uint32_t word_of(const float* values) {
  std::uint32_t word = __float_as_uint(values[0]);
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
  } else if constexpr (std::is_same_v<Element, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
  }
  return word;
}

MASKWISE_DEVICE std::uint32_t shared_address(int offset) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared_memory())) + offset;
}

/// Starts to copy 16 bytes to an offset in shared memory. Both ends are aligned to 16. Unless the
/// source `is_inside` its array, it is not read, and zeros arrive.
MASKWISE_DEVICE void start_copy(int to, const void* from, bool is_inside) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
          shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(static_cast<int>(is_inside))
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

/// The nearest TF32 to a float's bits. The tensor cores would cut the rest off, which is biased.
MASKWISE_DEVICE std::uint32_t to_tf32(std::uint32_t word) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
  return word;
}

/// C[16 x 8] += A B, on the tensor cores. A row of A and a column of B are 8 words: 16 numbers of
/// 16 bits, or 8 floats, which count as TF32. With words as columns of A and rows of B, lane
/// 4 g + t holds:
///   a[0] = A[g][t]   a[1] = A[g + 8][t]   a[2] = A[g][t + 4]      a[3] = A[g + 8][t + 4]
///   b0 = B[t][g]     b1 = B[t + 4][g]     upper = C[g][2t, 2t+1]  lower = C[g + 8][2t, 2t+1]
template <class Element>
MASKWISE_DEVICE void multiply_add(float* upper, float* lower, const std::uint32_t (&a)[4],
                                  std::uint32_t b0, std::uint32_t b1) {
#define MASKWISE_MMA(shape, type, of)                                                     \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                    \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])           \
               : "r"(of(a[0])), "r"(of(a[1])), "r"(of(a[2])), "r"(of(a[3])), "r"(of(b0)), \
                 "r"(of(b1)))
  if constexpr (std::is_same_v<Element, BFloat16>) {
    MASKWISE_MMA("m16n8k16", "bf16", +);
  } else if constexpr (std::is_same_v<Element, Float16>) {
    MASKWISE_MMA("m16n8k16", "f16", +);
  } else {
    MASKWISE_MMA("m16n8k8", "tf32", to_tf32);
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
