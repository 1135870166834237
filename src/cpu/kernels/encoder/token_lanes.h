// The encoder's states with tokens in the lanes: moving them from and to rows, and their norm.
#pragma once

#include <cmath>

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
        load_row(from[first + lane], rows[lane]);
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

/// Each lane's mean of `term(state, vector)` over a panel's features. Summing in groups keeps the
/// rounding error of a wide layer small.
template <int kVectors, class Term>
MASKWISE_INLINE void average(Matrix<float> panel, Index features, const Term& term,
                             Vec<float> (&means)[kVectors]) {
  using V = Vec<float>;
  constexpr Index kGroup = 32;
  for (V& mean : means) mean = V(0);
  for (Index first = 0; first < features; first += kGroup) {
    V sums[kVectors];
    for (V& sum : sums) sum = V(0);
    for (Index feature = first; feature < first + kGroup && feature < features; ++feature) {
      MASKWISE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const V state = V::load(panel[feature] + (vector * kVectorTokens));
        sums[vector] = sums[vector] + term(state, vector);
      }
    }
    for (int vector = 0; vector < kVectors; ++vector) means[vector] = means[vector] + sums[vector];
  }
  for (V& mean : means) mean = mean / V(static_cast<float>(features));
}

/// A norm's weight or bias as floats.
inline const float* load_or_fill(Scratch& scratch, const Row& row, Index size, float missing) {
  auto* values = scratch.take<float>(padded(size));
  if (row.data != nullptr) load_weights(row, values);
  for (Index index = 0; row.data == nullptr && index < size; ++index) values[index] = missing;
  return values;
}

inline void normalize_lanes(const Norm& norm, const TokenLanes& from, const TokenLanes& to,
                            Range tokens) {
  using V = Vec<float>;
  Scratch scratch;
  const Index features = from.features;
  const float* weight = load_or_fill(scratch, norm.weight, features, 1);
  const float* bias = load_or_fill(scratch, norm.bias, features, 0);
  const Matrix<float> states = panel_at(from, tokens.begin);
  const Matrix<float> results = panel_at(to, tokens.begin);
  with_vectors_for(tokens.size(), [&]<int kVectors>() {
    V means[kVectors];
    V scales[kVectors];
    const auto square = [&](V x, int vector) { return (x - means[vector]) * (x - means[vector]); };
    average(states, features, [](V x, int) { return x; }, means);
    average(states, features, square, scales);
    for (V& scale : scales) {
      float lanes[kVectorTokens];
      scale.store(lanes);
      for (float& lane : lanes)
        lane = static_cast<float>(1 / std::sqrt(double{lane} + norm.epsilon));
      scale = V::load(lanes);
    }
    for (Index feature = 0; feature < features; ++feature) {
      MASKWISE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Index lane = vector * kVectorTokens;
        const V unit = (V::load(states[feature] + lane) - means[vector]) * scales[vector];
        fma(unit, V(weight[feature]), V(bias[feature])).store(results[feature] + lane);
      }
    }
  });
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
