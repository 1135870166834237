// The encoder's linear layers for int8 weights: a group of rows times two strips of tokens.
#pragma once

#include "cpu/kernels/encoder/linear_results.h"
#include "cpu/kernels/encoder/word_tile.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

struct Int8Product {
  static constexpr Index kRows = Int8Matrix::kGroupRows;
  static constexpr Index kTokens = 2 * kLineWords;

  const std::uint32_t* weights;
  const std::uint32_t* coming;  // Null, or a group of weights to fetch meanwhile.
  const std::uint32_t* offsets;
  const float* scales;
  const float* bias;
  const Projection& projection;
  Range outputs;
  Range tokens{};

  /// Turns the sums of some rows for a vector of tokens into results.
  template <int kCount, class SumOf>
  MASKWISE_INLINE void write(Index first_row, Index token, const SumOf& sum_of) const {
    using V = Vec<float>;
    const Matrix<float> to = panel_at(projection.output, token).from(outputs.begin + first_row);
    const V factor = V::load(projection.rounded.scales + token);
    const float* own_scales = scales + first_row;
    const float* own_bias = bias + first_row;
    const Index count = outputs.size() - first_row;
    const bool adds = projection.adds;
    MASKWISE_UNROLL
    for (int row = 0; row < kCount; ++row) {
      if (row >= count) break;
      const V result = (to_floats(sum_of(row)) * V(own_scales[row]) * factor) + V(own_bias[row]);
      (adds ? result + V::load(to[row]) : result).store(to[row]);
    }
  }
};

template <class Unit, int kVectors>
void multiply_byte_tile(const Int8Product& p, Index first_row, Index token) {
  const Int8Tokens& input = p.projection.rounded;
  Words sums[Unit::kRows][kVectors];
  MASKWISE_UNROLL
  for (int index = 0; index < Unit::kRows * kVectors; ++index) {
    const int row = index / kVectors;
    sums[row][index % kVectors] = Words(Unit::kIsUnsigned ? p.offsets[first_row + row] : 0);
  }
  const Index place = first_row * kLineWords;
  const auto* coming =
      p.coming != nullptr ? reinterpret_cast<const std::byte*>(p.coming + place) : nullptr;
  add_word_products<Unit, Words, std::uint32_t>(
      sums, {p.weights + place, coming, kLineWords, Int8Product::kRows * kLineWords},
      {input.at(token), kLineWords},
      kVectorTokens < kLineWords ? kVectorTokens : kLineWords * input.words, input.words);
  MASKWISE_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    p.write<Unit::kRows>(first_row, token + (vector * kVectorTokens),
                         [&](int row) MASKWISE_INLINE_LAMBDA { return sums[row][vector]; });
  }
}

template <class Unit>
void multiply_bytes(const Int8Product& p) {
  for (Index token = p.tokens.begin; token < p.tokens.end; token += 2 * kVectorTokens) {
    for (Index row = 0; row < p.outputs.size(); row += Unit::kRows) {
      p.tokens.end - token > kVectorTokens ? multiply_byte_tile<Unit, 2>(p, row, token)
                                           : multiply_byte_tile<Unit, 1>(p, row, token);
    }
  }
}

inline void prefetch_constants(const LinearPart& part) {
  const Weights& weights = *part.projection->weights;
  for (Index row = part.outputs.begin; row < part.outputs.end; row += kLineWords) {
    prefetch(&weights.int8->offsets[row]);
    prefetch(&weights.int8->scales[row]);
  }
  if (weights.bias.data != nullptr) prefetch_row(weights.bias.part(part.outputs), 0);
}

/// Takes parts of one group and all inputs.
inline void project_bytes(LinearParts& parts, void (*multiply)(const Int8Product&)) {
  for (LinearPart part = parts.next(); part.projection != nullptr;) {
    const LinearPart next = parts.next();
    const Projection& projection = *part.projection;
    const Int8Matrix& matrix = *projection.weights->int8;
    const Index first_row = part.outputs.begin;
    float bias[Int8Product::kRows] = {};
    if (const Row& all = projection.weights->bias; all.data != nullptr)
      load_weights(all.part(part.outputs), bias);
    Int8Product product{matrix.group(first_row),
                        nullptr,
                        &matrix.offsets[first_row],
                        &matrix.scales[first_row],
                        bias,
                        projection,
                        part.outputs};
    if (next.projection != nullptr) {
      product.coming = next.projection->weights->int8->group(next.outputs.begin);
      prefetch_constants(next);
    }
    for (Index first = part.tokens.begin; first < part.tokens.end; first += kWidestPanel) {
      const Range tokens = overlap(part.tokens, {first, first + kWidestPanel});
      prefetch_copy(part, first);
      for (Index token = first; token < tokens.end; token += Int8Product::kTokens) {
        product.tokens = overlap(tokens, {token, token + Int8Product::kTokens});
        multiply(product);
        product.coming = nullptr;
      }
      for (Index token = first; token < tokens.end; token += kPanelTokens)
        activate(part, panel_at(projection.output, token).from(first_row));
    }
    copy_finished_group(part);
    part = next;
  }
}

template <class Unit>
constexpr Int8Unit int8_unit_on() {
  return {kSet, Unit::kIsUnsigned,
          [](LinearParts& parts) { project_bytes(parts, multiply_bytes<Unit>); }};
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
