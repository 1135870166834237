// The few tokens after the last whole vector. In the lanes they would cost as much as a whole one,
// which for a short text is a good part of the time. So their vectors run along the inputs.
#pragma once

#include "cpu/kernels/encoder/token_lanes.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

class SpareTokens {
  using V = Vec<float>;

 public:
  /// `store_sums` finishes this many tokens at once.
  static constexpr int kGroup = 4;

  /// It has none if they fill their vector anyway, or if there is no other: memory then sets the
  /// pace.
  SpareTokens(Scratch& scratch, const TokenLanes& input)
      : tokens_{input.tokens & -kVectorTokens, input.tokens} {
    const bool pays = tokens_.begin > 0 && tokens_.size() <= kVectorTokens - kGroup;
    if (!pays || input.features % kVectorTokens != 0) tokens_.begin = tokens_.end;
    if (tokens_.empty()) return;
    rows_ = take_rows<float>(scratch, kVectorTokens, input.features);
    transpose(panel_at(input, tokens_.begin), input.features, kVectorTokens, rows_);
  }

  Range tokens() const { return tokens_; }

  /// Writes the products of kOutputs rows of weights with these inputs of each spare token.
  template <int kOutputs>
  MASKWISE_NOINLINE void multiply(Matrix<UnalignedFloat> weights, Range inputs,
                                  float (&sums)[kOutputs][kVectorTokens]) const {
    constexpr int kRows = kAccumulators / kGroup;
    static_assert(kOutputs % kRows == 0);
    for (Index token = 0; token < tokens_.size(); token += kGroup) {
      for (int row = 0; row < kOutputs; row += kRows) {
        dot<kRows>(weights.from(row), rows_.from(token, inputs.begin), inputs.size(),
                   {&sums[row][token], kVectorTokens});
      }
    }
  }

 private:
  template <int kRows>
  static MASKWISE_INLINE void dot(Matrix<UnalignedFloat> weights, Matrix<float> tokens, Index depth,
                                  Matrix<float> results) {
    V sums[kRows][kGroup];
    clear_registers(sums);
    for (Index first = 0; first < depth; first += V::kLanes) {
      V factors[kRows];
      MASKWISE_UNROLL
      for (int row = 0; row < kRows; ++row)
        std::memcpy(&factors[row].raw, weights[row] + first, sizeof(V));
      MASKWISE_UNROLL
      for (int token = 0; token < kGroup; ++token) {
        const V states = V::load(tokens[token] + first);
        MASKWISE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          sums[row][token] = fma(factors[row], states, sums[row][token]);
        }
      }
    }
    MASKWISE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      store_sums(sums[row][0], sums[row][1], sums[row][2], sums[row][3], results[row]);
    }
  }

  Range tokens_;
  Matrix<float> rows_{};
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
