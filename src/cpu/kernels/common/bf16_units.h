// The two units that multiply matrices of bfloat16 pairs.
#pragma once

#include "cpu/kernels/common/product.h"
#include "cpu/simd/bf16.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// The rows, lanes and pairs of one of AMX's tiles.
inline constexpr Index kTileSide = 16;

/// Products of pairs may read A's rows and B's lanes up to a multiple of kTileSide, and ignore what
/// they find there. Their depth is a multiple of `depth_step`.
struct Bf16Multiplier {
  void (*multiply)(const Product<float>&);
  Index depth_step;

  Index depth_for(Index numbers) const { return round_up(divide_up(numbers, 2), depth_step); }
};

struct DotUnit {
  static Bf16Multiplier multiplier() { return {multiply<Left::kAsIs, EveryPair, float>, 1}; }
};

class TileUnit {
  using V = Vec<float>;

 public:
  static Bf16Multiplier multiplier() { return {multiply_tiles, kTileSide}; }

 private:
  // Two by two tiles of sums, and two each of A and B, are all that there are.
  static constexpr Index kSide = 2 * kTileSide;

  static void multiply_tiles(const Product<float>& p) {
    alignas(64) float sums[kSide * kSide];
    for (Index lane = 0; lane < p.lanes; lane += kSide) {
      for (Index row = 0; row < p.rows; row += kSide) {
        const Index rows = std::min(p.rows - row, kSide);
        const Index lanes = std::min(p.lanes - lane, kSide);
        p.lookahead.advance(rows * lanes / V::kLanes * p.depth);
        sum(p.a.from(row), p.b.from(0, lane), p.depth, rows > kTileSide, lanes > kTileSide,
            {sums, kSide});
        write(p, {row, row + rows}, {lane, lane + lanes}, {sums, kSide});
      }
    }
  }

  static void sum(Matrix<float> a, Matrix<float> b, Index depth, bool is_tall, bool is_wide,
                  Matrix<float> sums) {
    Tiles::clear<0>();
    Tiles::clear<1>();
    Tiles::clear<2>();
    Tiles::clear<3>();
    for (Index k = 0; k < depth; k += kTileSide) {
      Tiles::load<4>(a[0] + k, a.stride);
      Tiles::load<6>(b[k], b.stride);
      Tiles::add_pair_products<0, 4, 6>();
      if (is_wide) {
        Tiles::load<7>(b[k] + kTileSide, b.stride);
        Tiles::add_pair_products<1, 4, 7>();
      }
      if (!is_tall) continue;
      Tiles::load<5>(a[kTileSide] + k, a.stride);
      Tiles::add_pair_products<2, 5, 6>();
      if (is_wide) Tiles::add_pair_products<3, 5, 7>();
    }
    Tiles::store<0>(sums[0], sums.stride);
    if (is_wide) Tiles::store<1>(sums[0] + kTileSide, sums.stride);
    if (is_tall) Tiles::store<2>(sums[kTileSide], sums.stride);
    if (is_tall && is_wide) Tiles::store<3>(sums[kTileSide] + kTileSide, sums.stride);
  }

  /// Vectors finish the sums, because tiles can neither scale nor leave out a row.
  static void write(const Product<float>& p, Range rows, Range lanes, Matrix<float> sums) {
    const bool drops = p.old == Old::kDropped;
    for (Index lane = lanes.begin; lane < lanes.end; lane += V::kLanes) {
      const V factor = p.factors != nullptr ? V::load(p.factors + lane) : V(1);
      const V rescale = p.old == Old::kRescaled ? V::load(p.rescale + lane) : V(1);
      const Matrix<float> c = p.c.from(rows.begin, lane);
      for (Index row = 0; row < rows.size(); ++row) {
        const V terms = V::load(sums[row] + lane - lanes.begin) * factor;
        (drops ? terms : fma(V::load(c[row]), rescale, terms)).store(c[row]);
      }
    }
  }

  Tiles tiles_;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
