// Makes a call's arrays and the views of them that the library takes.
#include "support/call.h"

#include <bit>

namespace maskwise::test {
namespace {

View lse_view(const Array& array, Layout layout) {
  return layout == Layout::kThd ? array.view({1, 2}) : array.view({0, 1, 2});
}

}  // namespace

Call::Call(const Dimensions& dimensions) : shape(dimensions.shape) {
  Random random(0);
  const auto filled = [&](Index heads, Index tokens, Index size) {
    Array array(dimensions.dtype, {shape.batch, heads, tokens, size});
    array.fill([&](const Axes&) { return random.uniform(-1.5, 1.5); });
    return array;
  };
  q = filled(shape.heads, shape.queries, dimensions.head_size);
  k = filled(dimensions.key_heads, shape.keys, dimensions.head_size);
  v = filled(dimensions.key_heads, shape.keys, dimensions.value_size);
  out_gradient = filled(shape.heads, shape.queries, dimensions.value_size);
}

View Call::placed(View view) const {
  view.device = options.runtime.gpu ? options.runtime.gpu->device : kHost;
  return view;
}

Inputs Call::inputs() const {
  const Layout layout = options.layout;
  Inputs inputs{
      .q = placed(q.view(layout)), .k = placed(k.view(layout)), .v = placed(v.view(layout))};
  if (bias) inputs.bias = placed(bias->short_view());
  if (sinks) inputs.sinks = placed(sinks->short_view(1));
  return inputs;
}

Mask Call::mask() const {
  return float_mask ? spec.mask() & dense(float_mask->short_view()) : spec.mask();
}

Results::Results(const Call& call, Random* random) {
  const auto strided = [&](DType dtype, const Axes& like, Index last) {
    return Array(dtype, {call.shape.batch, like[1], like[2], last},
                 random != nullptr ? random_storage(*random, false) : Storage{});
  };
  const auto like = [&](const Array& array) {
    return strided(array.dtype(), array.shape(), array.shape()[3]);
  };
  out = like(call.out_gradient);
  lse = strided(call.sum_type(), call.q.shape(), 1);
  statistics = strided(call.sum_type(), call.q.shape(), 2);
  q_gradient = like(call.q);
  k_gradient = like(call.k);
  v_gradient = like(call.v);
  bias_gradient = Array(call.sum_type(), call.bias ? call.bias->shape() : Axes{});
  sinks_gradient = Array(call.sum_type(), call.sinks ? call.sinks->shape() : Axes{});
}

Outputs Results::outputs(const Call& call) const {
  return {.out = call.placed(out.view(call.options.layout)),
          .lse = call.placed(lse_view(lse, call.options.layout)),
          .statistics = call.placed(statistics.view())};
}

Upstream Results::upstream(const Call& call) const {
  const Layout layout = call.options.layout;
  Upstream upstream{.out = call.placed(out.view(layout)),
                    .statistics = call.placed(statistics.view()),
                    .out_gradient = call.placed(call.out_gradient.view(layout))};
  if (call.lse_gradient) upstream.lse_gradient = call.placed(lse_view(*call.lse_gradient, layout));
  return upstream;
}

Gradients Results::gradients(const Call& call) const {
  const Layout layout = call.options.layout;
  Gradients gradients{.q = call.placed(q_gradient.view(layout)),
                      .k = call.placed(k_gradient.view(layout)),
                      .v = call.placed(v_gradient.view(layout))};
  if (call.bias) gradients.bias = call.placed(bias_gradient.short_view());
  if (call.sinks) gradients.sinks = call.placed(sinks_gradient.short_view(1));
  return gradients;
}

std::vector<Array> Results::arrays() const {
  return {out, lse, statistics, q_gradient, k_gradient, v_gradient, bias_gradient, sinks_gradient};
}

std::vector<std::uint64_t> Results::bits() const {
  std::vector<std::uint64_t> bits;
  for (const Array& array : arrays()) {
    for (const double value : array.values()) bits.push_back(std::bit_cast<std::uint64_t>(value));
  }
  return bits;
}

Results run(const Call& call, const MaskOrPlan& mask) {
  Results results(call);
  const Plan ran = forward(call.inputs(), mask, call.options, results.outputs(call));
  backward(call.inputs(), ran, call.options, results.upstream(call), results.gradients(call));
  return results;
}

}  // namespace maskwise::test
