// The kernels that multiply bfloat16 numbers natively, and AMX's for bytes. The tests also compile
// them over models of those instructions.
#include "cpu/kernels/attention/passes.h"
#include "cpu/kernels/encoder/bf16_linear.h"
#include "cpu/kernels/encoder/int8_linear.h"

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
          .project = [](LinearParts& parts) { Bf16Linear::run(parts, Unit()); }};
}

/// A group's three tiles of rows, times a strip.
void multiply_byte_tiles(const Int8Product& p) {
  constexpr Index kTile = kTileSide * kLineWords;
  static_assert(Int8Product::kRows == 3 * kTileSide);
  for (Index token = p.tokens.begin; token < p.tokens.end; token += kTileSide) {
    Tiles::clear<0>();
    Tiles::clear<1>();
    Tiles::clear<2>();
    for (Index line = 0; line < p.projection.rounded.words / kLineWords; ++line) {
      const std::uint32_t* weights = p.weights + (3 * line * kTile);
      Tiles::load<6>(p.projection.rounded.at(token) + (line * kTile), kLineWords);
      Tiles::load<3>(weights, kLineWords);
      Tiles::add_byte_products<0, 3, 6>();
      Tiles::load<4>(weights + kTile, kLineWords);
      Tiles::add_byte_products<1, 4, 6>();
      Tiles::load<5>(weights + (2 * kTile), kLineWords);
      Tiles::add_byte_products<2, 5, 6>();
    }
    alignas(64) std::uint32_t sums[Int8Product::kRows][kTileSide];
    Tiles::store<0>(sums[0], kTileSide);
    Tiles::store<1>(sums[kTileSide], kTileSide);
    Tiles::store<2>(sums[2 * kTileSide], kTileSide);
    for (Index lane = 0; lane < kTileSide && token + lane < p.tokens.end; lane += kVectorTokens)
      p.write<Int8Product::kRows>(0, token + lane,
                                  [&](int row) { return load_vector(sums[row] + lane); });
  }
}

void project_byte_tiles(LinearParts& parts) {
  const Tiles tiles;
  project_bytes(parts, multiply_byte_tiles);
}

}  // namespace

constinit const Int8Unit kByteTiles = {InstructionSet::kAmx, false, project_byte_tiles};
constinit const Bf16Kernels kDotKernels =
    bf16_kernels_on<DotUnit>(InstructionSet::kAvx512Bf16, 0.55);
// Its cost is an estimate, from the work that is left to the vectors.
constinit const Bf16Kernels kTileKernels = bf16_kernels_on<TileUnit>(InstructionSet::kAmx, 0.25);

}  // namespace maskwise::detail::cpu
