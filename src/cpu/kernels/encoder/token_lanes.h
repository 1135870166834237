// The encoder's states with tokens in the lanes: moving them from and to rows.
#pragma once

#include "cpu/encoder.h"
#include "cpu/kernels/encoder/weights.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

inline constexpr Index kVectorTokens = Vec<float>::kLanes;
inline constexpr Index kPanelTokens = kTileVectors * kVectorTokens;
static_assert(kWidestPanel % kPanelTokens == 0);

/// The rows of the panel that has this token, from that token on.
MASKWISE_INLINE Matrix<float> panel_at(const TokenLanes& states, Index token) {
  const Index first = token & -kPanelTokens;
  const Index left = (states.tokens - first + kVectorTokens - 1) & -kVectorTokens;
  return {states.data + (first * states.features) + (token - first),
          left < kPanelTokens ? left : kPanelTokens};
}

/// Calls `step.operator()<kVectors>()` with the number of vectors that so many tokens
/// fill, which is at most a panel's.
template <int kVectors = kTileVectors, class Step>
MASKWISE_INLINE void with_vectors_for(Index tokens, const Step& step) {
  if constexpr (kVectors > 1) {
    if (tokens <= (kVectors - 1) * kVectorTokens)
      return with_vectors_for<kVectors - 1>(tokens, step);
  }
  step.template operator()<kVectors>();
}

template <int kRows, int kColumns>
MASKWISE_INLINE void clear_registers(Vec<float> (&sums)[kRows][kColumns]) {
  MASKWISE_UNROLL
  for (int index = 0; index < kRows * kColumns; ++index) {
    sums[index / kColumns][index % kColumns] = Vec<float>(0);
  }
}

/// Lanes after the last token become zeros.
inline void read_lanes(const TokenRows& from, const TokenLanes& to, Range tokens) {
  Scratch scratch;
  const Matrix<float> rows = take_rows<float>(scratch, kVectorTokens, to.features);
  const Index whole = to.features & -kVectorTokens;
  for (Index first = tokens.begin; first < tokens.end; first += kVectorTokens) {
    const Matrix<float> lanes = panel_at(to, first);
    for (Index lane = 0; lane < kVectorTokens; ++lane) {
      if (first + lane < tokens.end) {
        load_weights(from[first + lane], rows[lane]);
      } else {
        clear(rows[lane], to.features);
      }
      for (Index feature = whole; feature < to.features; ++feature) {
        lanes[feature][lane] = rows[lane][feature];
      }
    }
    transpose(rows, kVectorTokens, whole, lanes);
  }
}

inline void write_lanes(const TokenLanes& from, const TokenRows& to, Range tokens, Range features) {
  Scratch scratch;
  const Matrix<float> rows = take_rows<float>(scratch, kVectorTokens, features.size());
  const Index whole = features.size() & -kVectorTokens;
  for (Index first = tokens.begin; first < tokens.end; first += kVectorTokens) {
    const Matrix<float> lanes = panel_at(from, first).from(features.begin);
    transpose(lanes, whole, kVectorTokens, rows);
    for (Index lane = 0; lane < kVectorTokens && first + lane < tokens.end; ++lane) {
      for (Index feature = whole; feature < features.size(); ++feature) {
        rows[lane][feature] = lanes[feature][lane];
      }
      store_row(rows[lane], to[first + lane].part(features));
    }
  }
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
