// How a call uses a GPU: its stream, its memory, and numbers that the host can't see.
#include <gtest/gtest.h>

#include <algorithm>

#include "emulator/machine.h"
#include "support/gpu_calls.h"
#include "support/reference.h"

namespace maskwise::test {
namespace {

/// Counts what it gives, and keeps it, as a CUDA graph's pool does.
struct Pool {
  std::vector<std::shared_ptr<std::vector<std::byte>>> blocks;
  std::size_t bytes = 0;

  std::shared_ptr<void> operator()(std::size_t size) {
    bytes += size;
    const auto& block =
        blocks.emplace_back(std::make_shared<std::vector<std::byte>>(size, std::byte{0xff}));
    return {block, block->data()};
  }
};

template <class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

TEST(GpuRuntime, AGraphReplaysWithNewOffsetsAndANewSeed) {
  Call call = gpu_call({.shape = {1, 2, 90, 90}, .dtype = DType::kBFloat16});
  call.options.dropout = 0.5;
  std::vector<Index> offsets = {0, 0, 0};
  std::vector<Index> seed = {0};
  emulator::Graph graph;
  Pool pool;
  const Results replayed(call);
  {
    Options options = call.options;
    options.seed_array = on_gpu(seed);
    options.runtime.gpu = Gpu{.stream = &graph, .allocate = std::ref(pool)};
    // The host's arrays are gone by the time of the replay.
    const std::vector<float> zeros(std::size_t{90} * 90);
    const Mask mask = ragged(on_gpu(offsets)) & prefix({50}) &
                      dense(view(zeros.data(), DType::kFloat32, {90, 90}));
    const Plan ran = forward(call.inputs(), mask, options, replayed.outputs(call));
    backward(call.inputs(), ran, options, replayed.upstream(call), replayed.gradients(call));
  }
  EXPECT_TRUE(replayed.out.is_untouched());
  for (const Index middle : {20, 77}) {
    offsets = {0, middle, 88};
    call.options.seed = seed[0] = middle;
    graph.replay();
    EXPECT_EQ(replayed.bits(), run(call, ragged(offsets) & prefix({50})).bits());
  }
}

TEST(GpuRuntime, ATreeIsReadBackUnlessAGraphIsBeingCaptured) {
  const Shape shape{1, 1, 3, 5};
  const std::vector<Index> parents = {-1, 0, 0};
  const std::vector<Index> sinks = {1};
  const Mask mask = tree(on_gpu(parents)) & (window(1, 0) | prefix(on_gpu(sinks)));
  EXPECT_EQ(to_dense(plan(mask, shape, {.gpu = Gpu{}})).visible,
            (std::vector<std::uint8_t>{1, 1, 1, 0, 0, 1, 0, 1, 1, 0, 1, 0, 1, 0, 1}));

  emulator::Graph graph;
  Pool pool;
  const Runtime capturing{.gpu = Gpu{.stream = &graph, .allocate = std::ref(pool)}};
  EXPECT_NE(error_of([&] { plan(mask, shape, capturing); }).find("Make a Plan before"),
            std::string::npos);
}

/// Tells whether the memory that it gave is still in use.
struct Watcher {
  std::vector<std::weak_ptr<void>> given;

