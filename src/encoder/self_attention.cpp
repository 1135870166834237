// Lays out the rows of the encoder's attention, and calls it.
#include "encoder/self_attention.h"

#include <algorithm>

#include "../check.h"
#include "base/parallel.h"
#include "cpu/kernels.h"

namespace maskwise::detail::encoder {
namespace {

/// What holds inside each sequence.
Mask rule_of(const Layer& layer, const EncoderInputs& inputs) {
  const auto [left, right] = layer.window;
  const Mask seen = left || right ? window(left, right) : Mask();
  return inputs.bias && inputs.bias_is_relative ? seen & relative_bias() : seen;
}

bool has_pair_bias(const EncoderInputs& inputs) { return inputs.bias && !inputs.bias_is_relative; }

/// Where the linear layers round their inputs as much or more, attention may use bfloat16.
DType row_type(const Layer& layer, const EncoderInputs& inputs, const Runtime& runtime) {
  const bool is_bfloat16 =
      inputs.hidden.dtype == DType::kBFloat16 && layer.query.matrix.dtype == DType::kBFloat16;
  const bool has_products = cpu::bf16_kernels_for(runtime.instruction_set) != nullptr;
  return has_products && (is_bfloat16 || layer.query.int8 != nullptr) ? DType::kBFloat16
                                                                      : DType::kFloat32;
}

}  // namespace

SelfAttention::SelfAttention(Scratch& scratch, const RealTokens& tokens,
                             std::span<const Layer> layers, const EncoderInputs& inputs,
                             const EncoderOptions& options)
    : tokens_(tokens),
      inputs_(inputs),
      options_(options),
      is_apart_(layers[0].query.int8 != nullptr && inputs.mask.node() == nullptr &&
                !(has_pair_bias(inputs) && tokens.has_holes())),
      is_packed_(is_apart_ || (inputs.mask.node() == nullptr && !has_pair_bias(inputs))),
      dtype_(row_type(layers[0], inputs, options.runtime)),
      shape_(is_packed_ ? Shape{1, options.heads, tokens.count(), tokens.count()}
                        : Shape{tokens.batch(), options.heads, tokens.length(), tokens.length()}),
      group_(layers[0].query.outputs() / layers[0].key.outputs()),
      head_size_(layers[0].query.outputs() / options.heads),
      // With an odd number of cache lines in a row, the kernels read keys and values in place.
      stride_((divide_up(width_of(kQueries) * size_of(dtype_), 64) | 1) * 64),
      offsets_(tokens.offsets(tokens.length() * stride_, stride_, {0, tokens.count()})) {
  for (std::byte*& array : arrays_)
    array = scratch.take<std::byte>(shape_.batch * shape_.keys * stride_);
  for (Index token = 0; is_packed_ && token < tokens.count(); ++token)
    offsets_[token] = token * stride_;
  is_apart_ ? cut_into_pieces() : make_plans(layers);
}

void SelfAttention::make_plans(std::span<const Layer> layers) {
  std::vector<Index> ids(shape_.batch * shape_.keys, -1);
  for (const Index offset : offsets_) ids[offset / stride_] = 0;
  const ConstView real = view(ids.data(), DType::kInt64, {shape_.batch, shape_.keys});
  const Mask within = is_packed_ ? ragged(tokens_.starts()) : inputs_.mask & documents(real);
  for (const Layer& layer : layers) {
    if (plans_.contains(layer.window)) continue;
    plans_.emplace(layer.window, plan(within & rule_of(layer, inputs_), shape_, options_.runtime));
  }
}

/// A text's pieces depend on its length alone. The longest come first.
void SelfAttention::cut_into_pieces() {
  constexpr double kWorthACall = 10e3;  // Nanoseconds.
  const auto length_of = [&](Index row) {
    return tokens_.starts()[row + 1] - tokens_.starts()[row];
  };
  for (Index row = 0; row < tokens_.batch(); ++row) {
    const auto length = static_cast<double>(length_of(row));
    if (length == 0) continue;
    const double one_head = 0.03 * (length + 32) * (length + 32) * static_cast<double>(head_size_);
    const auto wanted = static_cast<Index>(kWorthACall / one_head);
    const Index heads = wanted <= 1 ? 1 : round_up(wanted, group_);
    for (Index first = 0; first < shape_.heads; first += heads) {
      pieces_.push_back({row, {first, std::min(first + heads, shape_.heads)}});
    }
    nanoseconds_ += one_head * static_cast<double>(shape_.heads);
  }
  std::ranges::stable_sort(pieces_, std::greater(),
                           [&](const Piece& x) { return length_of(x.row); });
}

Index SelfAttention::width_of(int array) const {
  return head_size_ * shape_.heads / (array == kKeys || array == kValues ? group_ : 1);
}

cpu::TokenRows SelfAttention::rows(int array) const {
  return {{arrays_[array], dtype_, width_of(array), size_of(dtype_)}, offsets_.data()};
}

View SelfAttention::heads_of(Array array, Range heads, Range tokens) const {
  if (array == kKeys || array == kValues)
    heads = {heads.begin / group_, divide_up(heads.end, group_)};
  const Index element = size_of(dtype_);
  return {{.data = arrays_[array] + (tokens.begin * stride_) + (heads.begin * head_size_ * element),
           .dtype = dtype_,
           .rank = 4,
           .shape = {shape_.batch, heads.size(), tokens.size(), head_size_},
           .strides = {shape_.keys * stride_ / element, head_size_, stride_ / element, 1}}};
}

void SelfAttention::attend(const Layer& layer) const {
  const Runtime& runtime = options_.runtime;
  if (is_apart_) {
    const Runtime alone = on_one_thread(runtime);
    parallel_for(sized_for(runtime, nanoseconds_), std::ssize(pieces_),
                 [&](Index index) { attend(layer, pieces_[index], alone); });
    return;
  }
  const auto all = [&](Array array) {
    return heads_of(array, {0, shape_.heads}, {0, shape_.keys});
  };
  forward({all(kQueries), all(kKeys), all(kValues), inputs_.bias}, plans_.at(layer.window),
          {.scale = options_.scale, .runtime = runtime}, {all(kResults)});
}

void SelfAttention::attend(const Layer& layer, const Piece& piece, const Runtime& runtime) const {
  const Range tokens{tokens_.starts()[piece.row], tokens_.starts()[piece.row + 1]};
  const auto part = [&](Array array) { return heads_of(array, piece.heads, tokens); };
  Inputs inputs{part(kQueries), part(kKeys), part(kValues)};
  if (inputs_.bias) {
    const Tensor bias = align_right(*inputs_.bias);
    const bool is_table = inputs_.bias_is_relative;
    const Index first = is_table ? 0 : tokens_.position(tokens.begin);
    const Index element = size_of(bias.dtype);
    inputs.bias = {.data = bias.row(piece.row, piece.heads.begin, first).part({first, first}).data,
                   .dtype = bias.dtype,
                   .rank = 3,
                   .shape = {piece.heads.size(), is_table ? 1 : tokens.size(),
                             is_table ? bias.shape[3] : tokens.size()},
                   .strides = {bias.strides[1] / element, bias.strides[2] / element,
                               bias.strides[3] / element}};
  }
  forward(inputs, rule_of(layer, inputs_), {.scale = options_.scale, .runtime = runtime},
          {part(kResults)});
}

}  // namespace maskwise::detail::encoder
