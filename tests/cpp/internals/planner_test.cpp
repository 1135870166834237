// What planning reads, asks and keeps follows the visible pairs, and the number of a mask's parts.
#include "mask/planner.h"

#include <gtest/gtest.h>
#include <maskwise/maskwise.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "cpu/backend.h"
#include "support/random.h"

namespace maskwise::detail {
namespace {

constexpr Index kTokens = 8000;
constexpr Shape kShape{1, 2, kTokens, kTokens};
/// A bit for each pair of one head would take 1,000 bytes for each token.
constexpr Index kFewForEachToken = 500 * kTokens;

Index bytes_of(const Plan& plan) {
  const PlanData& data = plan.data();
  Index bytes = (4 * data.sets.stored_words()) + (12 * std::ssize(data.rows.spans));
  for (const Bias& bias : data.biases) {
    bytes += bias.listed ? 12 * std::ssize(bias.listed->keys) : bias.storage->size();
  }
  return bytes;
}

class PlanningCost : public testing::Test {
 protected:
  Plan plan_of(const MaskOrPlan& mask, const Tensor& bias = {}, const Shape& shape = kShape) {
    static const Scanner kCounting{[](const Row& row, Word* bits) {
                                     entries_read += row.size;
                                     cpu::scanner({}).mark_nonzero(row, bits);
                                   },
                                   [](const Row& row, double depth, Word* bits) {
                                     entries_read += row.size;
                                     return cpu::scanner({}).mark_near_top(row, depth, bits);
                                   }};
    entries_read = 0;
    return make_plan(mask, {shape, bias, true, runtime_, kCounting});
  }

  /// A square over a line of numbers. With a step of 1, it is constant along its antidiagonals.
  ConstView floats(const std::function<double()>& draw, Index step = 1) {
    std::vector<float>& line = floats_.emplace_back((step + 1) * kTokens);
    std::ranges::generate(line, [&] { return static_cast<float>(draw()); });
    return {line.data(), DType::kFloat32, 2, {kTokens, kTokens}, {step, 1}};
  }
  ConstView gentle(Index step = 1) {
    return floats([&] { return random_.uniform(-1, 1); }, step);
  }

  Mask selection(Index columns) {
    std::vector<Index>& keys = keys_.emplace_back(kTokens * columns);
    std::ranges::generate(keys, [&] { return random_.between(0, kTokens - 1); });
    return select(view(keys.data(), DType::kInt64, {kTokens, columns}));
  }

  /// Masks that show each query 20 keys at most.
  std::vector<Mask> narrow_masks() {
    std::vector<Index> ids(kTokens);
    std::vector<Index> scattered_ids(kTokens);
    for (Index token = 0; token < kTokens; ++token) {
      ids[token] = token / 16;
      scattered_ids[token] = token % (kTokens / 16);
    }
    return {window(8, 8),   selection(8), window(8, 0) | (prefix({4}) & causal()),
            documents(ids), prefix({16}), documents(scattered_ids)};
  }

  static inline Index entries_read = 0;  // NOLINT(readability-identifier-naming)
  test::Random random_{1};

