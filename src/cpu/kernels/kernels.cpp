// Compiled once for each instruction set, each time into a namespace of its own.
#include "cpu/kernels.h"

#include "cpu/kernels/attention/passes.h"
#include "cpu/kernels/encoder/int8_linear.h"
#include "cpu/kernels/encoder/linear.h"
#include "cpu/kernels/scan.h"
#include "cpu/kernels/tiles/plain_operands.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {
namespace {

template <class T>
struct VectorUnit {
  static Plain<T> arithmetic() { return {}; }
};

double spin_fma(Index rounds) {
  using V = Vec<float>;
  // Read and written through volatile, so that the compiler can neither fold nor drop the loop.
  volatile float opaque = 0.5F;
  const V half(opaque);
  V sums[kAccumulators];
  for (V& sum : sums) sum = V(opaque);
  for (Index round = 0; round < rounds; ++round) {
    MASKWISE_UNROLL
    for (V& sum : sums) sum = fma(sum, half, half);
  }
  for (const V& sum : sums) opaque = sum_of(sum);
  return static_cast<double>(rounds * kAccumulators * V::kLanes * 2);
}

}  // namespace

constinit const Kernels kKernels = {.for_float = passes_on<VectorUnit<float>>(kSet, 1),
                                    .for_double = passes_on<VectorUnit<double>>(kSet, 1),
                                    .scanner = {mark_nonzero, mark_near_top},
                                    .encoder = kEncoderKernels,
                                    .bytes = int8_unit_on<Bytes>(),
                                    .spin_fma = spin_fma};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
