// Attends over three causal documents in one row, and checks the first against a call of its own.
#include <maskwise/maskwise.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

namespace {

namespace mw = maskwise;

constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kHeadSize = 64;

mw::View first_tokens(std::vector<float>& numbers, std::int64_t tokens) {
  return mw::view(numbers.data(), mw::DType::kFloat32, {tokens, kHeads, kHeadSize});
}

std::vector<float> attend(std::vector<float>& states, std::int64_t tokens, const mw::Mask& mask) {
  const mw::View x = first_tokens(states, tokens);
  const mw::Inputs inputs{.q = x, .k = x, .v = x};
  const mw::Options options{.layout = mw::Layout::kThd};
  std::puts(mw::explain(inputs, mask, options).description.c_str());
  std::vector<float> out(tokens * kHeads * kHeadSize);
  mw::forward(inputs, mask, options, {.out = first_tokens(out, tokens)});
  return out;
}

}  // namespace

int main() try {
  std::vector<float> states(1000 * kHeads * kHeadSize);
  std::mt19937 generator(std::random_device{}());
  for (float& state : states) state = std::uniform_real_distribution<float>(-1, 1)(generator);

  const std::vector packed = attend(states, 1000, mw::ragged({0, 300, 340, 1000}) & mw::causal());
  const std::vector alone = attend(states, 300, mw::causal());
  for (std::size_t index = 0; index < alone.size(); ++index) {
    if (!(std::abs(packed[index] - alone[index]) < 1e-5F)) return 1;
  }
  std::puts("The first document comes out as it does alone.");
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
