// Checks the shapes and types of the encoder's weights, inputs and outputs.
#include "encoder/check.h"

#include <cmath>

#include "../check.h"
#include "base/error.h"

namespace maskwise::detail::encoder {
namespace {

constexpr Index kLargestHead = 4096;

/// An argument's name, which is only put together for an error.
struct Name {
  const char* argument;
  Index index = -1;
  const char* member = "";
  const char* part = "";

  bool is_weight() const { return *member != '\0'; }
};

std::ostream& operator<<(std::ostream& stream, const Name& name) {
  stream << name.argument;
  if (name.index >= 0) stream << '[' << name.index << ']';
  return stream << name.member << name.part;
}

void check_rank(const ConstView& array, int rank, const Name& name) {
  if (array.rank != rank)
    fail("encode: ", name, " has ", array.rank, " axes; expected ", rank, ".");
  if (array.device != kHost) fail("encode: ", name, " is on a GPU; expected ordinary memory.");
  ConstView checked = array;
  if (name.is_weight()) checked.dtype = DType::kUInt8;  // Any address will do.
  check_view(checked, name.argument);
}

void check_sizes(const ConstView& array, std::initializer_list<Index> shape, const Name& name) {
  check_rank(array, static_cast<int>(shape.size()), name);
  if (std::equal(shape.begin(), shape.end(), array.shape.begin())) return;
  fail("encode: ", name, " has shape ", shape_text(array), "; expected ",
       shape_text(view(array.data, array.dtype, shape)), ".");
}

Tensor check_floats(const ConstView& array, std::initializer_list<Index> shape, const Name& name) {
  if (!is_float(array.dtype) || array.dtype == DType::kFloat64) {
    fail("encode: ", name, " has dtype ", detail::name(array.dtype),
         "; expected float32, bfloat16 or float16.");
  }
  check_sizes(array, shape, name);
  return align_right(array);
}

/// The number of rows of a weight that sets a width.
Index outputs_of(const Linear& linear, const Name& name) {
  check_rank(linear.weight, 2, name);
  if (linear.weight.shape[0] == 0) fail("encode: ", name, " has no rows; expected 1 or more.");
  return linear.weight.shape[0];
}

void check_rotary(const Rotary& rotary, const ConstView& hidden, Index head_size, Name name) {
  if (head_size % 2 != 0)
    fail("encode: the head size is ", head_size, "; rotary needs an even one.");
  for (const ConstView* table : {&rotary.sines, &rotary.cosines}) {
    name.part = table == &rotary.sines ? ".sines" : ".cosines";
    if (table->rank == 3) {
      check_floats(*table, {hidden.shape[0], hidden.shape[1], head_size / 2}, name);
    } else {
      check_floats(*table, {hidden.shape[1], head_size / 2}, name);
    }
    check_view(*table, "rotary");
  }
}

Row check_vector(const std::optional<ConstView>& array, Index size, const Name& name) {
  return array ? check_floats(*array, {size}, name).row(0, 0, 0) : Row{};
}

cpu::Norm check_norm(const LayerNorm& given, Index size, const Name& name) {
  const auto part = [&](const char* text) {
    return Name{name.argument, name.index, name.member, text};
  };
  if (!std::isfinite(given.epsilon) || given.epsilon < 0) {
    fail("encode: ", part(".epsilon"), " is ", given.epsilon,
         "; expected a finite number, 0 or more.");
  }
  if (given.kind > NormKind::kNone) fail("encode: ", part(".kind"), " is not a NormKind.");
  return {check_vector(given.weight, size, part(".weight")),
          check_vector(given.bias, size, part(".bias")),
          given.epsilon,
          given.kind,
          given.adds_one,
          size};
}

class LayerChecker {
 public:
  LayerChecker(const EncoderLayer& first, const EncoderInputs& inputs,
               const EncoderOptions& options)
      : inputs_(inputs),
        is_int8_(first.query.int8.has_value()),
        width_(inputs.hidden.shape[2]),
        query_width_(first.query.weight.shape[0]),
        head_size_(query_width_ / options.heads),
        key_width_(head_size_ * options.key_heads.value_or(options.heads)) {
    if (inputs.rotary) check_rotary(*inputs.rotary, inputs.hidden, head_size_, {"rotary"});
  }

