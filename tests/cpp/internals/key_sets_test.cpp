// Every way of reading a span agrees with std::set, however its keys are stored.
#include "plan/key_sets.h"

#include <gtest/gtest.h>

#include <functional>

#include "internals/key_models.h"

namespace maskwise::test {
namespace {

using detail::KeySets;
using detail::Range;
using detail::Span;

void for_random_spans(
    const std::function<void(Random&, const KeySets&, Span, const Keys&)>& check) {
  Random random(1);
  KeySets sets;
  for (int round = 0; round < 500 && !testing::Test::HasFailure(); ++round) {
    SCOPED_TRACE(round);
    const Keys members = random_keys(random);
    const Index first = members.empty() ? 0 : random.between(0, *members.begin());
    KeySets other;
    KeySets& owner = random.chance(0.5) ? sets : other;
    detail::SetId set = random.chance(0.5)
                            ? owner.add_list(in_order(members))
                            : owner.add_bits(to_bits(members, {first, kKeys}), first);
    if (&owner == &other) set += sets.append(other);

    const Range range = random_range(random);
    const int sign = random.pick({1, 1, -1, 0});
    check(random, sets, make_span(range, sign * set),
          within(sign == 0 ? Keys{} : members, range, sign > 0));
  }
}

TEST(KeySets, Count) {
  for_random_spans([](Random&, const KeySets& sets, Span span, const Keys& keys) {
    EXPECT_EQ(sets.count(span), std::ssize(keys));
  });
}

TEST(KeySets, AListGivesItsMembersInARange) {
  int lists = 0;
  for_random_spans([&](Random&, const KeySets& sets, Span span, const Keys& keys) {
    if (span.set <= 0 || !sets.is_list(span.set)) return;
    const auto members = sets.members_in(span.set, span.keys());
    EXPECT_EQ(std::vector(members.begin(), members.end()), in_order(keys));
    ++lists;
  });
  EXPECT_GT(lists, 20);
}

TEST(KeySets, MarkAddsToTheBitsThatAreThere) {
  for_random_spans([](Random& random, const KeySets& sets, Span span, const Keys& keys) {
    const Range range = random_range(random);
    Keys all = random_keys(random);
    std::vector<detail::Word> bits = to_bits(all, range);
    sets.mark(span, range, bits.data());
    all.insert(keys.begin(), keys.end());
    EXPECT_EQ(bits, to_bits(all, range));
  });
}

TEST(KeySets, TightenFindsTheEndsAndNoticesSolidRuns) {
  for_random_spans([](Random&, const KeySets& sets, Span span, const Keys& keys) {
    const Span tight = sets.tighten(span);
    if (keys.empty()) {
      EXPECT_TRUE(tight.keys().empty());
      return;
    }
    const Range ends{*keys.begin(), *keys.rbegin() + 1};
    EXPECT_EQ(tight, make_span(ends, ends.size() == std::ssize(keys) ? detail::kSolid : span.set));
  });
}

TEST(KeySets, TakeTheSmallerForm) {
  KeySets sets;
  sets.add_list(std::vector<detail::Key>{0, 1'000'000});
  EXPECT_EQ(sets.stored_words(), 2);
  sets.add_list(in_order(within({}, {0, 320}, false)));
  EXPECT_EQ(sets.stored_words(), 2 + 10);
}

}  // namespace
}  // namespace maskwise::test
