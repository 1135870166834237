// The fused encoder, against plain float64 math.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/each_set.h"
#include "support/effort.h"
#include "support/encoder_call.h"
#include "support/executors.h"
#include "support/qemu.h"

namespace maskwise::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

void expect_matches(EncoderCall call, Index outputs) {
  const std::vector<std::vector<double>> wanted = call.reference();
  for (const InstructionSet set : available_instruction_sets()) {
    call.options.runtime.instruction_set = set;
    // Those sets round each linear layer's input. The states are of about size 1.
    const bool rounds = set > InstructionSet::kAvx512 && call.hidden.dtype() == DType::kBFloat16;
    for (Index layer = call.sizes.layers - outputs; const Array& output : call.run(outputs)) {
      const std::vector<double> got = output.values();
      for (std::size_t index = 0; index < got.size(); ++index) {
        ASSERT_NEAR(got[index], wanted[layer][index],
                    rounds ? 0x1p-4 : 2e-5 + (8 * flushed_float16()))
            << name(set) << ", layer " << layer;
      }
      ++layer;
    }
  }
}

/// Padding holds NaN, which must reach nothing.
void add_padding(EncoderCall& call, Random& random, double real_share) {
  Array real(random.pick({DType::kBool, DType::kInt32, DType::kInt64}),
             {1, 1, call.sizes.batch, call.sizes.length}, random_storage(random, false));
  real.fill([&](const Axes&) { return random.chance(real_share); });
  for_each_position(call.hidden.shape(), [&](const Axes& at) {
    if (real.get({0, 0, at[1], at[2]}) == 0) call.hidden.set(at, kNan);
  });
  call.real = real;
}

/// Points the view at a copy of its memory that lies at an odd address, and returns that.
std::vector<char> misalign(ConstView& array) {
  const Index size = array.dtype == DType::kFloat32 ? 4 : 2;
  Index before = 0;
  Index after = size;
  for (int axis = 0; axis < array.rank; ++axis) {
    const Index reach = (array.shape[axis] - 1) * array.strides[axis] * size;
    (reach < 0 ? before : after) += std::abs(reach);
  }
  std::vector<char> copy(1 + before + after);
  std::copy_n(static_cast<const char*>(array.data) - before, before + after, copy.begin() + 1);
  array.data = copy.data() + 1 + before;
  return copy;
}

using AnyEncoder = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Seeds, AnyEncoder, seeds(80));

TEST_P(AnyEncoder, MatchesReference) {
  Random random(GetParam());
  const EncoderSizes sizes{.batch = random.between(1, 3),
                           .length = random.between(1, 50),
                           .width = random.chance(0.5) ? random.between(4, 70) : 32,
                           .heads = random.between(1, 3),
                           .head_size = random.pick<Index>({1, 6, 16, 26}),
                           .inner = random.chance(0.5) ? random.between(1, 100) : 80,
                           .layers = random.between(1, 3)};
  EncoderCall call(sizes, random, true);
  call.options.norm_order = random.pick({NormOrder::kPost, NormOrder::kPre});
  call.options.runtime.threads = random.pick({1, 2, 5});
  if (random.chance(0.7)) add_padding(call, random, random.pick({0.0, 0.3, 0.6, 0.9}));
  if (random.chance(0.3)) {
    call.shown = Array(DType::kBool, {sizes.batch, 1, sizes.length, sizes.length});
    call.shown->fill([&](const Axes&) { return random.chance(0.4); });
  }
  if (random.chance(0.3)) {
    call.bias = random_array(random, {1, sizes.heads, sizes.length, sizes.length}, 2, true);
  }
  if (sizes.head_size % 2 == 0 && random.chance(0.3)) {
    call.sines = random_array(random, {1, 1, sizes.length, sizes.head_size / 2}, 1, true);
    call.cosines = random_array(random, {1, 1, sizes.length, sizes.head_size / 2}, 1, true);
    call.turns_values = random.chance(0.5);
  }
  expect_matches(call, random.between(1, sizes.layers));
}

