// Plans own their data and serve many threads; explain reports what a mask saves.
#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "support/each_set.h"
#include "support/random_calls.h"
#include "support/random_masks.h"
#include "support/reference.h"
#include "support/short_floats.h"

namespace maskwise::test {
namespace {

using Plans = EachSet;
using Explain = EachSet;
INSTANTIATE_TEST_SUITE_P(Sets, Plans, EachSet::sets(), EachSet::set_name);
INSTANTIATE_TEST_SUITE_P(Sets, Explain, EachSet::sets(), EachSet::set_name);

TEST_P(Plans, OutliveTheArraysTheyWereMadeFrom) {
  Call call = make_call({.shape = {2, 2, 40, 40}});
  Random random(1);
  call.spec = scattered_mask(random, call.shape, 0.5);
  Array biases(DType::kFloat16, {1, 2, 40, 40});
  biases.fill([&](const Axes&) { return random.uniform(-2, 2); });
  call.float_mask = biases;
  const Reference reference(call);
  const Plan planned = plan(call.mask(), call.shape, call.options.runtime);
  EXPECT_EQ(planned.shape(), call.shape);

  biases.fill([](const Axes&) { return kNaN; });
  biases = {};
  call.float_mask.reset();
  call.spec = {};
  EXPECT_EQ(reference.mistakes(run(call, planned)), "");
}

TEST_P(Plans, AreNotRememberedByAnArraysAddress) {
  Call call = make_call({.shape = {1, 1, 20, 20}});
  Array array(DType::kBool, axes_of(call.shape));
  call.spec = dense_spec(array);
  for (const Index period : {2, 3}) {
    array.fill([=](const Axes& pair) { return (pair[2] + pair[3]) % period == 0; });
    EXPECT_EQ(Reference(call).mistakes(run(call)), "");
  }
}

TEST_P(Plans, KeepAKeyHiddenThatABiasWouldBringBack) {
  Call call = make_call({.shape = {1, 1, 1, 2}, .head_size = 1});
  Array mask(DType::kFloat32, axes_of(call.shape));
  Array bias(DType::kFloat32, axes_of(call.shape));
  mask.fill([](const Axes& pair) { return pair[3] == 0 ? -1e4 : 0; });
  bias.fill([](const Axes& pair) { return pair[3] == 1 ? -1e4 : 0; });
  call.float_mask = mask;
  call.bias = bias;
  call.q.fill([](const Axes&) { return 0; });
  call.v.fill([](const Axes& at) { return at[2]; });
  EXPECT_EQ(run(call).out.values(), std::vector{0.5});
  EXPECT_EQ(run(call, plan(call.mask(), call.shape)).out.values(), std::vector{1.0});
  const Plan on_device = plan(call.mask(), call.shape, call.options.runtime);
  EXPECT_EQ(run(call, on_device).out.values(), std::vector{1.0});
  // A GPU leaves a predicate to the host's planner.
  const Mask everything = predicate([](Index, Index, Index, Index) { return true; });
  EXPECT_EQ(run(call, call.mask() & everything).out.values(), std::vector{0.5});
}

TEST_P(Plans, JudgeABiasAmongTheKeysThatTheyShow) {
  // A GPU keeps a bit for each pair beside arrays with a row for each query, and none otherwise.
  for (const Index rows : {1, 70}) {
    Call call = make_call({.shape = {1, 1, 70, 90}, .dtype = DType::kFloat64});
    Random random(rows);
    Array mask(DType::kFloat64, {1, 1, rows, 90});
    Array bias(DType::kFloat64, {1, 1, rows, 90});
    mask.fill([&](const Axes& at) { return at[3] == 0 ? 0 : random.pick({0.5, -1.0, -1e4}); });
    bias.fill([&](const Axes& at) {
      return mask.get(at) == -1e4 ? 3e4 : random.pick({0.0, 2.0, -1e4, -kInfinity});
    });
    call.spec = causal_spec();
    call.float_mask = mask;
    call.bias = bias;
    const Results results = run(call, plan(call.mask(), call.shape, call.options.runtime));
    mask.fill([&](const Axes& at) { return mask.get(at) == -1e4 ? -kInfinity : mask.get(at); });
    EXPECT_EQ(Reference(call).mistakes(results), "") << rows;
  }
}

TEST_P(Plans, ServeSeveralThreadsAtOnce) {
  Call call = make_call({.shape = {1, 2, 130, 130}, .head_size = 16});
  Random random(2);
  call.spec = causal_spec() & scattered_mask(random, call.shape, 0.6);
  call.options.runtime.threads = 3;
  const Plan shared = plan(call.mask(), call.shape, call.options.runtime);

  std::vector<std::vector<Results>> results(4);
  std::vector<std::thread> threads;
  threads.reserve(results.size());
  for (std::vector<Results>& own : results) {
    threads.emplace_back([&] {
      for (int repeat = 0; repeat < 3; ++repeat) own.push_back(run(call, shared));
    });
  }
  for (std::thread& thread : threads) thread.join();

  const Results alone = run(call, shared);
  EXPECT_EQ(Reference(call).mistakes(alone), "");
  for (const std::vector<Results>& own : results) {
    for (const Results& result : own) EXPECT_EQ(result.bits(), alone.bits());
  }
}

TEST_P(Explain, CountsTheVisiblePairs) {
  Random random(3);
  for (int round = 0; round < 40; ++round) {
    Dimensions dimensions = random_dimensions(random);
    dimensions.head_size = dimensions.value_size = 4;
    Call call = random_call(random, dimensions, random_mask(random, dimensions.shape, 1));
    call.options.runtime = GetParam();
    const std::vector<double> offsets = score_offsets(call);
    const auto hidden = static_cast<double>(std::ranges::count(offsets, -kInfinity));
    const Explanation explanation = explain(call.inputs(), call.mask(), call.options);
    EXPECT_NEAR(explanation.visible, 1 - (hidden / static_cast<double>(offsets.size())), 1e-12)
        << describe(call);
    EXPECT_GE(explanation.computed, explanation.visible) << describe(call);
  }
}

TEST_P(Explain, NamesTheKernelAndTheWorkThatIsSkipped) {
  const DType dtype = GetParam().gpu ? DType::kFloat32 : DType::kBFloat16;
  const Call call = make_call({.shape = {1, 1, 1024, 1024}, .head_size = 64, .dtype = dtype});
  const auto explained = [&](const Mask& mask) {
    return explain(call.inputs(), mask, call.options);
  };
  const std::string device = GetParam().gpu
                                 ? "cuda emulated plain"
                                 : "cpu " + std::string(name(GetParam().instruction_set));
  EXPECT_EQ(explained({}).kernel, device + " tiled");
  EXPECT_EQ(explained({}).computed, 1);
  EXPECT_LT(explained(causal()).computed, 0.6);
  EXPECT_LT(explained(window(32, 0)).computed, 0.15);

  Random random(4);
  const Explanation sparse = explained(scattered_mask(random, call.shape, 0.002).mask());
  EXPECT_TRUE(sparse.kernel.ends_with("sparse")) << sparse.kernel;
  EXPECT_LT(sparse.computed, 0.01);
}

TEST_P(Explain, DescribesAndPicturesTheMask) {
  const Call call = make_call({.shape = {1, 1, 1024, 1024}, .head_size = 64});
  const Explanation explanation = explain(call.inputs(), causal(), call.options);
  EXPECT_EQ(explanation.shape, call.shape);
  EXPECT_NE(explanation.description.find(explanation.kernel), std::string::npos);
  EXPECT_NE(explanation.description.find("causal"), std::string::npos) << explanation.description;

  ASSERT_EQ(explanation.pictures.size(), 1U);
  const Picture& picture = explanation.pictures.front();
  ASSERT_EQ(std::ssize(picture.treatment), picture.rows * picture.columns);
  ASSERT_EQ(picture.visible.size(), picture.treatment.size());
  const Index top_right = picture.columns - 1;
  const Index bottom_left = (picture.rows - 1) * picture.columns;
  EXPECT_EQ(picture.treatment[top_right], Treatment::kSkipped);
  EXPECT_EQ(picture.visible[top_right], 0);
  EXPECT_EQ(picture.treatment[bottom_left], Treatment::kFull);
  EXPECT_EQ(picture.visible[bottom_left], 255);
}

}  // namespace
}  // namespace maskwise::test
