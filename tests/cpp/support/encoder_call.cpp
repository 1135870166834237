// Makes calls of the encoder, and works them out one token at a time.
#include "support/encoder_call.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

namespace maskwise::test {
namespace {

using Vector = std::vector<double>;

constexpr double kEpsilon = 1e-3;

std::optional<ConstView> vector_view(const std::optional<Array>& array) {
  return array ? std::optional<ConstView>(array->view({3})) : std::nullopt;
}

double bias_of(const Parameters& parameters, Index index) {
  return parameters.bias ? parameters.bias->get({0, 0, 0, index}) : 0;
}

std::vector<Vector> linear(const Parameters& parameters, const std::vector<Vector>& tokens) {
  const Vector weights = parameters.weight.values();
  std::vector<Vector> results(tokens.size(), Vector(parameters.weight.shape()[2]));
  for (std::size_t token = 0; token < tokens.size(); ++token) {
    const double* weight = weights.data();
    for (Index output = 0; double& sum : results[token]) {
      sum = bias_of(parameters, output++);
      for (const double input : tokens[token]) sum += *weight++ * input;
    }
  }
  return results;
}

std::vector<Vector> norm(const std::optional<Parameters>& given, std::vector<Vector> tokens) {
  if (!given) return tokens;
  const Index size = given->weight.shape()[3];
  for (Vector& token : tokens) {
    for (std::size_t first = 0; first < token.size(); first += size) {
      const std::span part = std::span(token).subspan(first, size);
      const auto count = static_cast<double>(size);
      double mean = 0;
      double variance = 0;
      for (const double x : part) mean += given->kind == NormKind::kStandard ? x / count : 0;
      for (const double x : part) variance += (x - mean) * (x - mean) / count;
      for (Index index = 0; double& x : part) {
        if (given->kind != NormKind::kNone) x = (x - mean) / std::sqrt(variance + kEpsilon);
        x *= given->weight.get({0, 0, 0, index}) + (given->adds_one ? 1 : 0);
        x += bias_of(*given, index++);
      }
    }
  }
  return tokens;
}

double activate(Activation activation, double x) {
  const double cubic = std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x));
  if (activation == Activation::kGelu) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  if (activation == Activation::kGeluTanh) return x * (1 + std::tanh(cubic)) / 2;
  if (activation == Activation::kQuickGelu) return x / (1 + std::exp(-1.702 * x));
  return activation == Activation::kSilu ? x / (1 + std::exp(-x)) : std::max(x, 0.0);
}

/// The real tokens of one batch row.
class Row {
 public:
  Row(const EncoderCall& call, Index row) : call_(call), row_(row) {
    for (Index position = 0; position < call.sizes.length; ++position) {
      if (call.real && call.real->get({0, 0, row, position}) == 0) continue;
      positions_.push_back(position);
      Vector& token = states_.emplace_back();
      for (Index feature = 0; feature < call.sizes.width; ++feature) {
        token.push_back(call.hidden.get({0, row, position, feature}));
      }
    }
  }

  void run(const LayerArrays& layer, Vector& results) {
    add(layer.attention_norm, [&](const std::vector<Vector>& x) { return attend(layer, x); });
    add(layer.feed_forward_norm, [&](const std::vector<Vector>& x) {
      std::vector<Vector> inner = linear(layer.up, x);
      for (Vector& token : inner) {
        for (double& value : token) value = activate(layer.activation, value);
      }
      const std::vector<Vector> gates = layer.gate ? linear(*layer.gate, x) : std::vector<Vector>();
      for (std::size_t token = 0; token < gates.size(); ++token) {
        std::ranges::transform(inner[token], gates[token], inner[token].begin(), std::multiplies());
      }
      return norm(layer.down_norm, linear(layer.down, inner));
    });
    for (std::size_t token = 0; token < states_.size(); ++token) {
      const Index place = ((row_ * call_.sizes.length) + positions_[token]) * call_.sizes.width;
      std::ranges::copy(states_[token], results.begin() + place);
    }
  }

 private:
  template <class Step>
  void add(const Parameters& parameters, const Step& step) {
    const bool norms_first = call_.options.norm_order == NormOrder::kPre;
    const std::vector<Vector> added = step(norms_first ? norm(parameters, states_) : states_);
    for (std::size_t token = 0; token < states_.size(); ++token) {
      std::ranges::transform(states_[token], added[token], states_[token].begin(), std::plus());
    }
    if (!norms_first) states_ = norm(parameters, states_);
  }