  std::shared_ptr<void> operator()(std::size_t size) {
    const auto block = std::make_shared<std::vector<std::byte>>(size, std::byte{0xff});
    given.emplace_back(block);
    return {block, block->data()};
  }
  bool is_all_free() const { return std::ranges::all_of(given, &std::weak_ptr<void>::expired); }
};

TEST(GpuRuntime, APlanIsWaitedForOnAnotherStream) {
  const Call call = gpu_call({.shape = {1, 1, 70, 70}});
  const Mask mask = ragged({0, 30, 70});
  const Results expected = run(call, mask);
  emulator::Queue other;
  const Plan made = plan(mask, call.shape, {.gpu = Gpu{.stream = &other}});
  EXPECT_FALSE(other.work.empty());
  EXPECT_EQ(run(call, made).bits(), expected.bits());
  run(call);  // Lets go of the plan while its stream is still there.
}

TEST(GpuRuntime, APlanLivesAsLongAsAnotherStreamOrAGraphNeedsIt) {
  const Call call = gpu_call({.shape = {1, 1, 70, 70}, .dtype = DType::kFloat16});
  const Mask mask = ragged({0, 30, 70});
  const Results expected = run(call, mask);
  for (const bool is_graph : {false, true}) {
    Watcher watcher;
    emulator::Queue other{.is_graph = is_graph};
    Options options = call.options;
    options.runtime.gpu = Gpu{.stream = &other};
    const Results results(call);
    forward(call.inputs(), plan(mask, call.shape, {.gpu = Gpu{.allocate = std::ref(watcher)}}),
            options, results.outputs(call));
    run(call);
    ASSERT_FALSE(watcher.is_all_free());
    other.finish();
    EXPECT_EQ(results.out.values(), expected.out.values());
    run(call);
    EXPECT_TRUE(watcher.is_all_free());
  }
}

TEST(GpuRuntime, ALargeArrayOnTheHostIsReadAtOnceWithoutWaiting) {
  const Call call = gpu_call({.shape = {1, 1, 100, 100}, .dtype = DType::kFloat16});
  std::vector<std::uint8_t> shown(std::size_t{100} * 100);
  const Mask mask = dense(view(shown.data(), DType::kBool, {100, 100}));
  const auto show_each = [&](std::size_t step) {
    for (std::size_t index = 0; index < shown.size(); ++index) shown[index] = index % step == 0;
  };
  ASSERT_EQ(gpu_obstacle({}), "");
  emulator::Queue stream;
  Options options = call.options;
  options.runtime.gpu = Gpu{.stream = &stream};
  const std::array results = {Results(call), Results(call)};
  for (const std::size_t turn : {0, 1}) {
    show_each(3 + turn);
    forward(call.inputs(), mask, options, results[turn].outputs(call));
  }
  EXPECT_TRUE(results[0].out.is_untouched());
  stream.finish();
  for (const std::size_t turn : {0, 1}) {
    show_each(3 + turn);
    EXPECT_EQ(results[turn].out.values(), run(call, mask).out.values());
  }
}

TEST(GpuRuntime, SmallCallsNeedFewLaunches) {
  const Call call = gpu_call({.shape = {2, 1, 200, 200}, .dtype = DType::kFloat16});
  const Results results(call);
  ASSERT_EQ(gpu_obstacle({}), "");
  const auto launches = [&](const MaskOrPlan& mask) {
    emulator::launches = 0;
    forward(call.inputs(), mask, call.options, results.outputs(call));
    return emulator::launches;
  };
  Array padded(DType::kFloat16, {2, 1, 200, 200});
  padded.fill([](const Axes& pair) { return pair[3] < 160 ? 0 : -HUGE_VAL; });
  const Mask array = dense(call.placed(padded.view()));
  const std::vector<Index> offsets = {0, 70, 200};
  EXPECT_EQ(launches(Mask()), 1);
  EXPECT_EQ(launches(causal()), 1);
  EXPECT_EQ(launches(window(9, 3, Align::kBottomRight) & causal()), 1);
  EXPECT_EQ(launches(plan(array, call.shape, call.options.runtime)), 1);
  EXPECT_EQ(launches(array), 2);
  EXPECT_EQ(launches(ragged(on_gpu(offsets)) & window(9, 0)), 2);
}

TEST(GpuRuntime, ABackwardPassIsThreeLaunches) {
  const Call call = gpu_call({.shape = {1, 1, 60, 60}, .dtype = DType::kFloat16});
  const Results results(call);
  const Plan ran = forward(call.inputs(), ragged({0, 20, 60}), call.options, results.outputs(call));
  emulator::launches = 0;
  backward(call.inputs(), ran, call.options, results.upstream(call), results.gradients(call));
  EXPECT_EQ(emulator::launches, 3);
}

TEST(GpuRuntime, DecodingReadsTheKeysOnceForAGroupAndFillsTheGpu) {
  ASSERT_EQ(gpu_obstacle({}), "");
  const Call call = gpu_call({.shape = {1, 16, 1, 2048}, .key_heads = 2, .dtype = DType::kFloat16});
  const Results results(call);
  emulator::largest_grid = 0;
  emulator::copied_bytes = 0;
  forward(call.inputs(), causal(Align::kBottomRight), call.options, results.outputs(call));
  EXPECT_GE(emulator::largest_grid, 2 * emulator::facts.multiprocessors);
  const Index keys_and_values = Index{2} * 2 * 2048 * 8 * 2;
  EXPECT_GE(emulator::copied_bytes, keys_and_values);
  EXPECT_LT(emulator::copied_bytes, keys_and_values * 21 / 20);
}

TEST(GpuRuntime, NumbersOutOfRangeAreClampedAsOnTheCpuWhenAsked) {
  const std::vector<Index> wild = {-5, 7, Index{1} << 50};
  const std::vector<Index> lengths = {99, -1};
  const std::vector<Index> long_one = {99};
  const std::vector<Index> negative = {-3};
  const auto masks = [&](const auto& list) {
    return std::vector{ragged(list(wild)) & causal(Align::kBottomRight),
                       ragged(list(wild), {}, list(lengths)),
                       padding(list(long_one), list(long_one)),
                       padding(list(negative)),
                       prefix(list(negative)),
                       select(list(wild))};
  };
  const auto on_host = [](const std::vector<Index>& numbers) {
    return view(numbers.data(), DType::kInt64, {std::ssize(numbers)});
  };
  const std::vector<Index> pairs = {28 + 91, 49, 400, 0, 0, 40};
  for (std::size_t index = 0; index < pairs.size(); ++index) {
    const Shape shape{1, 1, 20, 20};
    const DenseMask clamped = to_dense(plan(masks(on_gpu)[index], shape, {.gpu = Gpu{}}));
    EXPECT_EQ(std::ranges::count(clamped.visible, 1), pairs[index]);
    EXPECT_EQ(to_dense(plan(masks(on_host)[index], shape, {.clamps_indices = true})).visible,
              clamped.visible);
    EXPECT_NE(error_of([&] { plan(masks(on_host)[index], shape, {.gpu = Gpu{}}); }), "");
  }
}

TEST(GpuRuntime, OffsetsInAnyOrderStayInBounds) {
  Random random(1);
  const Call call = gpu_call({.shape = {1, 1, 70, 70}});
  for (int round = 0; round < 20; ++round) {
    std::vector<Index> offsets(6);
    for (Index& offset : offsets) offset = random.between(-20, 100);
    for (const double value : run(call, ragged(on_gpu(offsets)) & causal()).out.values())
      ASSERT_LE(std::abs(value), 1.5);
  }
}

TEST(GpuRuntime, MemoryIsLinearInLength) {
  const auto bytes = [](Index tokens) {
    Pool pool;
    emulator::Graph never_run;
    const std::vector<Index> ids(tokens);
    plan(documents(on_gpu(ids)) & (window(9, 0) | prefix({4})) & dense(on_gpu(ids)),
         {1, 8, tokens, tokens}, {.gpu = Gpu{.stream = &never_run, .allocate = std::ref(pool)}});
    return static_cast<double>(pool.bytes) / static_cast<double>(tokens);
  };
  EXPECT_LT(bytes(1'000'000), 160);
  EXPECT_LT(bytes(1'000'000), 1.1 * bytes(100'000));
}

TEST(GpuRuntime, CellsWidenForVeryManyKeys) {
  const Call call = gpu_call({.shape = {1, 1, 3, 140'000}, .head_size = 1},
                             window_spec(300, 0, Align::kBottomRight));
  EXPECT_EQ(Reference(call).mistakes(run(call)), "");
}

TEST(GpuRuntime, ArraysOnAnotherDeviceAreRefusedByName) {
  const Call call = gpu_call({.shape = {1, 1, 4, 4}});
  const Call on_cpu({.shape = call.shape});
  const std::vector<Index> lengths = {3};
  const auto refusal = [](const Inputs& inputs, const MaskOrPlan& mask, const Options& options) {
    return error_of([&] { explain(inputs, mask, options); });
  };
  Inputs mixed = call.inputs();
  mixed.k.device = 1;
  EXPECT_EQ(refusal(mixed, Mask(), call.options),
            "attention: k is on cuda:1, but the call runs on cuda:0; expected one device.");
  EXPECT_TRUE(refusal(call.inputs(), Mask(), {}).starts_with("attention: q is on cuda:0"));
  EXPECT_TRUE(refusal(on_cpu.inputs(), padding(on_gpu(lengths)), {})
                  .starts_with("attention: the mask is on cuda:0"));
  EXPECT_TRUE(refusal(on_cpu.inputs(), plan(causal(), call.shape, call.options.runtime), {})
                  .starts_with("attention: the plan is on cuda:0"));
}

TEST(GpuRuntime, AMaskOfManyPartsIsPlannedOnTheCpuIfItsArraysAreThere) {
  Call call = gpu_call({.shape = {1, 1, 70, 70}}, window_spec(0, 0, Align::kTopLeft));
  for (Index reach = 2; reach < 60; reach += 3) {
    call.spec = call.spec | (window_spec(reach, 0, Align::kTopLeft) &
                             ~window_spec(reach - 1, 0, Align::kTopLeft));
  }
  EXPECT_EQ(Reference(call).mistakes(run(call)), "");
  const std::vector<Index> lengths = {3};
  EXPECT_TRUE(error_of([&] {
                run(call, call.mask() & padding(on_gpu(lengths)));
              }).ends_with("Move its arrays to the CPU."));
}

}  // namespace
}  // namespace maskwise::test
