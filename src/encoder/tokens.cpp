// Drops a batch's padding, and puts it back.
#include "encoder/tokens.h"

#include "cpu/block.h"

namespace maskwise::detail::encoder {

RealTokens::RealTokens(const EncoderInputs& inputs) : length_(inputs.hidden.shape[1]), starts_{0} {
  constexpr std::uint8_t kReal = 1;
  const Tensor real = align_right(inputs.real.value_or(view(&kReal, DType::kBool, {})));
  with_integer_type(real.dtype, [&]<class Flag>(Flag) {
    for (Index row = 0; row < inputs.hidden.shape[0]; ++row) {
      const Row flags = real.row(0, 0, row);
      for (Index position = 0; position < length_; ++position) {
        if (flags.at<Flag>(position) != 0) positions_.push_back(position);
      }
      starts_.push_back(count());
      rows_.resize(count(), row);
    }
  });
}

bool RealTokens::has_holes() const {
  for (Index token = 1; token < count(); ++token) {
    if (rows_[token] == rows_[token - 1] && positions_[token] > positions_[token - 1] + 1)
      return true;
  }
  return false;
}

std::vector<Index> RealTokens::offsets(Index batch_stride, Index position_stride,
                                       Range tokens) const {
  std::vector<Index> offsets(tokens.size());
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    offsets[token - tokens.begin] =
        (rows_[token] * batch_stride) + (positions_[token] * position_stride);
  }
  return offsets;
}

void RealTokens::read(const ConstView& from, const cpu::TokenLanes& to, const Runtime& runtime,
                      Index first_token) const {
  const Tensor array = align_right(from);
  const std::vector<Index> places = offsets(from.rank == 3 ? array.strides[1] : 0, array.strides[2],
                                            {first_token, first_token + to.tokens});
  cpu::read_tokens({array.row(0, 0, 0), places.data()}, to, runtime);
}

void RealTokens::write(const cpu::TokenLanes& from, const View& to, const Runtime& runtime) const {
  const Tensor array = align_right(to);
  const std::vector<Index> places = offsets(array.strides[1], array.strides[2], {0, count()});
  cpu::write_tokens(from, {array.row(0, 0, 0), places.data()}, runtime);
  for (Index row = 0, token = 0; row < batch(); ++row) {
    for (Index position = 0; position < length_; ++position) {
      if (token < starts_[row + 1] && positions_[token] == position) {
        ++token;
      } else {
        cpu::fill_row(array.row(0, row, position), 0);
      }
    }
  }
}

}  // namespace maskwise::detail::encoder
