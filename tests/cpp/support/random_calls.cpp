// Draws a call's options first, and then inputs that are finite only where they are used.
#include "support/random_calls.h"

#include <sstream>

#include "support/random_masks.h"
#include "support/reference.h"
#include "support/short_floats.h"

namespace maskwise::test {
namespace {

Index random_size(Random& random, Index largest) {
  if (random.chance(0.3)) return random.between(1, 9);
  if (random.chance(0.5)) return random.between(1, largest);
  const auto width = random.pick<Index>({16, 32, 64, 96, 128});
  return width + random.between(-1, 1);
}

/// Real biases, among which some entries are `depth` and hide their pair.
Array random_bias(Random& random, const Shape& shape, double depth) {
  const DType dtype = random_float_type(random);
  Array bias = random_score_array(random, dtype, shape);
  const double hidden = random.pick({0.0, 0.0, 0.3, 0.95});
  const double spread = random.pick({0.0, 2.0, 2.0});
  bias.fill(
      [&](const Axes&) { return random.chance(hidden) ? depth : random.uniform(-spread, spread); });
  return bias;
}

Array random_numbers(Random& random, DType dtype, const Axes& shape) {
  Array array(dtype, shape, random_storage(random, true));
  array.fill([&](const Axes&) { return random.uniform(-1.5, 1.5); });
  return array;
}

void draw_options(Random& random, Call& call) {
  const auto [batch, heads, queries, keys] = axes_of(call.shape);
  Options& options = call.options;
  options.layout = random.pick({Layout::kBhsd, Layout::kBshd, Layout::kSbhd});
  if (batch == 1 && random.chance(0.3)) options.layout = Layout::kThd;
  if (random.chance(0.25)) options.scale = random.pick({0.0, -0.2, 0.03, 0.5});
  if (random.chance(0.25)) options.softcap = random.pick({0.5, 3.0, 50.0});
  if (keys <= 400 && random.chance(0.25)) options.dropout = random.pick({0.1, 0.5, 0.9});
  options.seed = random.bits();
  // Finite depths in both arrays at once have a test of their own among the plans'.
  const double depth = random.pick({-kInfinity, -1e4});
  if (random.chance(0.3)) call.bias = random_bias(random, call.shape, depth);
  if (random.chance(0.15))
    call.float_mask = random_bias(random, call.shape, call.bias ? -kInfinity : depth);
  if (random.chance(0.25)) {
    const DType dtype = random_float_type(random);
    call.sinks = random_numbers(random, dtype, {1, 1, 1, heads});
  }
  if (random.chance(0.3)) {
    call.lse_gradient = random_numbers(random, call.sum_type(), {batch, heads, queries, 1});
  }
}

/// Like `input`, with random strides, and NaN in the rows that `used` does not mark.
Array random_input(Random& random, const Array& input, Index batch, const Array& used) {
  Axes shape = input.shape();
  shape[0] = batch;
  Array array(input.dtype(), shape, random_storage(random, true));
  for_each_position(used.shape(), [&](Axes at) {
    if (used.get(at) == 0) return;
    for (at[3] = 0; at[3] < shape[3]; ++at[3]) array.set(at, random.uniform(-1.5, 1.5));
  });
  return array;
}

void draw_inputs(Random& random, Call& call) {
  const auto [batch, heads, queries, keys] = axes_of(call.shape);
  const Index key_heads = call.k.shape()[1];
  const Index group = heads / key_heads;
  Array used_queries(DType::kBool, {batch, heads, queries, 1});
  Array used_keys(DType::kBool, {batch, key_heads, keys, 1});
  if (random.chance(0.7)) {
    used_queries.fill([](const Axes&) { return 0; });
    used_keys.fill([](const Axes&) { return 0; });
    const std::vector<double> offsets = score_offsets(call);
    auto offset = offsets.begin();
    for_each_position(axes_of(call.shape), [&](const Axes& pair) {
      if (*offset++ == -kInfinity) return;
      used_queries.set(pair, 1);
      used_keys.set({pair[0], pair[1] / group, pair[3], 0}, 1);
    });
  }
  const Index key_batch = random.chance(0.15) ? 1 : batch;
  call.q = random_input(random, call.q, batch, used_queries);
  call.k = random_input(random, call.k, key_batch, used_keys);
  call.v = random_input(random, call.v, key_batch, used_keys);
  call.out_gradient = random_numbers(random, call.q.dtype(), call.out_gradient.shape());
}

}  // namespace

Dimensions random_dimensions(Random& random) {
  constexpr Index kMostPairs = 60'000;
  constexpr Index kMostProducts = 2'000'000;
  while (true) {
    Dimensions drawn;
    drawn.dtype = random_float_type(random);
    drawn.key_heads = random.between(1, 3);
    drawn.shape.batch = random.between(1, 3);
    drawn.shape.heads = drawn.key_heads * random.pick<Index>({1, 1, 2, 3, 8});
    drawn.shape.queries = random_size(random, 220);
    drawn.shape.keys = random.chance(0.4) ? drawn.shape.queries : random_size(random, 400);
    drawn.head_size = random_size(random, 300);
    drawn.value_size = random.chance(0.6) ? drawn.head_size : random_size(random, 300);
    const Index pairs = count(axes_of(drawn.shape));
    const bool is_tiny = pairs < 1000;
    if (is_tiny && random.chance(0.8)) continue;  // They would outnumber the others.
    if (pairs <= kMostPairs && pairs * (drawn.head_size + drawn.value_size) <= kMostProducts) {
      return drawn;
    }
  }
}

Call random_call(Random& random, const Dimensions& dimensions, const MaskSpec& spec) {
  Call call(dimensions);
  call.spec = spec;
  draw_options(random, call);
  draw_inputs(random, call);
  return call;
}

std::string describe(const Call& call) {
  std::ostringstream text;
  const auto add = [&](const char* name, const std::optional<Array>& array) {
    if (!array) return;
    const View view = array->view();
    text << name << ": dtype " << static_cast<int>(view.dtype) << ", size/stride";
    for (int axis = 0; axis < 4; ++axis)
      text << " " << view.shape[axis] << "/" << view.strides[axis];
    text << "\n";
  };
  add("q", call.q);
  add("k", call.k);
  add("v", call.v);
  add("bias", call.bias);
  add("float mask", call.float_mask);
  add("sinks", call.sinks);
  add("lse's gradient", call.lse_gradient);
  const Options& options = call.options;
  text << "mask " << call.spec.text() << ", layout " << static_cast<int>(options.layout)
       << ", scale " << options.scale.value_or(kNaN) << ", softcap "
       << options.softcap.value_or(kNaN) << ", dropout " << options.dropout << ", "
       << name(options.runtime.instruction_set) << ", threads " << options.runtime.threads;
  return text.str();
}

}  // namespace maskwise::test
