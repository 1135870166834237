// The steps of an encoder layer that take each token by itself: norms, gates and rotation.
#pragma once

#include <cmath>

#include "cpu/kernels/encoder/token_lanes.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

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
inline const float* load_or_fill(Scratch& scratch, const Row& row, Index size, float missing,
                                 float added = 0) {
  auto* values = scratch.take<float>(padded(size));
  if (row.data != nullptr) load_weights(row, values);
  for (Index index = 0; row.data == nullptr && index < size; ++index) values[index] = missing;
  for (Index index = 0; added != 0 && index < size; ++index) values[index] += added;
  return values;
}

/// What the norm takes away from each lane, and multiplies it by.
template <int kVectors>
MASKWISE_INLINE void measure(const Norm& norm, Matrix<float> states, Vec<float> (&means)[kVectors],
                             Vec<float> (&scales)[kVectors]) {
  using V = Vec<float>;
  for (V& mean : means) mean = V(0);
  for (V& scale : scales) scale = V(1);
  if (norm.kind == NormKind::kNone) return;
  if (norm.kind == NormKind::kStandard)
    average(states, norm.size, [](V x, int) { return x; }, means);
  const auto square = [&](V x, int vector) { return (x - means[vector]) * (x - means[vector]); };
  average(states, norm.size, square, scales);
  for (V& scale : scales) {
    float lanes[kVectorTokens];
    scale.store(lanes);
    for (float& lane : lanes) lane = static_cast<float>(1 / std::sqrt(double{lane} + norm.epsilon));
    scale = V::load(lanes);
  }
}

inline void normalize_lanes(const Norm& norm, const TokenLanes& from, const TokenLanes& to,
                            bool adds, Range tokens) {
  using V = Vec<float>;
  Scratch scratch;
  const Index size = norm.size;
  const float* weight = load_or_fill(scratch, norm.weight, size, 1, norm.adds_one ? 1 : 0);
  const float* bias = load_or_fill(scratch, norm.bias, size, 0);
  with_vectors_for(tokens.size(), [&]<int kVectors>() {
    for (Index first = 0; first < from.features; first += size) {
      const Matrix<float> states = panel_at(from, tokens.begin).from(first);
      const Matrix<float> results = panel_at(to, tokens.begin).from(first);
      V means[kVectors];
      V scales[kVectors];
      measure(norm, states, means, scales);
      for (Index feature = 0; feature < size; ++feature) {
        MASKWISE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          const Index lane = vector * kVectorTokens;
          const V unit = (V::load(states[feature] + lane) - means[vector]) * scales[vector];
          const V normed = fma(unit, V(weight[feature]), V(bias[feature]));
          float* result = results[feature] + lane;
          (adds ? normed + V::load(result) : normed).store(result);
        }
      }
    }
  });
}

inline void multiply_lanes(const TokenLanes& by, const TokenLanes& states, Range tokens) {
  using V = Vec<float>;
  const float* factors = panel_at(by, tokens.begin).data;
  const auto [values, lanes] = panel_at(states, tokens.begin);
  for (Index index = 0, end = lanes * states.features; index < end; index += V::kLanes)
    (V::load(values + index) * V::load(factors + index)).store(values + index);
}

inline void turn_lanes(const Angles& angles, const TokenLanes& heads, Range tokens) {
  using V = Vec<float>;
  const Index pairs = angles.sines.features;
  const Matrix<float> sines = panel_at(angles.sines, tokens.begin);
  const Matrix<float> cosines = panel_at(angles.cosines, tokens.begin);
  for (Index first = 0; first < heads.features; first += 2 * pairs) {
    const Matrix<float> head = panel_at(heads, tokens.begin).from(first);
    for (Index pair = 0; pair < pairs; ++pair) {
      float* xs = head[angles.pairs_halves ? pair : 2 * pair];
      float* ys = head[angles.pairs_halves ? pairs + pair : (2 * pair) + 1];
      for (Index lane = 0; lane < head.stride; lane += V::kLanes) {
        const V x = V::load(xs + lane), y = V::load(ys + lane);
        const V sine = V::load(sines[pair] + lane), cosine = V::load(cosines[pair] + lane);
        ((x * cosine) - (y * sine)).store(xs + lane);
        ((y * cosine) + (x * sine)).store(ys + lane);
      }
    }
  }
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
