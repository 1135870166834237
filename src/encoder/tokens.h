// The real tokens of a padded batch, numbered row by row.
#pragma once

#include <maskwise/encoder.h>

#include <vector>

#include "cpu/encoder.h"

namespace maskwise::detail::encoder {

class RealTokens {
 public:
  explicit RealTokens(const EncoderInputs& inputs);

  Index batch() const { return std::ssize(starts_) - 1; }
  Index length() const { return length_; }
  Index count() const { return std::ssize(positions_); }
  Index position(Index token) const { return positions_[token]; }
  /// Whether any row has padding between its real tokens.
  bool has_holes() const;
  /// Each batch row's first token, and then their count.
  const std::vector<Index>& starts() const { return starts_; }

  /// Where these tokens lie in an array with these strides for batch and position.
  std::vector<Index> offsets(Index batch_stride, Index position_stride, Range tokens) const;

  /// Moves states from and to a [B, L, width] array. Writing leaves zeros at padding.
  void read(const ConstView& from, const cpu::TokenLanes& to, const Runtime& runtime,
            Index first_token = 0) const;
  void write(const cpu::TokenLanes& from, const View& to, const Runtime& runtime) const;

 private:
  Index length_;
  std::vector<Index> starts_;
  std::vector<Index> rows_;
  std::vector<Index> positions_;
};

}  // namespace maskwise::detail::encoder
