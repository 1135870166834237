// The encoder's attention: its queries, keys, values and results as rows, and one plan for all
// layers.
#pragma once

#include <maskwise/attention.h>

#include "base/scratch.h"
#include "encoder/tokens.h"

namespace maskwise::detail::encoder {

class SelfAttention {
 public:
  enum Array : std::uint8_t { kQueries, kKeys, kValues, kResults, kArrays };

  SelfAttention(Scratch& scratch, const RealTokens& tokens, const EncoderInputs& inputs,
                const EncoderOptions& options, Index width);

  cpu::TokenRows rows(Array array) const;
  void attend() const;

 private:
  View heads_of(Array array) const;
  Plan make_plan() const;
  void rotate(const Rotary& rotary) const;

  const RealTokens& tokens_;
  const EncoderInputs& inputs_;
  const Runtime& runtime_;
  // Rows lie end to end, as one batch row, unless a mask or bias has to find them by position. The
  // rows of padding are then never written, and hidden.
  bool is_packed_;
  Shape shape_;
  Index width_;
  Index stride_;
  std::array<float*, kArrays> arrays_{};
  std::vector<Index> offsets_;
  Plan plan_;
};

}  // namespace maskwise::detail::encoder