EncoderCall modern_call(Random& random) {
  const Index group = random.between(1, 3);
  const EncoderSizes sizes{.batch = random.between(1, 4),
                           .length = random.between(1, 60),
                           .width = random.pick<Index>({24, 48, 130}),
                           .heads = group * random.between(1, 2),
                           .head_size = random.pick<Index>({8, 16, 26}),
                           .inner = random.between(20, 150),
                           .layers = random.between(1, 2),
                           .group = group};
  EncoderCall call(sizes, random, true);
  call.add_options(random);
  call.options.norm_order = random.pick({NormOrder::kPost, NormOrder::kPre});
  call.options.runtime.threads = random.pick({1, 2, 3});
  if (random.chance(0.5)) add_padding(call, random, 0.8);
  if (random.chance(0.3)) {
    call.bias = random_array(random, {1, sizes.heads, sizes.length, sizes.length}, 2, true);
  }
  if (random.chance(0.7)) {
    const Axes shape{1, random.pick<Index>({1, sizes.batch}), sizes.length, sizes.head_size / 2};
    call.sines = random_array(random, shape, 1, true);
    call.cosines = random_array(random, shape, 1, true);
    call.pairs_halves = random.chance(0.7);
  }
  return call;
}

using ModernEncoder = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Seeds, ModernEncoder, seeds(30));

TEST_P(ModernEncoder, MatchesReference) {
  Random random(GetParam());
  expect_matches(modern_call(random), 1);
}

/// Each product in int8 is off by about 1% of its size.
TEST_P(ModernEncoder, IsCloseToReferenceInInt8) {
  Random random(GetParam());
  EncoderCall call = modern_call(random);
  call.is_int8 = true;
  const std::vector<double> wanted = call.reference().back();
  for (const InstructionSet set : available_instruction_sets()) {
    call.options.runtime.instruction_set = set;
    const std::vector<double> got = call.run(1)[0].values();
    double error = 0;
    double size = 0;
    for (std::size_t index = 0; index < got.size(); ++index) {
      error += std::pow(got[index] - wanted[index], 2);
      size += std::pow(wanted[index], 2);
    }
    EXPECT_LE(std::sqrt(error), 0.04 * std::sqrt(size)) << name(set);
  }
}

TEST(Encoder, SumsWideLayersInPieces) {
  Random random(1);
  for (const bool is_varied : {false, true}) {
    EncoderCall call({.length = 35, .width = 1030, .inner = 20, .layers = 1}, random, is_varied);
    call.options.runtime.threads = 3;
    expect_matches(call, 1);
    expect_matches({{.batch = 5, .length = 30, .inner = 2100, .layers = 1}, random, is_varied}, 1);
  }
}

TEST(Encoder, MultipliesBFloat16InPlaceOrNot) {
  Random random(10);
  for (const EncoderSizes& sizes : {EncoderSizes{2, 37, 64, 2, 32, 112, 1},
                                    {1, 5, 33, 1, 7, 1100, 1},
                                    {3, 30, 32, 1, 16, 1088, 1}}) {
    for (const bool is_varied : {false, true}) {
      EncoderCall call(sizes, random, is_varied);
      LayerArrays& x = call.layers[0];
      for (Array* array : {&call.hidden, &x.query.weight, &x.key.weight, &x.value.weight,
                           &x.output.weight, &x.up.weight, &x.down.weight}) {
        Array rounded(DType::kBFloat16, array->shape(),
                      is_varied ? random_storage(random, false) : Storage{});
        rounded.fill([&](const Axes& at) { return array->get(at); });
        *array = rounded;
      }
      call.options.runtime.threads = 2;
      expect_matches(call, 1);
    }
  }
}

TEST(Encoder, TakesEveryNumberOfTokens) {
  Random random(9);
  for (Index length = 1; length <= 84; ++length) {
    const EncoderSizes sizes{1, length, 16, 1, 16, length % 8 == 3 ? 1056 : 32, 1};
    expect_matches({sizes, random}, 1);
  }
}

