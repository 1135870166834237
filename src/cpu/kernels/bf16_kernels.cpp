// The kernels that multiply bfloat16 numbers natively. The tests also compile them over models of
// those instructions.
#include "cpu/kernels/attention/passes.h"
#include "cpu/kernels/encoder/bf16_linear.h"

namespace maskwise::detail::cpu {
namespace {

using namespace MASKWISE_ISA;

template <class Unit>
struct Pairing : Unit {
  static Paired arithmetic() { return {Unit::multiplier()}; }
};

template <class Unit>
constexpr Bf16Kernels bf16_kernels_on(InstructionSet set, double multiply_add_cost) {
  return {.passes = passes_on<Pairing<Unit>>(set, multiply_add_cost),
          .vector_set = kSet,
          .pair_features = pair_features,
          .project = [](LinearParts& parts) { Bf16Linear::run(parts, Unit().multiplier()); }};
}

}  // namespace

constinit const Bf16Kernels kDotKernels =
    bf16_kernels_on<DotUnit>(InstructionSet::kAvx512Bf16, 0.55);
// Its cost is an estimate, from the work that is left to the vectors.
constinit const Bf16Kernels kTileKernels = bf16_kernels_on<TileUnit>(InstructionSet::kAmx, 0.25);

}  // namespace maskwise::detail::cpu