 private:
  Runtime runtime_{.threads = 1};
  std::vector<std::vector<float>> floats_;
  std::vector<std::vector<Index>> keys_;
};

TEST_F(PlanningCost, ArraysAreReadOnlyWhereTheRestShowsThem) {
  const ConstView steep = floats([&] { return random_.uniform(-1e4, 1e4); });
  const ConstView holes = floats([&] { return random_.pick({0.0, 1.0, -1e9}); }, 2);
  ConstView bytes = gentle();
  bytes.dtype = DType::kBool;
  for (const Mask& narrow : narrow_masks()) {
    for (const ConstView& array : {gentle(), steep, holes, bytes}) {
      EXPECT_LT(bytes_of(plan_of(dense(array) & narrow)), kFewForEachToken);
      EXPECT_LT(entries_read, 60 * kTokens);
    }
    for (const MaskOrPlan& mask : {MaskOrPlan(narrow), MaskOrPlan(plan_of(narrow))}) {
      plan_of(mask, align_right(steep));
      EXPECT_LT(entries_read, 60 * kTokens);
    }
    plan_of((window(1, 1) | ~dense(bytes) | dense(gentle())) & narrow);
    EXPECT_LT(entries_read, 60 * kTokens);
  }
}

TEST_F(PlanningCost, ABiasIsNotReadWhereASparseMaskStoresNothing) {
  std::vector<Index> tokens(kTokens);
  std::iota(tokens.begin(), tokens.end(), 0);
  const ConstView places = view(tokens.data(), DType::kInt64, {kTokens});
  const Mask diagonal = sparse(
      {{kTokens, kTokens}, {places, places}, view(gentle().data, DType::kFloat32, {kTokens})});
  plan_of(diagonal, align_right(gentle()));
  EXPECT_LT(entries_read, 4 * kTokens);
}

TEST_F(PlanningCost, ADecodingStepReadsItsWindowOfABias) {
  plan_of(window(8, 0, Align::kBottomRight),
          align_right(view(gentle().data, DType::kFloat32, {2, 1, kTokens})), {1, 2, 1, kTokens});
  EXPECT_EQ(entries_read, 2 * 9);
}

TEST_F(PlanningCost, AFloatArrayUnderOrIsKeptOnlyWhereItIsVisible) {
  const Mask uneven = dense(floats([&] { return random_.uniform(-1e4, 1e4); }));
  for (const Mask& narrow : narrow_masks()) {
    EXPECT_LT(bytes_of(plan_of((window(1, 1) | uneven) & narrow)), kFewForEachToken);
  }
  EXPECT_LT(bytes_of(plan_of(window(1, 1) | dense(gentle()))), kFewForEachToken);
}

TEST_F(PlanningCost, APredicateIsAskedAboutLittleMoreThanTheRestShows) {
  Index asked = 0;
  const Mask counted = predicate([&](Index, Index head, Index query, Index key) {
    ++asked;
    return (head + query + key) % 3 > 0;
  });
  for (const Mask& narrow : narrow_masks()) {
    for (const Mask& mask :
         {counted & narrow, narrow & ~counted, (window(0, 0) | (counted & causal())) & narrow}) {
      asked = 0;
      plan_of(mask);
      EXPECT_LT(asked, kShape.heads * 40 * kTokens);
    }
  }
}

TEST_F(PlanningCost, ALongChainMakesOneSetForEachRow) {
  for (const Index columns : {1, 6}) {
    Mask either = selection(columns);
    Mask neither = ~either;
    for (int part = 1; part < 60; ++part) {
      const Mask next = selection(columns);
      either = either | next;
      neither = ~next & neither;
    }
    const Index keys = 60 * columns * kTokens;
    for (const Mask& mask : {either, neither}) {
      const Plan plan = plan_of(mask);
      EXPECT_LE(std::ssize(plan.data().rows.spans), 3 * kTokens);
      EXPECT_LE(plan.data().sets.stored_words(), 2 * keys);
    }
  }
}

TEST_F(PlanningCost, ALongChainOfArraysIsNotEvaluatedAnewForEach) {
  constexpr Index kQueries = 20;
  constexpr Index kParts = 200;
  std::vector<std::uint8_t> line(2 * kTokens);
  line[kTokens] = 1;
  Mask mask = causal(Align::kBottomRight);
  for (Index part = 0; part < kParts; ++part) {
    mask =
        mask &
        ~dense(
            {&line[kTokens - (2 * part) - kQueries], DType::kBool, 2, {kQueries, kTokens}, {1, 1}});
  }
  // Each evaluation would add a hole to the spans of the one before.
  EXPECT_LE(std::ssize(plan_of(mask, {}, {1, 1, kQueries, kTokens}).data().rows.spans),
            12 * kQueries);
}

TEST_F(PlanningCost, RowsGoOnSharingALongSet) {
  std::vector<std::uint8_t> flags(kTokens);
  std::ranges::generate(flags, [&] { return random_.chance(0.5); });
  const Mask holes = dense(view(flags.data(), DType::kBool, {kTokens}));
  Mask many = holes;
  for (int part = 0; part < 9; ++part) many = many | selection(1);
  for (const Mask& mask : {many, holes | selection(8), holes & ~selection(8)}) {
    EXPECT_LT(bytes_of(plan_of(mask)), kFewForEachToken);
  }
}

TEST_F(PlanningCost, ATreeTakesAFewSpansForEachToken) {
  const std::vector<std::function<Index(Index)>> shapes = {
      [](Index token) { return ((token - 1) / 2) * 2; },  // A leaf before every step of a chain.
      [](Index token) { return (token - 1) / 2; },
      [](Index token) { return std::max<Index>(token - 8, 0); },  // Eight chains, breadth first.
      [&](Index token) { return random_.between(std::max<Index>(token - 5, 0), token - 1); }};
  for (const auto& parent_of : shapes) {
    std::vector<Index> parents = {-1};
    for (Index token = 1; token < kTokens; ++token) parents.push_back(parent_of(token));
    EXPECT_LT(bytes_of(plan_of(tree(parents))), 150 * kTokens);
    EXPECT_LT(bytes_of(plan_of(tree(parents) & window(1000, 0))), 150 * kTokens);
  }
}

TEST(LongChains, AreBuiltPlannedAndFreedWithoutRecursion) {
  Mask chain = window(0, 0);
  for (int part = 0; part < 100'000; ++part) {
    chain = part % 2 == 0 ? chain | window(1, 0) : window(0, 0) | chain;
  }
  EXPECT_EQ(to_dense(plan(chain, {1, 1, 2, 3})).visible,
            (std::vector<std::uint8_t>{1, 0, 0, 1, 1, 0}));
}

}  // namespace
}  // namespace maskwise::detail