TEST(Encoder, TakesManyTokensInChunks) {
  Random random(2);
  EncoderCall call({.batch = 130, .length = 19}, random);
  call.options = {.heads = 2, .norm_order = NormOrder::kPre, .runtime = {.threads = 2}};
  add_padding(call, random, 0.9);
  expect_matches(call, 1);
}

TEST(Encoder, TakesAnEmptyBatch) {
  Random random(3);
  EXPECT_TRUE(EncoderCall({.batch = 0}, random).run(1)[0].values().empty());
  EXPECT_TRUE(EncoderCall({.length = 0}, random).run(1)[0].values().empty());
}

using EncoderOn = EachSet;
INSTANTIATE_TEST_SUITE_P(Sets, EncoderOn, EachSet::cpu_sets(), EachSet::set_name);

TEST_P(EncoderOn, ResultsDoNotDependOnTheThreads) {
  Random random(4);
  EncoderCall call({.length = 40, .width = 100, .head_size = 50, .inner = 400}, random);
  call.options.runtime = {.threads = 1, .instruction_set = GetParam().instruction_set};
  const std::vector<double> serial = call.run(1)[0].values();
  SpawningExecutor spawning;
  BusyExecutor busy;
  for (Executor* executor : std::initializer_list<Executor*>{nullptr, &spawning, &busy}) {
    call.options.runtime = {
        .threads = 3, .executor = executor, .instruction_set = GetParam().instruction_set};
    EXPECT_EQ(call.run(1)[0].values(), serial);
  }
  EXPECT_EQ(spawning.most_workers(), 3);
}

TEST_P(EncoderOn, Int8ResultsDoNotDependOnTheThreads) {
  Random random(4);
  EncoderCall call({.batch = 3, .length = 70, .width = 50, .inner = 100}, random);
  call.is_int8 = true;
  call.options.runtime = {.threads = 1, .instruction_set = GetParam().instruction_set};
  const std::vector<double> serial = call.run(1)[0].values();
  for (const int threads : {2, 5}) {
    call.options.runtime.threads = threads;
    EXPECT_EQ(call.run(1)[0].values(), serial);
  }
}

TEST(Int8Weight, RefusesShapesThatItCannotSum) {
  const float one = 1;
  for (const Index inputs : {0, (1 << 17) + 1}) {
    EXPECT_THROW(Int8Weight({.data = &one, .rank = 2, .shape = {1, inputs}}),
                 std::invalid_argument);
  }
  EXPECT_THROW(Int8Weight(view(&one, DType::kFloat32, {1})), std::invalid_argument);
}

TEST_P(EncoderOn, WeightsNeedNotBeAligned) {
  Random random(8);
  EncoderCall call({.width = 300, .layers = 4}, random, true);
  call.options.runtime.instruction_set = GetParam().instruction_set;
  std::vector<EncoderLayer> layers = call.layer_views();
  std::vector<std::vector<char>> copies;
  for (EncoderLayer& layer : layers) {
    for (ConstView* array : {&layer.query.weight, &layer.key.weight, &layer.down.weight}) {
      copies.push_back(misalign(*array));
    }
    for (std::optional<ConstView>* array : {&layer.up.bias, &layer.attention_norm.weight}) {
      if (*array) copies.push_back(misalign(**array));
    }
  }
  const Array output(DType::kFloat32, call.hidden.shape());
  encode(layers, call.inputs(), call.options, std::array{output.view({1, 2, 3})});
  EXPECT_EQ(output.values(), call.run(1)[0].values());
}

