// Random calls agree with float64 math, forward and backward, on every instruction set and on the
// emulated GPU.
#include <gtest/gtest.h>

#include "support/each_set.h"
#include "support/effort.h"
#include "support/executors.h"
#include "support/random_calls.h"
#include "support/random_masks.h"
#include "support/reference.h"

namespace maskwise::test {
namespace {

/// Varies all that must not matter: threads, output strides, and how each pass gets its plan.
void check(Random& random, Call call) {
  const Reference reference(call);
  SpawningExecutor spawning;
  BusyExecutor busy;
  std::vector<Runtime> runtimes;
  for (const InstructionSet set : available_instruction_sets()) {
    if (set > InstructionSet::kAvx512 && call.q.dtype() != DType::kBFloat16) continue;
    runtimes.push_back({.threads = random.pick({1, 2, 3, 7}),
                        .executor = random.pick<Executor*>({nullptr, nullptr, &spawning, &busy}),
                        .instruction_set = set});
  }
  const Gpu gpu{.device = random.pick({0, 3}), .deterministic = random.chance(0.3)};
  if (has_gpu()) runtimes.push_back({.gpu = gpu});
  for (const Runtime& runtime : runtimes) {
    call.options.runtime = runtime;
    MaskOrPlan mask = call.mask();
    if (random.chance(0.3))
      mask = plan(call.mask(), call.shape, random.pick({runtime, runtime, Runtime{}}));
    const Results results(call, &random);
    const Plan ran = forward(call.inputs(), mask, call.options, results.outputs(call));
    if (random.chance(0.6)) mask = ran;
    backward(call.inputs(), mask, call.options, results.upstream(call), results.gradients(call));
    EXPECT_EQ(reference.mistakes(results), "")
        << describe(call) << (runtime.gpu ? " on the GPU" : "");
  }
}

void check_with_random_mask(Random& random, const Dimensions& dimensions) {
  const int depth = random.pick({-1, 0, 0, 1, 1, 2});
  const MaskSpec spec = depth < 0 ? MaskSpec() : random_mask(random, dimensions.shape, depth);
  check(random, random_call(random, dimensions, spec));
}

/// The parameter is the seed, so a failing test's name is enough to run it again.
class Seeded : public testing::TestWithParam<int> {
 protected:
  Random random_{static_cast<std::uint64_t>(GetParam())};
};

using AnyCall = Seeded;
using Extreme = Seeded;
using FewRows = Seeded;
using Pairs = Seeded;  // Calls that are large enough to multiply bfloat16 as it is.
INSTANTIATE_TEST_SUITE_P(Seeds, Pairs, seeds(40));
INSTANTIATE_TEST_SUITE_P(Seeds, FewRows, seeds(40));
INSTANTIATE_TEST_SUITE_P(Seeds, AnyCall, seeds(400));
INSTANTIATE_TEST_SUITE_P(Seeds, Extreme, seeds(10));

TEST_P(AnyCall, MatchesReference) { check_with_random_mask(random_, random_dimensions(random_)); }

TEST_P(Extreme, WideHeadsMatchReference) {
  check_with_random_mask(random_, {.shape = {1, 2, 19, 21},
                                   .key_heads = 1,
                                   .head_size = random_.pick<Index>({1025, 1100, 4096}),
                                   .value_size = random_.pick<Index>({3, 1031}),
                                   .dtype = random_float_type(random_)});
}

TEST_P(Extreme, WideValuesOverManyKeysMatchReference) {
  check(random_, Call({.shape = {1, 1, 32, 600},
                       .head_size = 5,
                       .value_size = GetParam() == 0 ? 2049 : 130,
                       .dtype = DType::kBFloat16}));
}

TEST_P(Pairs, MatchReference) {
  const Shape shape{random_.between(1, 2), 2, random_.between(32, 150), random_.between(32, 250)};
  check_with_random_mask(random_, {.shape = shape,
                                   .key_heads = random_.between(1, 2),
                                   .head_size = random_.pick<Index>({1, 7, 16, 32, 33, 64}),
                                   .value_size = random_.pick<Index>({1, 15, 32, 40}),
                                   .dtype = DType::kBFloat16});
}

TEST_P(Extreme, DecodingMatchesReference) {
  check_with_random_mask(random_,
                         {.shape = {1, 4, random_.between(1, 3), random_.between(2000, 5000)},
                          .key_heads = 1,
                          .head_size = random_.pick<Index>({16, 40}),
                          .dtype = random_float_type(random_)});
}

TEST_P(Extreme, OneLongHeadMatchesReference) {
  const Index length = random_.between(400, 600);
  check_with_random_mask(random_,
                         {.shape = {1, 1, length, length}, .dtype = random_float_type(random_)});
}

TEST_P(Extreme, VerySparseArraysMatchReferenceOnTheRowKernel) {
  const Dimensions dimensions{.shape = {1, 2, 70, 900},
                              .key_heads = random_.between(1, 2),
                              .head_size = random_.between(1, 70),
                              .dtype = random_float_type(random_)};
  const Call call =
      random_call(random_, dimensions, scattered_mask(random_, dimensions.shape, 0.004));
  EXPECT_NE(explain(call.inputs(), call.mask(), call.options).kernel.find("sparse"),
            std::string::npos);
  check(random_, call);
}

TEST_P(Extreme, BandsAmongScatteredPairsMatchReference) {
  const Dimensions dimensions{
      .shape = {1, 1, 200, 700}, .head_size = 24, .dtype = random_float_type(random_)};
  const MaskSpec spec =
      window_spec(40, 40, Align::kBottomRight) | scattered_mask(random_, dimensions.shape, 0.01);
  check(random_, random_call(random_, dimensions, spec));
}

// Neighbouring rows with the same keys share their loads in the row kernel.
TEST_P(FewRows, MatchReference) {
  const Shape shape{random_.between(1, 9), 2, random_.between(2, 9), random_.between(1, 150)};
  check_with_random_mask(random_, {.shape = shape,
                                   .key_heads = random_.between(1, 2),
                                   .head_size = random_.pick<Index>({7, 32, 64, 130, 300}),
                                   .value_size = random_.pick<Index>({5, 40, 64, 270}),
                                   .dtype = random_float_type(random_)});
}

TEST(EveryHeadSize, MatchesReference) {
  Random random(1);
  for (Index size = 1; size <= 300; ++size) {
    if (effort() < 1 && !random.chance(effort())) continue;
    const Call call({.shape = {1, 1, random.pick<Index>({1, 17}), 5},
                     .head_size = size,
                     .value_size = 301 - size,
                     .dtype = random_float_type(random)});
    check(random, call);
  }
}

TEST(Reference, NoticesOneWronglyVisibleKey) {
  for (const DType dtype : {DType::kFloat64, DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    Call call({.shape = {1, 1, 40, 40}, .dtype = dtype});
    call.spec = window_spec(20, 0, Align::kTopLeft);
    const std::string mistakes = Reference(call).mistakes(run(call, window(21, 0)));
    for (const char* name : {"out[", "lse[", "q's gradient[", "k's gradient[", "v's gradient["}) {
      EXPECT_NE(mistakes.find(name), std::string::npos) << name << " in " << describe(call);
    }
  }
}

}  // namespace
}  // namespace maskwise::test
