// Every way to multiply bytes gives the sums that 64-bit integers do.
#include "cpu/int8.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "cpu/kernels.h"
#include "support/array.h"

namespace maskwise::test {
namespace {

namespace cpu = detail::cpu;

std::int64_t product(std::uint32_t a, std::uint32_t b) {
  std::int64_t sum = 0;
  for (int byte = 0; byte < 4; ++byte) {
    sum += std::int64_t{std::bit_cast<std::array<std::int8_t, 4>>(a)[byte]} *
           std::bit_cast<std::array<std::int8_t, 4>>(b)[byte];
  }
  return sum;
}

struct Matrices {
  Array weights;  // [1, 1, outputs, inputs]
  Array states;   // [1, 1, tokens, inputs]

  /// The unit's results, and those of plain sums over the same bytes.
  std::pair<std::vector<float>, std::vector<float>> multiply(const cpu::Int8Unit& unit) const {
    const Runtime runtime{.threads = 2, .instruction_set = unit.set};
    const Index tokens = states.shape()[2];
    const Index inputs = states.shape()[3];
    const Index outputs = weights.shape()[2];
    const detail::Tensor rows = detail::align_right(states.view());
    const cpu::Int8Matrix matrix(detail::align_right(weights.view()), runtime);
    const cpu::Weights linear{detail::align_right(weights.view()), {}, &matrix};
    std::vector<float> from(cpu::TokenLanes::size(tokens, inputs));
    std::vector<float> to(cpu::TokenLanes::size(tokens, outputs));
    std::vector<float> got(tokens * outputs);
    std::vector<Index> places(tokens);
    std::vector<Index> results(tokens);
    for (Index token = 0; token < tokens; ++token) {
      places[token] = token * rows.strides[2];
      results[token] = token * outputs * 4;
    }
    const cpu::Projection projection{
        &linear, {from.data(), tokens, inputs}, {to.data(), tokens, outputs}};
    cpu::read_tokens({rows.row(0, 0, 0), places.data()}, projection.input, runtime);
    cpu::project({&projection, 1}, unit, runtime);
    const detail::Row first{reinterpret_cast<std::byte*>(got.data()), DType::kFloat32, outputs, 4};
    cpu::write_tokens(projection.output, {first, results.data()}, runtime);

    std::vector<std::uint32_t> words((tokens + 16) * matrix.words);
    std::vector<float> scales(tokens + 16);
    std::vector<float> wanted;
    const cpu::Int8Tokens rounded{words.data(), scales.data(), matrix.words};
    for (Index token = 0; token < tokens; ++token) {
      if (token % 16 == 0)
        cpu::kernels_for(unit.set).encoder.quantize(projection.input, rounded, false, token);
      for (Index row = 0; row < outputs; ++row) {
        const std::uint32_t* line = matrix.group(row - (row % 48)) + (row % 48 * 16);
        std::int64_t sum = 0;
        for (Index word = 0; word < matrix.words; ++word)
          sum += product(rounded.at(token)[16 * word], line[(word / 16 * 16 * 48) + (word % 16)]);
        wanted.push_back(static_cast<float>(sum) * matrix.scales[row] * scales[token]);
      }
    }
    return {got, wanted};
  }

  std::vector<float> expect_all_units_agree() const {
    const std::vector<float> portable =
        multiply(*cpu::int8_units(InstructionSet::kScalar)[0]).first;
    for (const InstructionSet set : available_instruction_sets()) {
      for (int index = 0; const cpu::Int8Unit* unit : cpu::int8_units(set)) {
        const auto [got, wanted] = multiply(*unit);
        EXPECT_EQ(got, wanted) << name(set) << ", unit " << index;
        EXPECT_EQ(got, portable) << name(set) << ", unit " << index++;
      }
    }
    return portable;
  }
};

TEST(Int8, EveryUnitGivesTheSameBits) {
  Random random(1);
  for (const Index tokens : {1, 9, 16, 23, 37, 70}) {
    const Index inputs = random.between(1, 300);
    Matrices x{{DType::kFloat32, {1, 1, random.between(1, 100), inputs}},
               {DType::kFloat32, {1, 1, tokens, inputs}}};
    for (Array* array : {&x.weights, &x.states})
      array->fill([&](const Axes&) { return random.uniform(-3, 3); });
    x.expect_all_units_agree();
  }
}

/// One feature in each 128 is spread evenly, so every byte is 127 or -127.
TEST(Int8, TheLargestSumsNeitherSaturateNorOverflow) {
  Matrices x{{DType::kFloat32, {1, 1, 2, cpu::kMostInt8Inputs}},
             {DType::kFloat32, {1, 1, 2, cpu::kMostInt8Inputs}}};
  for (Array* array : {&x.weights, &x.states}) {
    array->fill([](const Axes& at) { return at[3] % 128 == 0 ? 1 - (2 * at[2]) : 0; });
  }
  for (const float sum : x.expect_all_units_agree()) EXPECT_NEAR(std::abs(sum), 1024, 1e-3);
}

}  // namespace
}  // namespace maskwise::test