TEST_P(EncoderOn, EmbeddingsAreTheNormOfTheLookupsSum) {
  constexpr Index kWidth = 37;
  Random random(11);
  EncoderCall call({.batch = 3, .length = 45, .width = kWidth, .layers = 1}, random);
  call.options.runtime = {.threads = 2, .instruction_set = GetParam().instruction_set};
  const Array table = random_array(random, {1, 1, 45, kWidth}, 1, true);
  Array words(DType::kInt32, {1, 1, 3, 45});
  Array positions(DType::kInt64, {1, 1, 1, 45});
  for (Array* ids : {&words, &positions})
    ids->fill([&](const Axes&) { return random.between(0, 44); });
  const auto sum = [&](const Axes& at, Index feature) {
    const auto row = [&](const Array& ids) { return std::lround(ids.get({0, 0, at[1], at[2]})); };
    return table.get({0, 0, row(words), feature}) + table.get({0, 0, row(positions), feature});
  };
  call.hidden.fill([&](const Axes& at) {
    double squares = 0;
    for (Index feature = 0; feature < kWidth; ++feature) squares += std::pow(sum(at, feature), 2);
    return sum(at, at[3]) / std::sqrt(squares / kWidth);
  });
  add_padding(call, random, 0.8);
  const std::vector<double> wanted = call.reference()[0];
  call.hidden.fill([](const Axes&) { return kNan; });
  EncoderInputs inputs = call.inputs();
  inputs.embeddings = {
      {{table.view({2, 3}), words.view({2, 3})}, {table.view({2, 3}), positions.view({2, 3})}},
      {.epsilon = 0, .kind = NormKind::kRms}};
  const Array output(DType::kFloat32, call.hidden.shape());
  encode(call.layer_views(), inputs, call.options, std::array{output.view({1, 2, 3})});
  for (std::size_t index = 0; const double got : output.values())
    ASSERT_NEAR(got, wanted[index++], 2e-5 + (8 * flushed_float16()));
}

TEST_P(EncoderOn, NanStaysInItsSequence) {
  Random random(5);
  EncoderCall call({}, random);
  call.options.runtime.instruction_set = GetParam().instruction_set;
  call.hidden.set({0, 1, 3, 2}, kNan);
  for (const bool is_int8 : {false, true}) {
    call.is_int8 = is_int8;
    const Array output = call.run(1)[0];
    for_each_position(output.shape(),
                      [&](const Axes& at) { EXPECT_EQ(std::isnan(output.get(at)), at[1] == 1); });
  }
}

/// With these weights, the second half of a layer adds the activation of `up`'s bias to zeros.
TEST_P(EncoderOn, ActivationsAreAccurateOverTheirWholeRange) {
  constexpr Index kPoints = 300;
  Random random(6);
  EncoderCall call({.batch = 1, .length = 1, .width = kPoints, .inner = kPoints, .layers = 1},
                   random);
  call.options = {.norm_order = NormOrder::kPre,
                  .runtime = {.instruction_set = GetParam().instruction_set}};
  LayerArrays& layer = call.layers[0];
  for (Array* array : {&call.hidden, &layer.output.weight, &layer.up.weight}) {
    array->fill([](const Axes&) { return 0; });
  }
  layer.output.bias = layer.down.bias = std::nullopt;
  layer.down.weight.fill([](const Axes& at) { return at[2] == at[3]; });
  Array points(DType::kFloat32, {1, 1, 1, kPoints});
  points.fill([](const Axes& at) {
    return (at[3] % 2 == 0 ? 1 : -1) *
           (at[3] < 280 ? 0.03 * static_cast<double>(at[3]) : std::pow(50, at[3] - 279));
  });
  layer.up.bias = points;
  for (const Activation activation : {Activation::kGelu, Activation::kGeluTanh, Activation::kSilu,
                                      Activation::kQuickGelu, Activation::kRelu}) {
    layer.activation = activation;
    const std::vector<double> wanted = call.reference()[0];
    const std::vector<double> got = call.run(1)[0].values();
    for (Index index = 0; index < kPoints; ++index) {
      ASSERT_NEAR(got[index], wanted[index], 2e-7 * (1 + std::abs(wanted[index])))
          << static_cast<int>(activation) << " at " << points.get({0, 0, 0, index});
    }
  }
}

