// Mixes the features of tokens in the lanes, and rounds them to bytes. Nothing here is fused, so
// every instruction set gives the same bytes.
#pragma once

#include <bit>

#include "cpu/kernels/encoder/token_lanes.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// Without these, the mean of an activation's outputs would pile up in one feature.
inline constexpr auto kSigns = [] {
  std::array<float, kMixedFeatures> signs{};
  for (std::uint32_t state = 1; float& sign : signs) {
    state = (state * 1664525U) + 1013904223U;
    sign = state >> 31U != 0 ? -1 : 1;
  }
  return signs;
}();

template <int kSize>
MASKWISE_INLINE void hadamard(Vec<float> (&x)[kSize]) {
  constexpr int kLevels = std::countr_zero(unsigned{kSize});
  MASKWISE_UNROLL
  for (int level = 0; level < kLevels; ++level) {
    MASKWISE_UNROLL
    for (int low = 0; low < kSize; ++low) {
      const int high = low | (1 << level);
      if (high == low) continue;
      const Vec<float> sum = x[low] + x[high];
      x[high] = x[low] - x[high];
      x[low] = sum;
    }
  }
}

/// Mixes kMixedFeatures rows, 16 neighbours and then 8 that lie apart. Returns their largest size.
MASKWISE_INLINE Vec<float> mix(Matrix<float> from, Matrix<float> to) {
  using V = Vec<float>;
  for (Index first = 0; first < kMixedFeatures; first += 16) {
    V x[16];
    MASKWISE_UNROLL
    for (int row = 0; row < 16; ++row) x[row] = V::load(from[first + row]) * V(kSigns[first + row]);
    hadamard(x);
    MASKWISE_UNROLL
    for (int row = 0; row < 16; ++row) x[row].store(to[first + row]);
  }
  V largest(0);
  for (Index first = 0; first < 16; ++first) {
    V x[8];
    MASKWISE_UNROLL
    for (Index row = 0; row < 8; ++row) x[row] = V::load(to[first + (16 * row)]);
    hadamard(x);
    V top = x[0];
    V bottom = x[0];
    MASKWISE_UNROLL
    for (Index row = 0; row < 8; ++row) {
      x[row].store(to[first + (16 * row)]);
      top = max(top, x[row]);
      bottom = min(bottom, x[row]);
    }
    largest = max(largest, max(top, V(0) - bottom));
  }
  return largest;
}

inline void round_to_bytes(Matrix<float> mixed, Vec<float> factor, bool is_unsigned,
                           std::uint32_t* to, Index words) {
  using V = Vec<float>;
  // Adding this rounds to an integer, and leaves that plus 128 in the low byte of 0x4b400000.
  const V rounder(0x1.8p23F + 128);
  const Words surplus(0x0b400000U ^ (is_unsigned ? 0 : 0x80808080U));
  for (Index word = 0; word < words; ++word) {
    Words four = surplus;
    MASKWISE_UNROLL
    for (unsigned byte = 0; byte < 4; ++byte) {
      const V rounded = (V::load(mixed[(4 * word) + byte]) * factor) + rounder;
      four = four ^ (std::bit_cast<Words>(rounded) << (8 * byte));
    }
    std::memcpy(to + (word * kLineWords), &four, sizeof(four));
  }
}

/// A token with an infinity or a NaN gets NaN for its scale.
inline void quantize_lanes(const TokenLanes& from, const Int8Tokens& to, bool is_unsigned,
                           Index first_token) {
  using V = Vec<float>;
  Scratch scratch;
  const Matrix<float> mixed{scratch.take<float>(4 * to.words * kVectorTokens), kVectorTokens};
  const Index end = std::min(first_token + kLineWords, from.tokens);
  for (Index token = first_token; token < end; token += kVectorTokens) {
    const Matrix<float> states = panel_at(from, token);
    V largest(1e-30F);
    V spoilt(0);
    for (Index first = 0; first < from.features; first += kMixedFeatures) {
      Matrix<float> block = states.from(first);
      if (const Index left = from.features - first; left < kMixedFeatures) {
        for (Index row = 0; row < kMixedFeatures; ++row)
          (row < left ? V::load(block[row]) : V(0)).store(mixed[first + row]);
        block = mixed.from(first);
      }
      largest = max(mix(block, mixed.from(first)), largest);
      spoilt = spoilt + (V::load(mixed[first]) * V(0));
    }
    ((largest / V(127)) + spoilt).store(to.scales + token);
    round_to_bytes(mixed, V(127) / largest, is_unsigned, to.at(token), to.words);
  }
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
