// The encoder's linear layers for bfloat16 weights, whose rows are pairs as they lie.
#pragma once

#include "cpu/kernels/encoder/linear_results.h"
#include "cpu/kernels/encoder/word_tile.h"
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
  template <class Unit>
  static void run(LinearParts& parts, const Unit& unit) {
    Scratch scratch;
    const Matrix<float> copy = take_rows<float>(scratch, kCopiedOutputs, paired(kLinearDepth));
    for (LinearPart part = parts.next(); part.projection != nullptr;) {
      const LinearPart next = parts.next();
      const Projection& projection = *part.projection;
      Operands operands{pairs_of(part, copy),
                        {},
                        {},
                        part.outputs.size(),
                        paired(part.inputs.size()),
                        projection.adds || part.inputs.begin > 0};
      if (const Row& all = projection.weights->bias; all.data != nullptr && part.inputs.begin == 0)
        load_weights(all.part(part.outputs), operands.bias);
      for (Index token = part.tokens.begin; token < part.tokens.end; token += kPanelTokens) {
        operands.input = panel_at(projection.input, token).from(part.inputs.begin / 2);
        operands.output = panel_at(projection.output, token).from(part.outputs.begin);
        prefetch_copy(part, token);
        multiply(unit, operands, token == part.tokens.begin ? next : LinearPart{});
        activate(part, operands.output);
      }
      copy_finished_group(part);
      part = next;
    }
  }

 private:
  struct Operands {
    Matrix<float> weights;
    Matrix<float> input;
    Matrix<float> output;
    Index rows;
    Index words;
    bool adds;
    float bias[kCopiedOutputs] = {};
  };

  struct PairDots {
    static constexpr int kRows = kAccumulators / 2;
    static MASKWISE_INLINE V add_products(V sums, V a, V b) {
      return add_pair_products(a, b, sums);
    }
  };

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
        matrix.shape[3] % (2 * kTileSide) == 0 && part.outputs.size() == kCopiedOutputs;
    const auto address_bits = static_cast<Index>(reinterpret_cast<std::uintptr_t>(first));
    if (is_whole && matrix.strides[3] == 2 && (address_bits | matrix.strides[2]) % 4 == 0)
      return {reinterpret_cast<float*>(first), matrix.strides[2] / 4};
    clear(copy[part.outputs.size()], (kCopiedOutputs - part.outputs.size()) * copy.stride);
    for (Index row = 0; row < part.outputs.size(); ++row)
      load_pairs(matrix.row(0, 0, part.outputs.begin + row), copy[row]);
    return copy;
  }

  static void multiply(const DotUnit& /*unit*/, const Operands& x, const LinearPart& next) {
    const bool is_alike = next.projection != nullptr && next.outputs.size() == kCopiedOutputs &&
                          next.projection->weights->matrix.strides[2] == 4 * x.weights.stride;
    const std::byte* coming =
        is_alike ? weights_of(next).row(0, 0, next.outputs.begin).data : nullptr;
    for (Index lane = 0; lane < x.output.stride; lane += 2 * V::kLanes, coming = nullptr) {
      for (Index row = 0; row < x.rows; row += PairDots::kRows) {
        x.output.stride - lane > V::kLanes ? multiply_tile<2>(x, row, lane, coming)
                                           : multiply_tile<1>(x, row, lane, coming);
      }
    }
  }

  template <int kVectors>
  static void multiply_tile(const Operands& x, Index first_row, Index lane,
                            const std::byte* coming) {
    V sums[PairDots::kRows][kVectors];
    clear_registers(sums);
    if (coming != nullptr) coming += 4 * first_row * x.weights.stride;
    add_word_products<PairDots, V, float>(
        sums, {x.weights[first_row], coming, x.weights.stride, kLineWords},
        {x.input.data + lane, x.input.stride}, V::kLanes, x.words);
    const Matrix<float> to = x.output.from(first_row, lane);
    const Index count = x.rows - first_row;
    const bool adds = x.adds;
    MASKWISE_UNROLL
    for (int index = 0; index < PairDots::kRows * kVectors; ++index) {
      const int row = index / kVectors;
      if (row >= count) break;
      float* result = to[row] + (index % kVectors * V::kLanes);
      const V sum = sums[row][index % kVectors] + V(x.bias[first_row + row]);
      (adds ? sum + V::load(result) : sum).store(result);
    }
  }

  static void multiply(const TileUnit& /*unit*/, const Operands& x, const LinearPart& next) {
    // With one panel of tokens, a line of weights lasts for no more than 64 multiply-adds.
    Lookahead lookahead(Lookahead::pace_for(48));
    if (next.projection != nullptr) lookahead.want(weights_of(next), 0, 0, next.outputs);
    for (Index row = 0; row < x.rows; ++row) {
      for (float* sums = x.output[row]; sums < x.output[row + 1]; sums += V::kLanes)
        (x.adds ? V::load(sums) + V(x.bias[row]) : V(x.bias[row])).store(sums);
    }
    multiply_features<float>(
        {x.weights, x.input, x.output, x.rows, x.output.stride, x.words, Old::kKept, lookahead},
        TileUnit::multiplier().multiply);
  }
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
