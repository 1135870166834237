// MASKWISE_TEST_EFFORT multiplies the number of random calls, as it does in the Python tests.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <string>

namespace maskwise::test {

inline double effort() {
  const char* given = std::getenv("MASKWISE_TEST_EFFORT");
  return given != nullptr ? std::stod(given) : 1;
}

inline auto seeds(int usual_count) {
  return testing::Range(0, static_cast<int>(std::ceil(usual_count * effort())));
}

}  // namespace maskwise::test
