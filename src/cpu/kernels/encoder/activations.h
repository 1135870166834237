// The activations of the encoder's feed-forward layers.
#pragma once

#include <maskwise/encoder.h>

#include "cpu/kernels/common/math.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// A minimax fit of log(2 Φ(-a)) / a for a up to 6, with which Φ(-a) and a Φ(-a) are within 7e-8.
inline constexpr std::array kNormalTailFit = {-0.797889805F,  -0.318248989F,   -0.0365655983F,
                                              0.00518310627F, -0.00033238261F, -2.50679714e-05F,
                                              4.48135392e-06F};

/// x Φ(x) is max(x, 0) - |x| Φ(-|x|), which needs no division. Beyond 6 the second term is below
/// 1e-8.
MASKWISE_INLINE Vec<float> gelu(Vec<float> x) {
  using V = Vec<float>;
  const V size = min(V(6), max(x, V(0) - x));
  return fma(size * V(-0.5F), exp(horner(kNormalTailFit, size) * size), max(V(0), x));
}

/// x sigmoid(-exponent)
MASKWISE_INLINE Vec<float> gated(Vec<float> x, Vec<float> exponent) {
  using V = Vec<float>;
  return select(at_least(exponent, V(80)), V(0), x / (V(1) + exp(exponent)));
}

/// `count` is a number of whole vectors.
MASKWISE_NOINLINE inline void activate(Activation activation, float* values, Index count) {
  using V = Vec<float>;
  const auto apply = [=](const auto& function) {
    MASKWISE_UNROLL_TWICE
    for (Index index = 0; index < count; index += V::kLanes) {
      function(V::load(values + index)).store(values + index);
    }
  };
  // (1 + tanh(u)) / 2 is sigmoid(2 u), and u is sqrt(2 / pi) (x + 0.044715 x^3).
  constexpr float kSlope = -2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  switch (activation) {
    case Activation::kGelu:
      apply([](V x) { return gelu(x); });
      break;
    case Activation::kGeluTanh:
      apply([](V x) { return gated(x, x * fma(x * x, V(kSlope * 0.044715F), V(kSlope))); });
      break;
    case Activation::kQuickGelu:
      apply([](V x) { return gated(x, x * V(-1.702F)); });
      break;
    case Activation::kSilu:
      apply([](V x) { return gated(x, V(0) - x); });
      break;
    case Activation::kRelu:
      apply([](V x) { return max(V(0), x); });
      break;
  }
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
