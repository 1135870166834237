// The register tile for weights and states that hold several numbers in a word: bytes or bfloat16.
#pragma once

#include "cpu/kernels/encoder/token_lanes.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

MASKWISE_INLINE Words load_vector(const std::uint32_t* from) {
  return Vec<float>::load_words(from);
}
MASKWISE_INLINE Vec<float> load_vector(const float* from) { return Vec<float>::load(from); }

/// Rows of weights, a cache line at a time. Steps count words.
template <class Word>
struct WordRows {
  const Word* data;
  const std::byte* coming;  // Null, or rows with the same steps to fetch meanwhile.
  Index row_step;
  Index line_step;
};

/// Adds the products of Unit::kRows rows with one or two vectors of tokens. Of all shapes, that one
/// reads the least from the L2 cache, and has enough sums to hide the latency with one vector too.
template <class Unit, class Sum, class Word, int kVectors>
MASKWISE_NOINLINE void add_word_products(Sum (&totals)[Unit::kRows][kVectors], WordRows<Word> rows,
                                         Matrix<const Word> lanes, Index vector_step, Index words) {
  // Inlined beside the conversion of the sums, GCC keeps each in two registers and spills.
  Sum sums[Unit::kRows][kVectors];
  MASKWISE_UNROLL
  for (int index = 0; index < Unit::kRows * kVectors; ++index)
    sums[index / kVectors][index % kVectors] = totals[index / kVectors][index % kVectors];
  for (Index line = 0; line < words / kLineWords; ++line) {
    if (rows.coming != nullptr) {
      MASKWISE_UNROLL
      for (int row = 0; row < Unit::kRows; ++row)
        prefetch(rows.coming + (4 * ((line * rows.line_step) + (row * rows.row_step))));
    }
    const Word* weights = rows.data + (line * rows.line_step);
    MASKWISE_UNROLL_TWICE
    for (Index word = 0; word < kLineWords; ++word) {
      Sum tokens[kVectors];
      MASKWISE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        tokens[vector] = load_vector(lanes[(line * kLineWords) + word] + (vector * vector_step));
      MASKWISE_UNROLL
      for (int row = 0; row < Unit::kRows; ++row) {
        const Sum factor(weights[(row * rows.row_step) + word]);
        MASKWISE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector)
          sums[row][vector] = Unit::add_products(sums[row][vector], tokens[vector], factor);
      }
    }
  }
  MASKWISE_UNROLL
  for (int index = 0; index < Unit::kRows * kVectors; ++index)
    totals[index / kVectors][index % kVectors] = sums[index / kVectors][index % kVectors];
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
