// The encoder's linear layers for bfloat16 weights, whose rows are pairs as they lie.
#pragma once

#include "cpu/kernels/encoder/linear_results.h"
#include "cpu/kernels/tiles/bf16_operands.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// Rounds one panel's states, and pairs neighbouring features. The rows of `to` that are left over
/// become zeros.
inline void pair_features(const TokenLanes& from, const TokenLanes& to, Range tokens) {
  using V = Vec<float>;
  const Matrix<float> states = panel_at(from, tokens.begin);
  const Matrix<float> pairs = panel_at(to, tokens.begin);
  for (Index pair = 0; pair < to.features; ++pair) {
    for (Index lane = 0; lane < states.stride; lane += V::kLanes) {
      const auto load = [&](Index feature) {
        return feature < from.features ? V::load(states[feature] + lane) : V(0);
      };
      pair_lanes(load(2 * pair), load((2 * pair) + 1)).store(pairs[pair] + lane);
    }
  }
}

/// The projections' inputs are pairs.
class Bf16Linear {
  using V = Vec<float>;

 public:
  static void run(LinearParts& parts, Bf16Multiplier multiplier) {
    Scratch scratch;
    const Matrix<float> copy = take_rows<float>(scratch, kCopiedOutputs, paired(kLinearDepth));
    for (LinearPart part = parts.next(); part.projection != nullptr;) {
      const LinearPart next = parts.next();
      // With one panel of tokens, a line of weights lasts for no more than 64 multiply-adds.
      Lookahead lookahead(Lookahead::pace_for(48));
      if (next.projection != nullptr) lookahead.want(weights_of(next), 0, 0, next.outputs);
      compute(part, pairs_of(part, copy), multiplier, lookahead);
      part = next;
    }
  }

 private:
  static Tensor weights_of(const LinearPart& part) {
    Tensor matrix = part.projection->weights->matrix;
    matrix.data += part.inputs.begin * matrix.strides[3];
    matrix.shape[3] = part.inputs.size();
    return matrix;
  }

  static Matrix<float> pairs_of(const LinearPart& part, Matrix<float> copy) {
    const Tensor matrix = weights_of(part);
    std::byte* first = matrix.row(0, 0, part.outputs.begin).data;
    const bool is_whole =
        matrix.shape[3] % (2 * kTileSide) == 0 && part.outputs.size() % kTileSide == 0;
    const auto address_bits = static_cast<Index>(reinterpret_cast<std::uintptr_t>(first));
    if (is_whole && matrix.strides[3] == 2 && (address_bits | matrix.strides[2]) % 4 == 0)
      return {reinterpret_cast<float*>(first), matrix.strides[2] / 4};
    for (Index row = 0; row < part.outputs.size(); ++row)
      load_pairs(matrix.row(0, 0, part.outputs.begin + row), copy[row]);
    return copy;
  }

  static void compute(const LinearPart& part, Matrix<float> weights, Bf16Multiplier multiplier,
                      Lookahead& lookahead) {
    const Projection& projection = *part.projection;
    const Index depth = multiplier.depth_for(part.inputs.size());
    float bias[kCopiedOutputs] = {};
    if (const Row& all = projection.weights->bias; all.data != nullptr && part.inputs.begin == 0)
      load_weights(all.part(part.outputs), bias);
    for (Index token = part.tokens.begin; token < part.tokens.end; token += kPanelTokens) {
      const Matrix<float> input = panel_at(projection.input, token).from(part.inputs.begin / 2);
      const Matrix<float> output = panel_at(projection.output, token).from(part.outputs.begin);
      prefetch_copy(part, token);
      if (part.inputs.begin == 0)
        start(output, {bias, bias + part.outputs.size()}, projection.adds);
      multiply_features<float>({weights, input, output, part.outputs.size(), output.stride, depth,
                                Old::kKept, lookahead},
                               multiplier.multiply);
      activate(part, output);
    }
    copy_finished_group(part);
  }

  static void start(Matrix<float> output, std::span<const float> bias, bool adds) {
    for (Index row = 0; row < std::ssize(bias); ++row) {
      for (float* sums = output[row]; sums < output[row + 1]; sums += V::kLanes)
        (adds ? V::load(sums) + V(bias[row]) : V(bias[row])).store(sums);
    }
  }
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
