// The dropout hash behaves like independent coin flips.
#include "base/dropout.h"

#include <gtest/gtest.h>

#include <cmath>

namespace maskwise::detail {
namespace {

constexpr Index kSide = 400;

struct Pair {
  Index seed = 0;
  Index batch = 0;
  Index head = 0;
  Index query = 0;
  Index key = 0;
};

bool is_kept(const Pair& pair, double probability = 0.5) {
  const RowHash row = hash_row(pair.seed, pair.batch, pair.head, pair.query);
  const std::uint32_t hash =
      hash_pair(row.offset, row.multiplier, hash_key(static_cast<std::uint32_t>(pair.key)));
  return static_cast<std::int32_t>(hash) >
         static_cast<std::int32_t>(dropout_threshold(probability));
}

/// Allows five standard deviations.
template <class Event>
void expect_frequency(double expected, const Event& event) {
  double hits = 0;
  for (Index query = 0; query < kSide; ++query) {
    for (Index key = 0; key < kSide; ++key) hits += event(query, key) ? 1 : 0;
  }
  EXPECT_NEAR(hits / (kSide * kSide), expected, 5 * std::sqrt(expected * (1 - expected)) / kSide);
}

TEST(DropoutHash, DropsTheShareThatIsAskedFor) {
  for (const double probability : {0.0, 0.001, 0.1, 0.5, 0.9, 1.0}) {
    expect_frequency(probability, [=](Index query, Index key) {
      return !is_kept({.query = query, .key = key}, probability);
    });
  }
}

TEST(DropoutHash, NeighboursAlongEveryAxisAreIndependent) {
  for (const auto axis : {&Pair::seed, &Pair::batch, &Pair::head, &Pair::query, &Pair::key}) {
    for (const Index step : {1, 2, 16, 65536}) {
      expect_frequency(0.5, [=](Index query, Index key) {
        const Pair pair{.query = query, .key = key};
        Pair neighbour = pair;
        neighbour.*axis += step;
        return is_kept(pair) == is_kept(neighbour);
      });
    }
  }
}

TEST(DropoutHash, ThreeCornersOfASquareDoNotTellTheFourth) {
  expect_frequency(0.5, [](Index query, Index key) {
    const auto row_agrees = [=](Index row) {
      return is_kept({.query = row, .key = key}) == is_kept({.query = row, .key = key + 1});
    };
    return row_agrees(query) == row_agrees(query + 1);
  });
}

TEST(DropoutHash, RowAndColumnTotalsVaryAsBinomialsDo) {
  for (const bool by_row : {true, false}) {
    double chi_square = 0;
    for (Index line = 0; line < kSide; ++line) {
      double lead = 0;
      for (Index entry = 0; entry < kSide; ++entry) {
        lead += is_kept({.query = by_row ? line : entry, .key = by_row ? entry : line}) ? 1 : -1;
      }
      chi_square += lead * lead / kSide;
    }
    EXPECT_NEAR(chi_square, kSide, 5 * std::sqrt(2 * kSide));
  }
}

}  // namespace
}  // namespace maskwise::detail