  std::vector<Vector> turn(std::vector<Vector> tokens, bool turns = true) const {
    if (!turns || !call_.sines || !call_.cosines) return tokens;
    for (std::size_t token = 0; token < tokens.size(); ++token) {
      const Index half = call_.sizes.head_size / 2;
      for (Index pair = 0; pair < std::ssize(tokens[token]) / 2; ++pair) {
        const Axes place{0, row_, positions_[token], pair % half};
        const Index feature = (2 * pair) - (call_.pairs_halves ? pair % half : 0);
        double& x = tokens[token][feature];
        double& y = tokens[token][feature + (call_.pairs_halves ? half : 1)];
        const double sine = call_.sines->get(place);
        const double cosine = call_.cosines->get(place);
        std::tie(x, y) = std::pair((x * cosine) - (y * sine), (x * sine) + (y * cosine));
      }
    }
    return tokens;
  }

  std::vector<Vector> attend(const LayerArrays& layer, const std::vector<Vector>& x) const {
    const std::vector<Vector> q = turn(norm(layer.query_norm, linear(layer.query, x)));
    const std::vector<Vector> k = turn(norm(layer.key_norm, linear(layer.key, x)));
    const std::vector<Vector> v = turn(linear(layer.value, x), call_.turns_values);
    const Index size = call_.sizes.head_size;
    std::vector<Vector> out(x.size(), Vector(call_.sizes.heads * size));
    for_each_position({1, call_.sizes.heads, std::ssize(x), 1}, [&](const Axes& at) {
      const auto [unused, head, i, also_unused] = at;
      const Index first = head * size;
      const Index shift = (head / call_.sizes.group * size) - first;  // To its key head.
      double total = 0;
      for (Index j = 0; j < std::ssize(x); ++j) {
        const Axes pair{row_, head, positions_[i], positions_[j]};
        if (call_.shown && call_.shown->get(pair) == 0) continue;
        if (i - j > layer.left.value_or(i) || j - i > layer.right.value_or(j)) continue;
        double score = 0;
        for (Index d = first; d < first + size; ++d) score += q[i][d] * k[j][d + shift];
        score *= call_.options.scale.value_or(1 / std::sqrt(size));
        const double weight = std::exp(score + (call_.bias ? call_.bias->get(pair) : 0));
        total += weight;
        for (Index d = first; d < first + size; ++d) out[i][d] += weight * v[j][d + shift];
      }
      for (Index d = first; total > 0 && d < first + size; ++d) out[i][d] /= total;
    });
    return norm(layer.output_norm, linear(layer.output, out));
  }

  const EncoderCall& call_;
  Index row_;
  std::vector<Index> positions_;
  std::vector<Vector> states_;
};

}  // namespace

Array random_array(Random& random, const Axes& shape, double size, bool is_varied) {
  const bool is_plain = !is_varied || random.chance(0.5);
  const DType dtype = random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  Array array(is_plain ? DType::kFloat32 : dtype, shape,
              is_varied && random.chance(0.5) ? random_storage(random, false) : Storage{});
  array.fill([&](const Axes&) { return random.uniform(-size, size); });
  return array;
}

EncoderCall::EncoderCall(const EncoderSizes& given, Random& random, bool is_varied)
    : sizes(given),
      hidden(random_array(random, {1, sizes.batch, sizes.length, sizes.width}, 1, is_varied)),
      options{.heads = sizes.heads} {
  if (sizes.group > 1) options.key_heads = sizes.heads / sizes.group;
  const auto parameters = [&](const Axes& shape, Index outputs, double size) {
    Parameters made{random_array(random, shape, size, is_varied), {}};
    if (!is_varied || random.chance(0.8)) {
      made.bias = random_array(random, {1, 1, 1, outputs}, 0.5, is_varied);
    }
    return made;
  };
  const auto matrix = [&](Index outputs, Index inputs) {
    return parameters({1, 1, outputs, inputs}, outputs, 2 / std::sqrt(inputs));
  };
  const Index width = sizes.width;
  const Index all_heads = sizes.heads * sizes.head_size;
  const auto scales = [&] { return parameters({1, 1, 1, width}, width, 1); };
  for (Index index = 0; index < sizes.layers; ++index) {
    layers.push_back({matrix(all_heads, width), matrix(all_heads / sizes.group, width),
                      matrix(all_heads / sizes.group, width), matrix(width, all_heads), scales(),
                      matrix(sizes.inner, width), matrix(width, sizes.inner), scales(),
                      static_cast<Activation>(random.between(0, 4))});
  }
}