  Layer next(const EncoderLayer& layer) {
    ++index_;
    if (layer.activation > Activation::kRelu) {
      fail("encode: ", name(".activation"), " is not an Activation.");
    }
    if (std::min(layer.left.value_or(0), layer.right.value_or(0)) < 0) {
      fail("encode: ", name(""), " has a negative left or right; expected 0 or more, or none.");
    }
    if (layer.rotary) check_rotary(*layer.rotary, inputs_.hidden, head_size_, name(".rotary"));
    const std::optional<Rotary>& rotary = layer.rotary ? layer.rotary : inputs_.rotary;
    const Index inner = outputs_of(layer.up, name(".up.weight"));
    return {linear(layer.query, query_width_, width_, ".query"),
            linear(layer.key, key_width_, width_, ".key"),
            linear(layer.value, key_width_, width_, ".value"),
            linear(layer.output, width_, query_width_, ".output"),
            norm(layer.attention_norm, width_, ".attention_norm"),
            linear(layer.up, inner, width_, ".up"),
            linear(layer.down, width_, inner, ".down"),
            norm(layer.feed_forward_norm, width_, ".feed_forward_norm"),
            layer.activation,
            layer.gate ? std::optional(linear(*layer.gate, inner, width_, ".gate")) : std::nullopt,
            norm(layer.query_norm, head_size_, ".query_norm"),
            norm(layer.key_norm, head_size_, ".key_norm"),
            norm(layer.output_norm, width_, ".output_norm"),
            norm(layer.down_norm, width_, ".down_norm"),
            {layer.left, layer.right},
            rotary ? &*rotary : nullptr};
  }

 private:
  Name name(const char* member, const char* part = "") const {
    return {"layers", index_, member, part};
  }

  cpu::Weights linear(const Linear& given, Index outputs, Index inputs, const char* member) const {
    const cpu::Weights weights{
        check_floats(given.weight, {outputs, inputs}, name(member, ".weight")),
        check_vector(given.bias, outputs, name(member, ".bias")),
        given.int8 ? &given.int8->data() : nullptr};
    if (given.int8.has_value() != is_int8_) {
      fail("encode: ", name(member, ".int8"), is_int8_ ? " is missing" : " is set",
           "; expected one for all linear layers, or for none.");
    }
    if (is_int8_ && (weights.int8->outputs != outputs || weights.int8->inputs != inputs)) {
      fail("encode: ", name(member, ".int8"), " was made from a weight of another shape.");
    }
    return weights;
  }

  cpu::Norm norm(const LayerNorm& given, Index size, const char* member) const {
    return check_norm(given, size, name(member));
  }

  std::optional<cpu::Norm> norm(const std::optional<LayerNorm>& given, Index size,
                                const char* member) const {
    return given ? std::optional(norm(*given, size, member)) : std::nullopt;
  }

