// What the tile kernel asks of an arithmetic: how it holds a block's operands and multiplies them.
//
// An arithmetic has a `Sum` type and two classes, each made from the arithmetic and a Site:
//   Lanes<kPanel>   the block's rows of q or of the output's gradient, each times a factor
//     add_weighted(visibility, weights, sums)      sums[key] += weights[key][lane] * rows[lane]
//   Keys            the rows of K or V for a range of keys, which `load` moves
//     dot(tile, lanes, products)                   products[key][lane] = rows[key] . lanes[lane]
//     add_weighted(visibility, weights, sums, rescale)
//                                                  sums[lane] += weights[key][lane] * rows[key]
#pragma once

#include "cpu/kernels/tiles/panels.h"
#include "cpu/kernels/tiles/visibility.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

struct Site {
  Scratch& scratch;
  const Block& block;
  Lookahead& lookahead;
  Index most_keys;
};

/// Which products some keys take part in.
struct Uses {
  bool dots = false;
  bool sums = false;
};

/// The rows of `tensor`, times each lane's factor, that the backward pass has at hand.
template <class T>
struct ScaledRows {
  const Tensor& tensor;
  const T* factors;
  Matrix<T> rows;
};

/// Comes before adding to the sums of a tile's lanes.
template <class T, Index kPanel>
Old start_adding(Panels<T, kPanel>& sums, const Tile& tile, const T* rescale) {
  if (!sums.start_adding(tile.lanes)) return Old::kDropped;
  return rescale != nullptr ? Old::kRescaled : Old::kKept;
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
