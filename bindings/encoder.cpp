// The fused encoder's function, and the layers that it takes, which are read once for many calls.
#include "encoder.h"

#include <maskwise/encoder.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "casters.h"
#include "runtime.h"
#include "snapshot.h"

namespace maskwise::python {
namespace {

using MaybeView = std::optional<ConstView>;
using MaybeCount = std::optional<std::int64_t>;
using LinearFields = std::tuple<ConstView, MaybeView, std::optional<Int8Weight>>;
using NormFields = std::tuple<MaybeView, MaybeView, double, int, bool>;
using LayerFields = std::tuple<std::array<std::optional<LinearFields>, 7>,
                               std::array<std::optional<NormFields>, 6>, int>;
using RotaryFields = std::tuple<ConstView, ConstView, bool, bool>;
/// A layer's index, its window and its rotation.
using StepFields = std::tuple<std::size_t, MaybeCount, MaybeCount, std::optional<RotaryFields>>;
/// Tables, and their norm.
using EmbeddingFields = std::pair<std::vector<ConstView>, NormFields>;
/// The last are the ids for each table, if the library is to look those up.
using InputFields = std::tuple<ConstView, MaybeView, Mask, MaybeView, bool, std::vector<ConstView>>;

Linear from(const LinearFields& fields) {
  const auto& [weight, bias, int8] = fields;
  return {weight, bias, int8};
}

LayerNorm from(const NormFields& fields) {
  const auto& [weight, bias, epsilon, kind, adds_one] = fields;
  return {weight, bias, epsilon, static_cast<NormKind>(kind), adds_one};
}

Rotary from(const RotaryFields& fields) {
  const auto& [sines, cosines, turns_values, pairs_halves] = fields;
  return {sines, cosines, turns_values, pairs_halves};
}

template <class Fields>
auto maybe(const std::optional<Fields>& fields) {
  return fields ? std::optional(from(*fields)) : std::nullopt;
}

EncoderLayer from(const LayerFields& fields) {
  const auto& [linears, norms, activation] = fields;
  const auto needed = [](const auto& part) { return from(part.value()); };
  return {.query = needed(linears[0]),
          .key = needed(linears[1]),
          .value = needed(linears[2]),
          .output = needed(linears[3]),
          .attention_norm = needed(norms[0]),
          .up = needed(linears[4]),
          .down = needed(linears[5]),
          .feed_forward_norm = needed(norms[1]),
          .activation = static_cast<Activation>(activation),
          .gate = maybe(linears[6]),
          .query_norm = maybe(norms[2]),
          .key_norm = maybe(norms[3]),
          .output_norm = maybe(norms[4]),
          .down_norm = maybe(norms[5])};
}

struct Layers {
  Layers(const std::vector<LayerFields>& fields, std::int64_t heads, std::int64_t key_heads,
         std::optional<double> scale, bool norms_first, std::optional<EmbeddingFields> tables)
      : options{.heads = heads,
                .norm_order = norms_first ? NormOrder::kPre : NormOrder::kPost,
                .key_heads = key_heads,
                .scale = scale},
        embeddings(std::move(tables)) {
    for (const LayerFields& layer : fields) all.push_back(from(layer));
  }

  bool resemble_their_weights() const {
    const auto resembles = [](const Linear& x) { return !x.int8 || x.int8->resembles(x.weight); };
    return std::ranges::all_of(all, [&](const EncoderLayer& x) {
      return resembles(x.query) && resembles(x.key) && resembles(x.value) && resembles(x.output) &&
             resembles(x.up) && resembles(x.down) && (!x.gate || resembles(*x.gate));
    });
  }

  std::vector<EncoderLayer> all;
  EncoderOptions options;
  std::optional<EmbeddingFields> embeddings;
};

void encode_steps(const Layers& given, const std::vector<StepFields>& steps,
                  const InputFields& inputs, Threads threads, const std::vector<View>& outputs) {
  std::vector<EncoderLayer> layers;
  layers.reserve(steps.size());
  for (const auto& [index, left, right, rotary] : steps) {
    EncoderLayer& layer = layers.emplace_back(given.all.at(index));
    layer.left = left;
    layer.right = right;
    layer.rotary = maybe(rotary);
  }
  with_runtime(threads, [&](const Runtime& runtime) {
    const auto& [hidden, real, mask, bias, is_relative, ids] = inputs;
    EncoderInputs all{hidden, real, mask, bias, std::nullopt, is_relative};
    if (given.embeddings && !ids.empty()) {
      const auto& [tables, norm] = *given.embeddings;
      all.embeddings = {{}, from(norm)};
      for (std::size_t index = 0; index < ids.size(); ++index)
        all.embeddings->lookups.push_back({tables.at(index), ids[index]});
    }
    EncoderOptions options = given.options;
    options.runtime = runtime;
    encode(layers, all, options, outputs);
  });
}

Int8Weight quantize(const ConstView& weight, Threads threads) {
  return with_runtime(threads, [&](const Runtime& runtime) { return Int8Weight(weight, runtime); });
}

}  // namespace

void bind_encoder(nanobind::module_& module) {
  nanobind::class_<Int8Weight>(module, "Int8Weight").def("resembles", &Int8Weight::resembles);
  nanobind::class_<Layers>(module, "Layers")
      .def(nanobind::init<std::vector<LayerFields>, std::int64_t, std::int64_t,
                          std::optional<double>, bool, std::optional<EmbeddingFields>>())
      .def("resemble_their_weights", &Layers::resemble_their_weights);
  nanobind::class_<DictSnapshot>(module, "DictSnapshot")
      .def(nanobind::init<const nanobind::list&>())
      .def("is_current", &DictSnapshot::is_current);
  module.def("quantize", &quantize).def("encode", &encode_steps);
}

}  // namespace maskwise::python
