// What masks show, read back through to_dense at shapes too large to check attention on.
#include <gtest/gtest.h>

#include <thread>

#include "support/each_set.h"
#include "support/random_masks.h"
#include "support/reference.h"
#include "support/short_floats.h"

namespace maskwise::test {
namespace {

using Masks = EachSet;
INSTANTIATE_TEST_SUITE_P(Sets, Masks, EachSet::sets(), EachSet::set_name);

Index wrong_pairs(const DenseMask& dense, const Rule& rule, const Shape& shape) {
  Index wrong = 0;
  for_each_position(axes_of(shape), [&](const Axes& pair) {
    if ((dense.visible.at(flatten(pair, axes_of(dense.shape))) == 1) != rule(pair)) ++wrong;
  });
  return wrong;
}

TEST_P(Masks, DeepExpressionsShowTheRightPairs) {
  Random random(GetParam().gpu ? 9 : static_cast<std::uint64_t>(GetParam().instruction_set));
  for (int round = 0; round < 60; ++round) {
    const Index queries = random.between(1, 40);
    const auto keys = random.pick<Index>({queries, random.between(1, 100), 600});
    const Shape shape{random.between(1, 2), random.between(1, 2), queries, keys};
    const MaskSpec spec = random_mask(random, shape, round % 4);
    const Plan planned = plan(spec.mask(), shape, GetParam());
    EXPECT_EQ(wrong_pairs(to_dense(planned), spec.rule(shape), shape), 0)
        << "round " << round << ": " << spec.text();
  }
}

TEST_P(Masks, LongChainsAndNarrowMasksShowTheRightPairs) {
  Random random(GetParam().gpu ? 19 : 10 + static_cast<std::uint64_t>(GetParam().instruction_set));
  for (int round = 0; round < 12; ++round) {
    const Shape shape{random.between(1, 2), random.between(1, 2), random.between(1, 5),
                      random.pick<Index>({700, 2500})};
    const bool is_union = round % 2 == 0;
    MaskSpec chain = scattered_mask(random, shape, is_union ? 0.01 : 0.99);
    for (Index parts = random.between(1, 11); parts > 0; --parts) {
      // Thinned, or a few of them would show everything.
      const MaskSpec part = random_mask(random, shape, 1) &
                            random.pick({window_spec(9, 40, Align::kBottomRight),
                                         scattered_mask(random, shape, 0.02), MaskSpec()});
      chain = is_union ? chain | part : chain & ~part;
    }
    if (round % 3 == 0) chain = chain & scattered_mask(random, shape, 0.01);
    const Plan planned = plan(chain.mask(), shape, GetParam());
    EXPECT_EQ(wrong_pairs(to_dense(planned), chain.rule(shape), shape), 0) << chain.text();
  }
}

TEST_P(Masks, SparseFloatsAreBiases) {
  for (const double density : {0.01, 0.7}) {
    Call call = make_call({.shape = {2, 2, 40, 300}});
    Random random(1);
    std::vector<Index> queries;
    std::vector<Index> keys;
    std::vector<double> values;
    Array same(DType::kFloat64, {1, 1, 40, 300});
    same.fill([&](const Axes& pair) {
      if (!random.chance(density)) return -kInfinity;
      queries.push_back(pair[2]);
      keys.push_back(pair[3]);
      return values.emplace_back(random.pick({0.0, -2.0, 1.5, -kInfinity}));
    });
    call.float_mask = same;
    const Index entries = std::ssize(values);
    const Mask mask = sparse({.shape = {40, 300},
                              .coordinates = {view(queries.data(), DType::kInt64, {entries}),
                                              view(keys.data(), DType::kInt64, {entries})},
                              .values = view(values.data(), DType::kFloat64, {entries})});
    EXPECT_EQ(Reference(call).mistakes(run(call, mask)), "") << density;
  }
}

TEST_P(Masks, AlibiIsABiasByDistance) {
  Random random(5);
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const double density : {1.0, 0.005}) {
      Call call = make_call({.shape = {2, 2, 70, 600}, .dtype = dtype});
      call.spec = scattered_mask(random, call.shape, density);
      Array slopes(DType::kFloat32, {1, 1, 2, 2});
      slopes.fill(
          [](const Axes& at) { return 0x1p-6 * static_cast<double>(1 + at[2] + (2 * at[3])); });
      const Results results =
          run(call, call.mask() & alibi(slopes.view({2, 3}), Align::kBottomRight));
      call.float_mask = Array(DType::kFloat32, axes_of(call.shape));
      call.float_mask->fill([&](const Axes& at) {
        return -slopes.get({0, 0, at[0], at[1]}) *
               static_cast<double>(std::abs(at[2] + 530 - at[3]));
      });
      EXPECT_EQ(Reference(call).mistakes(results), "");
    }
  }
}

