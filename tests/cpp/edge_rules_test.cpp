// Inputs whose answers are known without a reference: empty shapes, huge scores and NaN.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "support/each_set.h"
#include "support/reference.h"
#include "support/short_floats.h"

namespace maskwise::test {
namespace {

using EdgeRules = EachSet;
INSTANTIATE_TEST_SUITE_P(Sets, EdgeRules, EachSet::sets(), EachSet::set_name);

void fill(Array& array, double value) {
  array.fill([=](const Axes&) { return value; });
}

void expect_all_near(const Array& array, double expected, double tolerance) {
  for (const double value : array.values()) ASSERT_NEAR(value, expected, tolerance);
}

TEST_P(EdgeRules, AnySizeMayBeZero) {
  for (const Dimensions& dimensions :
       {Dimensions{.shape = {0, 2, 3, 4}},
        {.shape = {2, 0, 3, 4}},
        {.shape = {2, 2, 0, 4}},
        {.shape = {2, 2, 3, 0}},
        {.shape = {2, 2, 3, 4}, .head_size = 0, .value_size = 5},
        {.shape = {1, 1, 40, 40}, .head_size = 0, .value_size = 5, .dtype = DType::kBFloat16},
        {.shape = {1, 1, 40, 40}, .value_size = 0, .dtype = DType::kBFloat16},
        {.shape = {2, 2, 3, 4}, .value_size = 0}}) {
    Call call = make_call(dimensions);
    call.options.scale = 1;
    call.spec = causal_spec();
    EXPECT_EQ(Reference(call).mistakes(run(call)), "");
  }
}

TEST_P(EdgeRules, DroppingEverythingGivesZeros) {
  Call call = make_call({.shape = {1, 2, 40, 50}});
  call.options.dropout = 1;
  const Results results = run(call);
  for (const Array& array :
       {results.out, results.q_gradient, results.k_gradient, results.v_gradient}) {
    expect_all_near(array, 0, 0);
  }
}

TEST_P(EdgeRules, HugeEqualScoresShareTheWeightEvenly) {
  Call call = make_call({.shape = {1, 1, 4, 6}});
  fill(call.q, 1e4);
  fill(call.k, 1e4);
  fill(call.out_gradient, 1);
  expect_all_near(run(call).v_gradient, 4.0 / 6, 1e-6);
}

TEST_P(EdgeRules, ARowOfLowestFloatsAveragesTheValues) {
  for (const double lowest : {double{std::numeric_limits<float>::lowest()}, -1e9}) {
    Call call = make_call({.shape = {1, 1, 1, 10}});
    Array mask(DType::kFloat32, {1, 1, 1, 10});
    fill(mask, lowest);
    fill(call.out_gradient, 1);
    call.v.fill([](const Axes& at) { return at[2]; });
    const Results results = run(call, dense(mask.view()));
    expect_all_near(results.out, 4.5, 1e-5);
    expect_all_near(results.v_gradient, 0.1, 1e-6);
  }
}

TEST_P(EdgeRules, AnEntryHidesItsKeyFromExactly8192BelowTheLargest) {
  for (const double depth : {8191.0, 8192.0}) {
    Call call = make_call({.shape = {1, 1, 1, 2}, .head_size = 1});
    Array mask(DType::kFloat32, {1, 1, 1, 2});
    mask.fill([=](const Axes& at) { return at[3] == 0 ? 5 : 5 - depth; });
    fill(call.q, 1);
    call.k.fill([](const Axes& at) { return at[2] * 10'000; });  // Wins unless it is hidden.
    call.v.fill([](const Axes& at) { return at[2]; });
    expect_all_near(run(call, dense(mask.view())).out, depth < 8192 ? 1 : 0, 1e-6);
  }
}

TEST_P(EdgeRules, MinusInfinityHidesANaNOfAnotherArray) {
  Call call = make_call({.shape = {1, 1, 1, 5}, .head_size = 1});
  // Key 3 is hidden by neither array alone, so the row's sums have to be worked out.
  const std::array mask = {0.0, -kInfinity, kNaN, -5000.0, 0.0};
  const std::array bias = {0.0, kNaN, -kInfinity, -5000.0, 0.0};
  call.float_mask = Array(DType::kFloat32, {1, 1, 1, 5});
  call.bias = Array(DType::kFloat32, {1, 1, 1, 5});
  call.float_mask->fill([&](const Axes& at) { return mask[at[3]]; });
  call.bias->fill([&](const Axes& at) { return bias[at[3]]; });
  fill(call.q, 0);
  call.v.fill([](const Axes& at) { return at[2]; });
  expect_all_near(run(call).out, 2, 1e-6);
}

TEST_P(EdgeRules, NaNReachesOnlyTheRowsThatSeeIt) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const auto input : {&Call::k, &Call::v}) {
      Call call = make_call({.shape = {1, 1, 150, 150}, .dtype = dtype});
      const Results clean = run(call, window(20, 0));
      (call.*input).set({0, 0, 71, 0}, kNaN);
      const Results results = run(call, window(20, 0));
      for (Index query = 0; query < 150; ++query) {
        for (const auto result : {&Results::out, &Results::q_gradient}) {
          const double got = (results.*result).get({0, 0, query, 0});
          const bool sees_it = query >= 71 && query <= 91;
          EXPECT_TRUE(sees_it ? std::isnan(got) : got == (clean.*result).get({0, 0, query, 0}));
        }
      }
    }
  }
}

TEST_P(EdgeRules, ARowOfNaNSpoilsOnlyTheGradientsOfItsKeys) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const auto input : {&Call::q, &Call::out_gradient}) {
      Call call = make_call({.shape = {1, 1, 150, 150}, .dtype = dtype});
      const Results clean = run(call, window(20, 0));
      (call.*input).set({0, 0, 71, 0}, kNaN);
      const Results results = run(call, window(20, 0));
      for (Index key = 0; key < 150; ++key) {
        for (const auto result : {&Results::k_gradient, &Results::v_gradient}) {
          const double got = (results.*result).get({0, 0, key, 0});
          const bool is_seen = key >= 51 && key <= 71;
          EXPECT_TRUE(is_seen ? std::isnan(got) : got == (clean.*result).get({0, 0, key, 0}));
        }
      }
    }
  }
}

TEST_P(EdgeRules, OneQuerySeesTheFirstKeyOrAllKeysByAlignment) {
  Call call = make_call({.shape = {1, 1, 1, 5}});
  fill(call.q, 0);
  call.v.fill([](const Axes& at) { return at[2] + 1; });
  expect_all_near(run(call, causal()).out, 1, 1e-6);
  expect_all_near(run(call, causal(Align::kBottomRight)).out, 3, 1e-6);
}

TEST_P(EdgeRules, TwoNegationsCancel) {
  const Call call = make_call({.shape = {1, 1, 30, 30}});
  const Mask sequences = ragged({0, 11, 30});
  EXPECT_EQ(run(call, ~~sequences & prefix({3})).bits(), run(call, sequences & prefix({3})).bits());
}

}  // namespace
}  // namespace maskwise::test
