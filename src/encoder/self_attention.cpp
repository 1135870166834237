// Lays out the rows of the encoder's attention, and calls it.
#include "encoder/self_attention.h"

#include "base/parallel.h"

namespace maskwise::detail::encoder {

SelfAttention::SelfAttention(Scratch& scratch, const RealTokens& tokens,
                             const EncoderInputs& inputs, const EncoderOptions& options,
                             Index width)
    : tokens_(tokens),
      inputs_(inputs),
      runtime_(options.runtime),
      is_packed_(inputs.mask.node() == nullptr && !inputs.bias),
      shape_(is_packed_ ? Shape{1, options.heads, tokens.count(), tokens.count()}
                        : Shape{tokens.batch(), options.heads, tokens.length(), tokens.length()}),
      width_(width),
      // With an odd number of cache lines in a row, the kernels read keys and values in place.
      stride_((divide_up(width, 16) | 1) * 16),
      plan_(make_plan()) {
  for (float*& array : arrays_) array = scratch.take<float>(shape_.batch * shape_.keys * stride_);
  const Index bytes = stride_ * Index{sizeof(float)};
  offsets_ = tokens.offsets(tokens.length() * bytes, bytes);
  for (Index token = 0; is_packed_ && token < tokens.count(); ++token) {
    offsets_[token] = token * bytes;
  }
}

Plan SelfAttention::make_plan() const {
  if (is_packed_) return plan(ragged(tokens_.starts()), shape_, runtime_);
  std::vector<Index> ids(shape_.batch * shape_.keys, -1);
  for (const Index place : tokens_.offsets(shape_.keys, 1)) ids[place] = 0;
  const ConstView real = view(ids.data(), DType::kInt64, {shape_.batch, shape_.keys});
  return plan(inputs_.mask & documents(real), shape_, runtime_);
}

cpu::TokenRows SelfAttention::rows(Array array) const {
  return {{reinterpret_cast<std::byte*>(arrays_[array]), DType::kFloat32, width_, sizeof(float)},
          offsets_.data()};
}

View SelfAttention::heads_of(Array array) const {
  const Index size = width_ / shape_.heads;
  return {{.data = arrays_[array],
           .rank = 4,
           .shape = {shape_.batch, shape_.heads, shape_.keys, size},
           .strides = {shape_.keys * stride_, size, stride_, 1}}};
}

void SelfAttention::attend() const {
  if (inputs_.rotary) rotate(*inputs_.rotary);
  forward({heads_of(kQueries), heads_of(kKeys), heads_of(kValues), inputs_.bias}, plan_,
          {.runtime = runtime_}, {heads_of(kResults)});
}

void SelfAttention::rotate(const Rotary& rotary) const {
  const Tensor sines = align_right(rotary.sines);
  const Tensor cosines = align_right(rotary.cosines);
  const Index size = width_ / shape_.heads;
  const auto nanoseconds = static_cast<double>(tokens_.count() * width_);
  parallel_for(sized_for(runtime_, nanoseconds), tokens_.count(), [&](Index token) {
    for (Index pair = 0; pair < size / 2; ++pair) {
      const auto sine = sines.row(0, 0, tokens_.position(token)).get<float>(pair);
      const auto cosine = cosines.row(0, 0, tokens_.position(token)).get<float>(pair);
      for (const Array array : {kQueries, kKeys, kValues}) {
        if (array == kValues && !rotary.turns_values) break;
        auto* row = reinterpret_cast<float*>(rows(array)[token].data);
        for (Index feature = 2 * pair; feature < width_; feature += size) {
          const float x = row[feature];
          const float y = row[feature + 1];
          row[feature] = (x * cosine) - (y * sine);
          row[feature + 1] = (y * cosine) + (x * sine);
        }
      }
    }
  });
}

}  // namespace maskwise::detail::encoder