  const EncoderInputs& inputs_;
  bool is_int8_;
  Index width_;
  Index query_width_;
  Index head_size_;
  Index key_width_;
  Index index_ = -1;
};

void check_attention(const EncoderInputs& inputs, const EncoderOptions& options,
                     Index attention_width) {
  const Index heads = options.heads;
  if (heads < 1 || attention_width % heads != 0 || attention_width / heads > kLargestHead) {
    fail("encode: heads is ", heads, "; expected a number that divides the queries' ",
         attention_width, " features into heads of at most ", kLargestHead, ".");
  }
  if (const Index keys = options.key_heads.value_or(1); keys < 1 || heads % keys != 0) {
    fail("encode: key_heads is ", keys, "; expected a number that divides the ", heads, " heads.");
  }
  if (!std::isfinite(options.scale.value_or(1))) fail("encode: scale is not finite.");
  const Index batch = inputs.hidden.shape[0];
  const Index length = inputs.hidden.shape[1];
  check_shape({batch, heads, length, length});
  if (inputs.real) {
    check_sizes(*inputs.real, {batch, length}, {"real"});
    if (is_float(inputs.real->dtype)) {
      fail("encode: real has dtype ", name(inputs.real->dtype), "; expected bool or integers.");
    }
  }
  if (inputs.bias) {
    check_rank(*inputs.bias, inputs.bias->rank, {"bias"});
    inputs.bias_is_relative ? check_table(inputs.bias, {1, heads, length, length})
                            : over_scores(*inputs.bias, {batch, heads, length, length}, "bias");
    if (!is_float(inputs.bias->dtype)) {
      fail("encode: bias has dtype ", name(inputs.bias->dtype), "; expected a float type.");
    }
  }
}

}  // namespace

std::optional<CheckedEmbeddings> check_embeddings(const EncoderInputs& inputs,
                                                  const RealTokens& tokens) {
  if (!inputs.embeddings) return {};
  const auto& [lookups, norm] = *inputs.embeddings;
  const Index width = inputs.hidden.shape[2];
  if (lookups.empty()) fail("encode: embeddings has no lookups; expected 1 or more.");
  CheckedEmbeddings checked{{}, {}, check_norm(norm, width, {"embeddings", -1, ".norm"})};
  for (Index index = 0; const auto& [table, ids] : lookups) {
    const Tensor rows = check_floats(table, {table.shape[0], width}, {"lookups", index, ".table"});
    const Name name{"lookups", index++, "", ".ids"};
    check_rank(ids, 2, name);
    check_broadcast(ids, {1, 1, tokens.batch(), tokens.length()}, "ids");
    if (is_float(ids.dtype) || ids.dtype == DType::kBool)
      fail("encode: ", name, " must be integers.");
    const Tensor places = align_right(ids);
    checked.first_rows.push_back(rows.row(0, 0, 0));
    checked.offsets.push_back(
        tokens.offsets(places.strides[2], places.strides[3], {0, tokens.count()}));
    for (Index& offset : checked.offsets.back()) {
      const Index id = Row{places.data + offset, ids.dtype}.integer(0);
      if (id < 0 || id >= table.shape[0])
        fail("encode: ", name, " holds ", id, ", but its table has ", table.shape[0], " rows.");
      offset = id * rows.strides[2];
    }
  }
  return checked;
}

Tensor check_int8_source(const ConstView& weight) {
  const Tensor matrix =
      check_floats(weight, {weight.shape[0], weight.shape[1]}, {"Int8Weight", -1, "'s weight"});
  if (weight.shape[0] == 0 || weight.shape[1] == 0 || weight.shape[1] > cpu::kMostInt8Inputs) {
    fail("encode: Int8Weight's weight has shape ", shape_text(weight),
         "; expected 1 or more outputs, and 1 to ", cpu::kMostInt8Inputs, " inputs.");
  }
  return matrix;
}

std::vector<Layer> check_call(std::span<const EncoderLayer> layers, const EncoderInputs& inputs,
                              const EncoderOptions& options, std::span<const View> outputs) {
  check_runtime(options.runtime);
  if (options.runtime.gpu) fail("encode: runtime names a GPU, but encode runs on the CPU only.");
  if (outputs.empty() || outputs.size() > layers.size()) {
    fail("encode: there are ", outputs.size(), " outputs for ", layers.size(),
         " layers; expected at least one, and at most one for each layer.");
  }
  check_rank(inputs.hidden, 3, {"hidden"});
  const auto [batch, length, width, unused] = inputs.hidden.shape;
  check_floats(inputs.hidden, {batch, length, width}, {"hidden"});
  if (width == 0) fail("encode: hidden has no features; expected 1 or more.");
  for (Index index = 0; index < std::ssize(outputs); ++index) {
    check_floats(outputs[index], {batch, length, width}, {"outputs", index});
  }
  const Index attention_width = outputs_of(layers[0].query, {"layers", 0, ".query.weight"});
  check_attention(inputs, options, attention_width);

  std::vector<Layer> checked;
  checked.reserve(layers.size());
  LayerChecker checker(layers[0], inputs, options);
  for (const EncoderLayer& layer : layers) checked.push_back(checker.next(layer));
  return checked;
}

}  // namespace maskwise::detail::encoder
