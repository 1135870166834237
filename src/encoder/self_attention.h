// The encoder's attention: its queries, keys, values and results as rows, and its plans.
#pragma once

#include <maskwise/attention.h>

#include <map>

#include "base/scratch.h"
#include "encoder/check.h"
#include "encoder/tokens.h"

namespace maskwise::detail::encoder {

class SelfAttention {
 public:
  enum Array : std::uint8_t { kQueries, kKeys, kValues, kResults, kArrays };

  SelfAttention(Scratch& scratch, const RealTokens& tokens, std::span<const Layer> layers,
                const EncoderInputs& inputs, const EncoderOptions& options);

  cpu::TokenRows rows(int array) const;
  void attend(const Layer& layer) const;

 private:
  /// Some heads of one batch row.
  struct Piece {
    Index row;
    Range heads;
  };

  void make_plans(std::span<const Layer> layers);
  void cut_into_pieces();
  void attend(const Layer& layer, const Piece& piece, const Runtime& runtime) const;
  View heads_of(Array array, Range heads, Range tokens) const;
  Index width_of(int array) const;

  const RealTokens& tokens_;
  const EncoderInputs& inputs_;
  const EncoderOptions& options_;
  // A last bit of attention can tip a rounding to int8, and that spreads through the layers. So
  // there each text has calls of its own, which nothing else in its batch has any effect on.
  bool is_apart_;
  // Rows lie end to end, as one batch row, unless a mask or bias has to find them by position. The
  // rows of padding are then never written, and hidden.
  bool is_packed_;
  DType dtype_;
  Shape shape_;
  Index group_;
  Index head_size_;
  Index stride_;
  std::array<std::byte*, kArrays> arrays_{};
  std::vector<Index> offsets_;
  std::map<decltype(Layer::window), Plan> plans_;
  std::vector<Piece> pieces_;
  double nanoseconds_ = 0;
};

}  // namespace maskwise::detail::encoder
