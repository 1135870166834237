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

Layer check_layer(const EncoderLayer& layer, Index index, Index width, Index attention_width) {
  const auto vector = [&](const std::optional<ConstView>& array, Index size, const char* member,
                          const char* part) {
    return array ? check_floats(*array, {size}, {"layers", index, member, part}).row(0, 0, 0)
                 : Row{};
  };
  const auto linear = [&](const Linear& given, Index outputs, Index inputs, const char* member) {
    return cpu::Weights{
        check_floats(given.weight, {outputs, inputs}, {"layers", index, member, ".weight"}),
        vector(given.bias, outputs, member, ".bias")};
  };
  const auto norm = [&](const LayerNorm& given, const char* member) {
    if (!std::isfinite(given.epsilon) || given.epsilon < 0) {
      fail("encode: ", Name{"layers", index, member, ".epsilon"}, " is ", given.epsilon,
           "; expected a finite number, 0 or more.");
    }
    return cpu::Norm{vector(given.weight, width, member, ".weight"),
                     vector(given.bias, width, member, ".bias"), given.epsilon};
  };
  if (layer.activation > Activation::kRelu) {
    fail("encode: ", Name{"layers", index, ".activation"}, " is not an Activation.");
  }
  const Index inner = outputs_of(layer.up, {"layers", index, ".up.weight"});
  return {linear(layer.query, attention_width, width, ".query"),
          linear(layer.key, attention_width, width, ".key"),
          linear(layer.value, attention_width, width, ".value"),
          linear(layer.output, width, attention_width, ".output"),
          norm(layer.attention_norm, ".attention_norm"),
          linear(layer.up, inner, width, ".up"),
          linear(layer.down, width, inner, ".down"),
          norm(layer.feed_forward_norm, ".feed_forward_norm"),
          layer.activation};
}

void check_attention(const EncoderInputs& inputs, Index heads, Index attention_width) {
  if (heads < 1 || attention_width % heads != 0 || attention_width / heads > kLargestHead) {
    fail("encode: heads is ", heads, "; expected a number that divides the queries' ",
         attention_width, " features into heads of at most ", kLargestHead, ".");
  }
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
    over_scores(*inputs.bias, {batch, heads, length, length}, "bias");
    if (!is_float(inputs.bias->dtype)) {
      fail("encode: bias has dtype ", name(inputs.bias->dtype), "; expected a float type.");
    }
  }
  if (inputs.rotary) {
    const Index size = attention_width / heads;
    if (size % 2 != 0) fail("encode: the head size is ", size, "; rotary needs an even one.");
    check_floats(inputs.rotary->sines, {length, size / 2}, {"rotary.sines"});
    check_floats(inputs.rotary->cosines, {length, size / 2}, {"rotary.cosines"});
  }
}

}  // namespace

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
  check_attention(inputs, options.heads, attention_width);

  std::vector<Layer> checked;
  checked.reserve(layers.size());
  for (const EncoderLayer& layer : layers) {
    checked.push_back(check_layer(layer, std::ssize(checked), width, attention_width));
  }
  return checked;
}

}  // namespace maskwise::detail::encoder
