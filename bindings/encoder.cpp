// The fused encoder's one function.
#include "encoder.h"

#include <maskwise/encoder.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "casters.h"
#include "runtime.h"

namespace maskwise::python {
namespace {

using MaybeView = std::optional<ConstView>;
using LinearFields = std::pair<ConstView, MaybeView>;
using NormFields = std::tuple<MaybeView, MaybeView, double>;
using LayerFields = std::tuple<LinearFields, LinearFields, LinearFields, LinearFields, NormFields,
                               LinearFields, LinearFields, NormFields, int>;
using RotaryFields = std::tuple<ConstView, ConstView, bool>;
using InputFields = std::tuple<ConstView, MaybeView, Mask, MaybeView, std::optional<RotaryFields>>;

Linear from(const LinearFields& fields) { return {fields.first, fields.second}; }

LayerNorm from(const NormFields& fields) {
  const auto& [weight, bias, epsilon] = fields;
  return {weight, bias, epsilon};
}

EncoderLayer from(const LayerFields& fields) {
  const auto& [query, key, value, output, first_norm, up, down, second_norm, activation] = fields;
  return {from(query),  from(key),         from(value),
          from(output), from(first_norm),  from(up),
          from(down),   from(second_norm), static_cast<Activation>(activation)};
}

EncoderInputs from(const InputFields& fields) {
  const auto& [hidden, real, mask, bias, rotary] = fields;
  EncoderInputs inputs{hidden, real, mask, bias};
  if (rotary) inputs.rotary = {std::get<0>(*rotary), std::get<1>(*rotary), std::get<2>(*rotary)};
  return inputs;
}

void encode_fields(const std::vector<LayerFields>& fields, const InputFields& inputs,
                   std::int64_t heads, bool norms_first, Threads threads,
                   const std::vector<View>& outputs) {
  std::vector<EncoderLayer> layers;
  layers.reserve(fields.size());
  for (const LayerFields& layer : fields) layers.push_back(from(layer));
  const NormOrder order = norms_first ? NormOrder::kPre : NormOrder::kPost;
  with_runtime(threads, [&](const Runtime& runtime) {
    encode(layers, from(inputs), {heads, order, runtime}, outputs);
  });
}

}  // namespace

void bind_encoder(nanobind::module_& module) { module.def("encode", &encode_fields); }

}  // namespace maskwise::python