void EncoderCall::add_options(Random& random) {
  const auto maybe = [&](const Axes& shape, double size) {
    return random.chance(0.5)
               ? std::optional(Parameters{random_array(random, shape, size, true), {}})
               : std::nullopt;
  };
  const auto vary = [&](Parameters& norm) {
    norm.kind = random.pick({NormKind::kStandard, NormKind::kRms, NormKind::kNone});
    norm.adds_one = norm.kind != NormKind::kNone && random.chance(0.3);
  };
  for (LayerArrays& x : layers) {
    x.gate = maybe(x.up.weight.shape(), 1 / std::sqrt(sizes.width));
    x.query_norm = maybe({1, 1, 1, sizes.head_size}, 1);
    x.key_norm = maybe({1, 1, 1, sizes.head_size}, 1);
    x.output_norm = maybe({1, 1, 1, sizes.width}, 0.5);
    x.down_norm = maybe({1, 1, 1, sizes.width}, 0.5);
    vary(x.attention_norm);
    vary(x.feed_forward_norm);
    for (std::optional<Parameters>* norm :
         {&x.query_norm, &x.key_norm, &x.output_norm, &x.down_norm}) {
      if (*norm) vary(**norm);
    }
    if (random.chance(0.5)) x.left = random.between(0, 20);
    if (random.chance(0.5)) x.right = random.between(0, 3);
  }
  if (random.chance(0.5)) options.scale = 0.1;
}

std::vector<EncoderLayer> EncoderCall::layer_views() const {
  const auto matrix = [&](const Parameters& given) {
    Linear made{given.weight.view({2, 3}), vector_view(given.bias)};
    if (is_int8) made.int8 = Int8Weight(made.weight, options.runtime);
    return made;
  };
  const auto scales = [](const Parameters& given) {
    return LayerNorm{vector_view(given.weight), vector_view(given.bias), kEpsilon, given.kind,
                     given.adds_one};
  };
  const auto maybe = [](const std::optional<Parameters>& given, const auto& make) {
    return given ? std::optional(make(*given)) : std::nullopt;
  };
  std::vector<EncoderLayer> views;
  views.reserve(layers.size());
  for (const LayerArrays& layer : layers) {
    views.push_back({matrix(layer.query), matrix(layer.key), matrix(layer.value),
                     matrix(layer.output), scales(layer.attention_norm), matrix(layer.up),
                     matrix(layer.down), scales(layer.feed_forward_norm), layer.activation,
                     maybe(layer.gate, matrix), maybe(layer.query_norm, scales),
                     maybe(layer.key_norm, scales), maybe(layer.output_norm, scales),
                     maybe(layer.down_norm, scales), layer.left, layer.right});
  }
  return views;
}

EncoderInputs EncoderCall::inputs() const {
  EncoderInputs made{.hidden = hidden.view({1, 2, 3})};
  if (real) made.real = real->view({2, 3});
  if (shown) made.mask = dense(shown->view());
  if (bias) made.bias = bias->view();
  const auto table = [](const Array& x) {
    return x.shape()[1] == 1 ? x.view({2, 3}) : x.view({1, 2, 3});
  };
  if (sines && cosines) made.rotary = {table(*sines), table(*cosines), turns_values, pairs_halves};
  return made;
}

std::vector<Array> EncoderCall::run(Index count) const {
  std::vector<Array> outputs;
  std::vector<View> views;
  views.reserve(count);
  for (Index index = 0; index < count; ++index) {
    views.push_back(outputs.emplace_back(DType::kFloat32, hidden.shape()).view({1, 2, 3}));
  }
  encode(layer_views(), inputs(), options, views);
  return outputs;
}

std::vector<Vector> EncoderCall::reference() const {
  std::vector<Vector> results(layers.size(), Vector(count(hidden.shape())));
  for (Index index = 0; index < sizes.batch; ++index) {
    Row row(*this, index);
    for (std::size_t layer = 0; layer < layers.size(); ++layer) {
      row.run(layers[layer], results[layer]);
    }
  }
  return results;
}

}  // namespace maskwise::test
