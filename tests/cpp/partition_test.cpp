// A plan's parts, counts and hash agree with its mask, worked out pair by pair.
#include <gtest/gtest.h>
#include <maskwise/partition.h>

#include <algorithm>
#include <numeric>
#include <valarray>

#include "support/effort.h"
#include "support/random_masks.h"

namespace maskwise::test {
namespace {

using Tokens = std::vector<std::int32_t>;

Tokens some_of(Random& random, Index count) {
  const double share = random.pick({0.0, 0.05, 0.5, 0.9, 1.0});
  const Index stretch = random.pick({1, 7, 40});
  Tokens tokens;
  bool is_taken = false;
  for (std::int32_t token = 0; token < count; ++token) {
    if (token % stretch == 0) is_taken = random.chance(share);
    if (is_taken) tokens.push_back(token);
  }
  return tokens;
}

Tokens picked(const Tokens& tokens, const Tokens& indices) {
  Tokens result;
  for (const std::int32_t index : indices) result.push_back(tokens[index]);
  return result;
}

struct AnyPlan : testing::TestWithParam<int> {
  /// Calls `use(query index, key index, batch, head)` for each of these pairs that the mask shows.
  template <class Use>
  void for_each_visible(const Tokens& queries, const Tokens& keys, const Use& use) const {
    for (Index slice = 0; slice < shape.batch * shape.heads; ++slice) {
      for (Index query = 0; query < std::ssize(queries); ++query) {
        for (Index key = 0; key < std::ssize(keys); ++key) {
          const Axes pair{slice / shape.heads, slice % shape.heads, queries[query], keys[key]};
          if (rule(pair)) use(query, key, pair[0], pair[1]);
        }
      }
    }
  }

  void expect_part(const Plan& part, const Tokens& queries, const Tokens& keys) const {
    ASSERT_EQ(part.shape(),
              (Shape{shape.batch, shape.heads, std::ssize(queries), std::ssize(keys)}));
    const DenseMask dense = to_dense(part);
    std::vector<std::uint8_t> wanted(dense.visible.size());
    std::vector<std::int64_t> wanted_pairs(queries.size());
    for_each_visible(queries, keys, [&](Index query, Index key, Index batch, Index head) {
      const Axes pair{batch % dense.shape.batch, head % dense.shape.heads, query, key};
      wanted[flatten(pair, axes_of(dense.shape))] = 1;
      ++wanted_pairs[query];
    });
    EXPECT_EQ(dense.visible, wanted) << spec.text();
    std::vector<std::int64_t> pairs(queries.size(), -1);
    detail::count_pairs(part, pairs);
    EXPECT_EQ(pairs, wanted_pairs) << spec.text();
  }

  Tokens all() const {
    Tokens tokens(length);
    std::iota(tokens.begin(), tokens.end(), 0);
    return tokens;
  }

  Random random{static_cast<std::uint64_t>(GetParam())};
  Index length = random.between(1, 110);
  Shape shape{random.between(1, 2), random.between(1, 2), length, length};
  MaskSpec spec = random_mask(random, shape, 2);
  Rule rule = spec.rule(shape);
  Plan whole = plan(spec.mask(), shape);
};

INSTANTIATE_TEST_SUITE_P(Seeds, AnyPlan, seeds(60));

TEST_P(AnyPlan, KeepsItsPairsWhenRestrictedTwice) {
  const Tokens queries = some_of(random, length);
  const Tokens keys = some_of(random, length);
  const Plan part = detail::restricted(whole, shape.batch, shape.heads, queries, keys);
  expect_part(part, queries, keys);

  const Tokens rows = some_of(random, std::ssize(queries));
  const Tokens columns = some_of(random, std::ssize(keys));
  expect_part(detail::restricted(part, shape.batch, shape.heads, rows, columns),
              picked(queries, rows), picked(keys, columns));
}

TEST_P(AnyPlan, MarksTheKeysThatSomeQueriesSee) {
  const Tokens queries = some_of(random, length);
  std::valarray<bool> seen(true, length);
  detail::mark_seen(whole, queries, {&seen[0], seen.size()});
  std::vector<bool> wanted(length);
  for_each_visible(queries, all(), [&](Index, Index key, Index, Index) { wanted[key] = true; });
  EXPECT_EQ(std::vector<bool>(std::begin(seen), std::end(seen)), wanted) << spec.text();
}

TEST_P(AnyPlan, LinesUpEveryTokenOnce) {
  Tokens order(length);
  std::vector<std::int64_t> shared(length);
  detail::line_up(whole, order, shared);
  std::ranges::sort(order);
  EXPECT_EQ(order, all());
}

TEST_P(AnyPlan, HasAHashThatOnlyItsPairsChange) {
  EXPECT_EQ(detail::fingerprint(plan(spec.mask(), shape, {.threads = 3})),
            detail::fingerprint(plan(spec.mask(), shape, {.threads = 1})));
  const Axes flipped{0, 0, random.between(0, length - 1), random.between(0, length - 1)};
  const auto hash_with = [&](bool flips) {
    Array array(DType::kBool, axes_of(shape));
    array.fill([&](const Axes& pair) { return rule(pair) != (flips && pair == flipped); });
    return detail::fingerprint(plan(dense_spec(array).mask(), shape));
  };
  EXPECT_NE(hash_with(true), hash_with(false)) << spec.text();
}

TEST(LineUp, GathersDocumentsAndCountsTheKeysAcrossEachCut) {
  const Plan whole = plan(documents({5, 7, 5, -1, 7, 5}) & causal(), {1, 1, 6, 6});
  Tokens order(6);
  std::vector<std::int64_t> shared(6);
  detail::line_up(whole, order, shared);
  EXPECT_EQ(order, (Tokens{0, 2, 5, 1, 4, 3}));
  EXPECT_EQ(shared, (std::vector<std::int64_t>{0, 1, 2, 0, 1, 0}));
}

TEST(Restricted, RefusesTokensAndShapesThatDoNotFit) {
  const Plan whole = plan(causal(), {2, 1, 4, 4});
  const Tokens good{0, 3};
  EXPECT_EQ(detail::restricted(whole, 2, 5, good, good).shape(), (Shape{2, 5, 2, 2}));
  EXPECT_THROW(detail::restricted(whole, 3, 1, good, good), std::invalid_argument);
  for (const Tokens& bad : {Tokens{-1, 0}, Tokens{0, 4}, Tokens{1, 1}, Tokens{2, 9, 3}}) {
    EXPECT_THROW(detail::restricted(whole, 2, 1, bad, good), std::invalid_argument);
    EXPECT_THROW(detail::restricted(whole, 2, 1, good, bad), std::invalid_argument);
  }
  std::vector<std::int64_t> pairs(3);
  EXPECT_THROW(detail::count_pairs(whole, pairs), std::invalid_argument);
}

}  // namespace
}  // namespace maskwise::test
