// Random expressions over rows of spans agree with the same expressions over std::set.
#include "mask/span_algebra.h"

#include <gtest/gtest.h>

#include "internals/key_models.h"

namespace maskwise::test {
namespace {

struct Row {
  std::vector<detail::Span> spans;
  Keys keys;
};

class SpanAlgebra : public testing::Test {
 protected:
  Row random_row(int depth) {
    Row row;
    if (depth == 0) {
      row.keys = random_keys(random_);
      const Index first = row.keys.empty() ? 0 : random_.between(0, *row.keys.begin());
      append_bits(to_bits(row.keys, {first, kKeys}), first, sets_, row.spans);
    } else {
      row = random_row(depth - 1);
      Row other = random_row(depth - 1);
      if (random_.chance(0.5)) {
        algebra_.intersect(row.spans, other.spans);
        std::erase_if(row.keys, [&](detail::Key key) { return !other.keys.contains(key); });
      } else {
        algebra_.unite(row.spans, other.spans);
        row.keys.merge(other.keys);
      }
    }
    if (random_.chance(0.4)) {
      algebra_.complement(row.spans);
      row.keys = within(row.keys, {0, kKeys}, false);
    }
    if (random_.chance(0.3)) algebra_.tighten(row.spans);
    return row;
  }

  Random random_{1};
  detail::KeySets sets_;
  detail::SpanAlgebra algebra_{sets_, kKeys};
};

TEST_F(SpanAlgebra, AgreesWithSetsAndKeepsSpansInOrder) {
  for (int round = 0; round < 600; ++round) {
    const Row row = random_row(round % 4);
    ASSERT_EQ(keys_of(sets_, row.spans), row.keys) << round;
    detail::Key reached = 0;
    for (const detail::Span& span : row.spans) {
      ASSERT_LE(reached, span.begin) << round;
      ASSERT_LT(span.begin, span.end) << round;
      reached = span.end;
    }
    ASSERT_LE(reached, kKeys) << round;
  }
}

TEST_F(SpanAlgebra, RowsThatShareTwoSetsShareTheirIntersection) {
  const detail::SetId first = sets_.add_bits(std::vector<detail::Word>(9, 0x55555555U), 0);
  const detail::SetId second = sets_.add_bits(std::vector<detail::Word>(9, 0x33333333U), 0);
  const auto intersect_from = [&](detail::Key begin) {
    std::vector row = {detail::make_span({begin, 288}, first)};
    algebra_.intersect(row, std::vector{detail::make_span({0, 288}, second)});
    return sets_.stored_words();
  };
  const Index stored = intersect_from(0);
  EXPECT_EQ(intersect_from(40), stored);
}

}  // namespace
}  // namespace maskwise::test
