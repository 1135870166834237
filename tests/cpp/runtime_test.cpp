// Threads, executors and instruction sets.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>

#include "support/each_set.h"
#include "support/executors.h"

namespace maskwise::test {
namespace {

using Threads = EachSet;
INSTANTIATE_TEST_SUITE_P(Sets, Threads, EachSet::cpu_sets(), EachSet::set_name);

const std::array kOneHeadAndDecoding = {Dimensions{.shape = {1, 1, 512, 512}, .head_size = 16},
                                        Dimensions{.shape = {1, 1, 1, 16384}, .head_size = 16}};

TEST_P(Threads, ResultsDoNotDependOnWhichThreadRunsWhat) {
  for (const Dimensions& dimensions : kOneHeadAndDecoding) {
    Call call = make_call(dimensions);
    call.spec = causal_spec(Align::kBottomRight);
    call.options.dropout = 0.2;
    call.options.runtime.threads = 4;
    const std::vector<std::uint64_t> first = run(call).bits();
    SpawningExecutor spawning;
    BusyExecutor busy;
    for (Executor* executor : std::initializer_list<Executor*>{nullptr, &spawning, &busy}) {
      call.options.runtime.executor = executor;
      EXPECT_EQ(run(call).bits(), first);
    }
  }
}

TEST_P(Threads, EachPassSpreadsOverTheExecutorWithinTheLimit) {
  for (const Dimensions& dimensions : kOneHeadAndDecoding) {
    for (const int threads : {1, 3}) {
      Call call = make_call(dimensions);
      const Results results(call);
      SpawningExecutor for_forward;
      SpawningExecutor for_backward;
      call.options.runtime.threads = threads;
      call.options.runtime.executor = &for_forward;
      forward(call.inputs(), Mask(), call.options, results.outputs(call));
      call.options.runtime.executor = &for_backward;
      backward(call.inputs(), Mask(), call.options, results.upstream(call),
               results.gradients(call));
      EXPECT_EQ(std::max(for_forward.most_workers(), 1), threads) << call.shape.queries;
      EXPECT_LE(for_backward.most_workers(), threads) << call.shape.queries;
      if (call.shape.queries > 1) {
        EXPECT_EQ(std::max(for_backward.most_workers(), 1), threads);
      }
    }
  }
}

TEST_P(Threads, TheCallersThreadKeepsItsDenormals) {
  run(make_call({.shape = {1, 1, 20, 20}}));
  const volatile float smallest_normal = 0x1p-126F;
  EXPECT_EQ(std::bit_cast<std::uint32_t>(smallest_normal / 2), 0x00400000U);
}

TEST(InstructionSets, StartWithThePortableOneAndHoldTheDefault) {
  const std::vector<InstructionSet> sets = available_instruction_sets();
  ASSERT_FALSE(sets.empty());
  EXPECT_EQ(name(sets.front()), "scalar");
  EXPECT_TRUE(std::ranges::is_sorted(sets));
  EXPECT_EQ(std::ranges::count(sets, default_instruction_set()), 1);
}

}  // namespace
}  // namespace maskwise::test