TEST_P(Masks, ARelativeBiasIsAnArrayByDistance) {
  constexpr Index kReach = 20;
  Random random(6);
  for (const double density : {1.0, 0.005}) {
    Call call = make_call({.shape = {2, 2, 70, 600}});
    call.spec = scattered_mask(random, call.shape, density);
    Array table(DType::kFloat32, {1, 2, 1, (2 * kReach) + 1});
    table.fill([&](const Axes&) { return random.uniform(-2, 2); });
    const auto entry_of = [&](const Axes& at) {
      return Axes{0, at[1], 0, std::clamp(at[3] - at[2] - 530, -kReach, kReach) + kReach};
    };
    call.bias = table;
    const Results by_table = run(call, call.mask() & relative_bias(Align::kBottomRight));
    call.bias = Array(DType::kFloat32, axes_of(call.shape));
    call.bias->fill([&](const Axes& at) { return table.get(entry_of(at)); });
    Results results = by_table;
    results.bias_gradient = run(call).bias_gradient;
    EXPECT_EQ(Reference(call).mistakes(results), "");

    Array sums(DType::kFloat64, table.shape());
    sums.fill([](const Axes&) { return 0; });
    for_each_position(axes_of(call.shape), [&](const Axes& at) {
      sums.set(entry_of(at), sums.get(entry_of(at)) + results.bias_gradient.get(at));
    });
    for_each_position(table.shape(), [&](const Axes& at) {
      EXPECT_NEAR(by_table.bias_gradient.get(at), sums.get(at), 2e-5);
    });
  }
}

TEST(Alibi, ReadsNothingForAShapeWithoutPairs) {
  const std::vector<float> slopes(2, 1);
  for (const Shape& shape : {Shape{0, 2, 5, 5}, Shape{2, 0, 5, 5}}) {
    const float* first = shape.heads > 0 ? slopes.data() : nullptr;
    const Mask mask = padding(std::vector<Index>(shape.batch, 3)) &
                      alibi(view(first, DType::kFloat32, {shape.heads}), Align::kBottomRight);
    EXPECT_EQ(plan(mask, shape).shape(), shape);
  }
}

TEST(Predicate, IsAskedInPartsAndOnlyOnThePlanningThread) {
  const Shape shape{1, 1, 700, 1600};
  const auto shows = [](Index query, Index key) { return (query + (3 * key)) % 7 == 0; };
  const std::thread::id planner = std::this_thread::get_id();
  const Mask mask = predicate_by_region([&](const Region& region, const RegionReader& read) {
    EXPECT_EQ(std::this_thread::get_id(), planner);
    EXPECT_LT(count(region.size), count(axes_of(shape)) / 2);
    std::vector<std::uint8_t> answers(count(region.size));
    for (Index pair = 0; pair < std::ssize(answers); ++pair) {
      const Index keys = region.size[3];
      answers[pair] =
          shows(region.first[2] + (pair / keys), region.first[3] + (pair % keys)) ? 1 : 0;
    }
    read(view(answers.data(), DType::kBool, {region.size[2], region.size[3]}));
  });
  const Rule rule = [&](const Axes& pair) { return shows(pair[2], pair[3]); };
  EXPECT_EQ(wrong_pairs(to_dense(plan(mask, shape, {.threads = 4})), rule, shape), 0);
}

TEST(ToDense, StoresEqualRowsAndHeadsOnce) {
  const DenseMask dense = to_dense(plan(causal(), {4, 8, 2, 3}));
  EXPECT_EQ(dense.shape, (Shape{1, 1, 2, 3}));
  EXPECT_EQ(dense.visible, (std::vector<std::uint8_t>{1, 0, 0, 1, 1, 0}));
}

TEST(SmallestShape, FollowsTheMasksArrays) {
  const Array by_head(DType::kBool, {1, 4, 1, 6});
  EXPECT_EQ(smallest_shape(causal(), 5, 6), (Shape{1, 1, 5, 6}));
  EXPECT_EQ(smallest_shape(padding({1, 2, 3}) | ~dense(by_head.short_view()), 5, 6),
            (Shape{3, 4, 5, 6}));
}

}  // namespace
}  // namespace maskwise::test
