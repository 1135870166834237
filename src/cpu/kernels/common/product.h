// The one matrix product of the tile kernel: C[row][lanes] += A[row][k] * B[k][lanes].
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/kernels/common/lookahead.h"
#include "cpu/kernels/common/matrix.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// How A is stored.
enum class Left : std::uint8_t { kAsIs, kTransposed };

/// What becomes of C's old values.
enum class Old : std::uint8_t { kDropped, kKept, kRescaled };

template <class T>
struct Product {
  Matrix<T> a;  // Read one element at a time, so it needs no padding.
  Matrix<T> b;
  Matrix<T> c;
  Index rows;
  Index lanes;  // Whole vectors.
  Index depth;
  Old old;
  Lookahead& lookahead;
  const T* rescale = nullptr;  // Of the old values, for each lane.
  const T* factors = nullptr;  // Of the new terms, for each lane. Only products of pairs take them.
};

struct EveryTerm {};
/// Each element of A and B holds two bfloat16 numbers, and each term is two products.
struct EveryPair {};

/// Adds `depth` terms to the sums of the rows and lanes from the first ones given. If there is a
/// guard, `guard(row, k, lane)` is the mask of the lanes from `lane` on that take a term.
template <Left kLeft, int kRows, int kVectors, class T, class Factor, class Guard = EveryTerm>
MASKWISE_INLINE void add_terms(Vec<T> (&sums)[kRows][kVectors], Matrix<Factor> a, Matrix<T> b,
                               Index depth, const Guard& guard = {}, Index first_row = 0,
                               Index first_lane = 0) {
  using V = Vec<T>;
  const Index row_step = kLeft == Left::kAsIs ? a.stride : 1;
  const Index depth_step = kLeft == Left::kAsIs ? 1 : a.stride;
  const Factor* factors = a.data + (first_row * row_step);
  const T* lanes = b.data + first_lane;
  MASKWISE_UNROLL_TWICE
  for (Index k = 0; k < depth; ++k) {
    V operands[kVectors];
    MASKWISE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector)
      operands[vector] = V::load(lanes + (k * b.stride) + (vector * V::kLanes));
    MASKWISE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const V factor(static_cast<T>(factors[(row * row_step) + (k * depth_step)]));
      MASKWISE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        V& sum = sums[row][vector];
        if constexpr (std::is_same_v<Guard, EveryTerm>) {
          sum = fma(factor, operands[vector], sum);
        } else if constexpr (std::is_same_v<Guard, EveryPair>) {
          sum = add_pair_products(factor, operands[vector], sum);
        } else {
          sum = select(guard(first_row + row, k, first_lane + (vector * V::kLanes)),
                       fma(factor, operands[vector], sum), sum);
        }
      }
    }
  }
}

/// Sums kRows x kVectors registers over the whole depth.
template <Left kLeft, int kRows, int kVectors, class T, class Guard>
MASKWISE_INLINE void multiply_registers(const Product<T>& p, Index first_row, Index first_lane,
                                        const Guard& guard) {
  using V = Vec<T>;
  p.lookahead.advance(kRows * kVectors * p.depth);
  V sums[kRows][kVectors];
  MASKWISE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    MASKWISE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] = V(0);
  }
  add_terms<kLeft>(sums, p.a, p.b, p.depth, guard, first_row, first_lane);

  const Matrix<T> c = p.c.from(first_row, first_lane);
  const Old old = p.old;
  MASKWISE_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    const Index lane = vector * V::kLanes;
    if (std::is_same_v<Guard, EveryPair> && p.factors != nullptr) {
      const V factor = V::load(p.factors + first_lane + lane);
      MASKWISE_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row][vector] = sums[row][vector] * factor;
    }
    if (old != Old::kDropped) {
      const V factor = old == Old::kKept ? V(1) : V::load(p.rescale + first_lane + lane);
      MASKWISE_UNROLL
      for (int row = 0; row < kRows; ++row)
        sums[row][vector] = fma(V::load(c[row] + lane), factor, sums[row][vector]);
    }
    MASKWISE_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row][vector].store(c[row] + lane);
  }
}

/// Does the rows from `row` on, which are at most kRows.
template <Left kLeft, class Terms, int kRows, int kVectors, class T>
MASKWISE_NOINLINE void multiply_few_rows(const Product<T>& p, Index row, Index count, Index lane) {
  if (count == kRows) {
    multiply_registers<kLeft, kRows, kVectors>(p, row, lane, Terms{});
  } else if constexpr (kRows > 1) {
    multiply_few_rows<kLeft, Terms, kRows - 1, kVectors>(p, row, count, lane);
  }
}

/// Does all rows of `vectors` vectors of lanes, which are at most kVectors.
template <Left kLeft, class Terms, int kVectors, class T>
MASKWISE_NOINLINE void multiply_columns(const Product<T>& p, Index lane, Index vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_columns<kLeft, Terms, kVectors - 1>(p, lane, vectors);
  }
  // More than 8 rows would run out of address registers.
  constexpr int kRows = std::min(kAccumulators / kVectors, 8);
  // A few rows alone can't hide the multiply-add's latency, so the last two groups share evenly.
  Index row = 0;
  for (; p.rows - row >= 2 * kRows || p.rows - row == kRows; row += kRows) {
    multiply_registers<kLeft, kRows, kVectors>(p, row, lane, Terms{});
  }
  if (p.rows - row > kRows) {
    const Index half = (p.rows - row) / 2;
    multiply_few_rows<kLeft, Terms, kRows, kVectors>(p, row, half, lane);
    row += half;
  }
  if (row < p.rows) multiply_few_rows<kLeft, Terms, kRows, kVectors>(p, row, p.rows - row, lane);
}

template <Left kLeft, class Terms = EveryTerm, class T>
void multiply(const Product<T>& p) {
  for (Index lane = 0; lane < p.lanes;) {
    const Index left = (p.lanes - lane) / Vec<T>::kLanes;
    const Index vectors =
        left == kTileVectors + 1 ? divide_up(left, 2) : std::min<Index>(left, kTileVectors);
    multiply_columns<kLeft, Terms, kTileVectors>(p, lane, vectors);
    lane += vectors * Vec<T>::kLanes;
  }
}

/// For a depth that is a head size. Its terms are summed in pieces, which keeps the rounding error
/// of a wide head small, and each piece of B in the L1 cache.
template <class T>
MASKWISE_INLINE void multiply_features(Product<T> p, void (*multiply_piece)(const Product<T>&)) {
  for (Index left = p.depth;; p.old = Old::kKept) {
    p.depth = std::min(left, kPieceDepth);
    multiply_piece(p);
    left -= p.depth;
    if (left == 0) return;
    p.a = p.a.from(0, p.depth);
    p.b = p.b.from(p.depth);
  }
}

/// Leaves out the terms that the guard refuses. A hidden pair has weight 0, which is enough unless
/// it meets an infinity or a NaN. The other terms are rounded just as `multiply` rounds them.
template <Left kLeft, class T, class Guard>
MASKWISE_NOINLINE void multiply_guarded(const Product<T>& p, const Guard& guard) {
  for (Index lane = 0; lane < p.lanes; lane += Vec<T>::kLanes) {
    Index row = 0;
    for (; row + 4 <= p.rows; row += 4) multiply_registers<kLeft, 4, 1>(p, row, lane, guard);
    for (; row < p.rows; ++row) multiply_registers<kLeft, 1, 1>(p, row, lane, guard);
  }
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