struct Arguments {
  std::vector<EncoderLayer> layers;
  EncoderInputs inputs;
  EncoderOptions options;
  std::vector<View> outputs;
};

void expect_refused(const std::string& message, const std::function<void(Arguments&)>& spoil) {
  Random random(7);
  const EncoderCall call({}, random);
  const Array output(DType::kFloat32, call.hidden.shape());
  Arguments given{call.layer_views(), call.inputs(), call.options, {output.view({1, 2, 3})}};
  spoil(given);
  try {
    encode(given.layers, given.inputs, given.options, given.outputs);
    ADD_FAILURE() << "No error for: " << message;
  } catch (const std::invalid_argument& error) {
    EXPECT_NE(std::string(error.what()).find(message), std::string::npos) << error.what();
  }
  EXPECT_TRUE(output.is_untouched());
}

TEST(Encoder, NamesABadArgumentAndWritesNothing) {
  expect_refused("layers[1].down.weight has shape (12, 8); expected (8, 12)",
                 [](Arguments& x) { x.layers[1].down = x.layers[1].up; });
  expect_refused("layers[0].up.bias has shape (8,); expected (12,)",
                 [](Arguments& x) { x.layers[0].up.bias = x.layers[0].down.bias; });
  expect_refused("layers[1].key.weight has dtype int8",
                 [](Arguments& x) { x.layers[1].key.weight.dtype = DType::kInt8; });
  expect_refused("layers[0].value.weight is on a GPU",
                 [](Arguments& x) { x.layers[0].value.weight.device = 0; });
  expect_refused("layers[0].attention_norm.epsilon is -1",
                 [](Arguments& x) { x.layers[0].attention_norm.epsilon = -1; });
  expect_refused("heads is 3", [](Arguments& x) { x.options.heads = 3; });
  expect_refused("hidden has 2 axes", [](Arguments& x) { x.inputs.hidden.rank = 2; });
  expect_refused("null address", [](Arguments& x) { x.inputs.hidden.data = nullptr; });
  expect_refused("real has 3 axes", [](Arguments& x) { x.inputs.real = x.inputs.hidden; });
  expect_refused("bias has shape (2, 5, 8)", [](Arguments& x) { x.inputs.bias = x.inputs.hidden; });
  expect_refused("offsets", [](Arguments& x) { x.inputs.mask = ragged({0, 9}); });
  expect_refused("rotary.sines has shape (12, 8); expected (5, 2)", [](Arguments& x) {
    x.inputs.rotary = {x.layers[0].up.weight, x.layers[0].up.weight};
  });
  expect_refused("outputs[0] has shape (2, 4, 8)", [](Arguments& x) { x.outputs[0].shape[1] = 4; });
  expect_refused("key_heads is 3", [](Arguments& x) { x.options.key_heads = 3; });
  expect_refused("layers[1] has a negative left", [](Arguments& x) { x.layers[1].left = -1; });
  expect_refused("layers[0].gate.weight has shape (8, 12)",
                 [](Arguments& x) { x.layers[0].gate = x.layers[0].down; });
  expect_refused("layers[0].key.int8 is missing",
                 [](Arguments& x) { x.layers[0].query.int8.emplace(x.layers[0].query.weight); });
  expect_refused("layers[0].query.int8 was made from a weight of another shape",
                 [](Arguments& x) { x.layers[0].query.int8.emplace(x.layers[0].up.weight); });
  expect_refused("embeddings has no lookups", [](Arguments& x) { x.inputs.embeddings.emplace(); });
  for (const int id : {-1, 12}) {
    expect_refused("lookups[0].ids holds " + std::to_string(id), [&](Arguments& x) {
      x.inputs.embeddings = {{{x.layers[0].up.weight, view(&id, DType::kInt32, {1, 1})}}, {}};
    });
  }
  expect_refused("1 outputs for 0 layers", [](Arguments& x) { x.layers.clear(); });
}

}  // namespace
}  // namespace maskwise::test
