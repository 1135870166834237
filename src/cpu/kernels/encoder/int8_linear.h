// The encoder's linear layers for int8 weights: a group of rows times two strips of tokens.
#pragma once

#include <bit>

#include "cpu/kernels/encoder/linear_results.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

struct Int8Product {
  static constexpr Index kRows = Int8Matrix::kGroupRows;
  static constexpr Index kTokens = 2 * kLineWords;

  const std::uint32_t* weights;
  const std::uint32_t* coming;  // Null, or a group of weights to fetch meanwhile.
  const std::uint32_t* offsets;
  Int8Tokens input;
  Range tokens;
  Matrix<std::uint32_t> sums;
};

MASKWISE_INLINE Words words_at(const std::uint32_t* from) { return Vec<float>::load_words(from); }

/// Two vectors of tokens against many rows read the least from the L2 cache.
template <class Unit, int kVectors>
MASKWISE_NOINLINE void multiply_byte_tile(const Int8Product& p, Index first_row, Index token) {
  constexpr int kRows = Unit::kRows;
  Words sums[kRows][kVectors];
  const std::uint32_t* lanes[kVectors];
  MASKWISE_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    lanes[vector] = p.input.at(token + (vector * kVectorTokens));
    MASKWISE_UNROLL
    for (int row = 0; row < kRows; ++row)
      sums[row][vector] = Words(Unit::kIsUnsigned ? p.offsets[first_row + row] : 0);
  }
  for (Index line = 0; line < p.input.words; line += kLineWords) {
    const Index place = (line * Int8Product::kRows) + (first_row * kLineWords);
    if (p.coming != nullptr) {
      MASKWISE_UNROLL
      for (int row = 0; row < kRows; ++row) prefetch(p.coming + place + (row * kLineWords));
    }
    const std::uint32_t* weights = p.weights + place;
    MASKWISE_UNROLL_TWICE
    for (Index word = 0; word < kLineWords; ++word) {
      Words tokens[kVectors];
      MASKWISE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        tokens[vector] = words_at(lanes[vector] + ((line + word) * kLineWords));
      MASKWISE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Words four(weights[(row * kLineWords) + word]);
        MASKWISE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector)
          sums[row][vector] = Unit::add_products(sums[row][vector], tokens[vector], four);
      }
    }
  }
  const Matrix<std::uint32_t> to = p.sums.from(first_row, token - p.tokens.begin);
  MASKWISE_UNROLL
  for (int index = 0; index < kRows * kVectors; ++index) {
    const Words sum = sums[index / kVectors][index % kVectors];
    std::memcpy(to[index / kVectors] + (index % kVectors * kVectorTokens), &sum, sizeof(sum));
  }
}

template <class Unit>
void multiply_bytes(const Int8Product& p) {
  for (Index token = p.tokens.begin; token < p.tokens.end; token += 2 * kVectorTokens) {
    for (Index row = 0; row < Int8Product::kRows; row += Unit::kRows) {
      p.tokens.end - token > kVectorTokens ? multiply_byte_tile<Unit, 2>(p, row, token)
                                           : multiply_byte_tile<Unit, 1>(p, row, token);
    }
  }
}

/// Takes parts of one group and all inputs.
class Int8Linear {
  using V = Vec<float>;

 public:
  static void run(LinearParts& parts, void (*multiply)(const Int8Product&)) {
    alignas(64) std::uint32_t sums[Int8Product::kRows * Int8Product::kTokens];
    for (LinearPart part = parts.next(); part.projection != nullptr;) {
      const LinearPart next = parts.next();
      const Projection& projection = *part.projection;
      Int8Product product{weights_of(part),
                          next.projection != nullptr ? weights_of(next) : nullptr,
                          projection.weights->int8->offsets.data() + part.outputs.begin,
                          projection.rounded,
                          {},
                          {sums, Int8Product::kTokens}};
      float bias[Int8Product::kRows] = {};
      if (const Row& all = projection.weights->bias; all.data != nullptr)
        load_weights(all.part(part.outputs), bias);
      for (Index first = part.tokens.begin; first < part.tokens.end; first += kWidestPanel) {
        const Range tokens = overlap(part.tokens, {first, first + kWidestPanel});
        prefetch_copy(part, first);
        for (Index token = first; token < tokens.end; token += Int8Product::kTokens) {
          product.tokens = overlap(tokens, {token, token + Int8Product::kTokens});
          multiply(product);
          product.coming = nullptr;
          scale(part, product, bias);
        }
        for (Index token = first; token < tokens.end; token += kPanelTokens)
          activate(part, panel_at(projection.output, token).from(part.outputs.begin));
      }
      copy_finished_group(part);
      part = next;
    }
  }

 private:
  static const std::uint32_t* weights_of(const LinearPart& part) {
    return part.projection->weights->int8->group(part.outputs.begin);
  }

  static void scale(const LinearPart& part, const Int8Product& product, const float* bias) {
    const float* scales = part.projection->weights->int8->scales.data() + part.outputs.begin;
    const Index rows = part.outputs.size();
    const bool adds = part.projection->adds;
    for (Index token = product.tokens.begin; token < product.tokens.end; token += kVectorTokens) {
      const Matrix<float> to = panel_at(part.projection->output, token).from(part.outputs.begin);
      const Matrix<std::uint32_t> sums = product.sums.from(0, token - product.tokens.begin);
      const V factor = V::load(product.input.scales + token);
      for (Index row = 0; row < rows; ++row) {
        const V result = (to_floats(words_at(sums[row])) * V(scales[row]) * factor) + V(bias[row]);
        (adds ? result + V::load(to[row]) : result).store(to[row]);
      }
    }
  }
};

template <class Unit>
constexpr Int8Unit int8_unit_on() {
  return {kSet, Unit::kIsUnsigned,
          [](LinearParts& parts) { Int8Linear::run(parts, multiply_bytes<Unit>); }};
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
