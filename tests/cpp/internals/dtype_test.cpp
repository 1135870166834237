// The 16-bit conversions are exact for every value, and round correctly between any two.
#include "base/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/short_floats.h"

namespace maskwise::test {
namespace {

template <class Short>
class ShortFloats : public testing::Test {
 protected:
  static constexpr ShortFloat kFormat = std::is_same_v<Short, detail::Float16> ? kHalf : kBrain;
};

using ShortTypes = testing::Types<detail::Float16, detail::BFloat16>;
TYPED_TEST_SUITE(ShortFloats, ShortTypes);

TYPED_TEST(ShortFloats, EveryValueSurvivesARoundTrip) {
  for (int number = 0; number <= 0xffff; ++number) {
    const auto bits = static_cast<std::uint16_t>(number);
    const auto wide = static_cast<float>(std::bit_cast<TypeParam>(bits));
    const double expected = this->kFormat.decode(bits);
    if (std::isnan(expected)) {
      ASSERT_TRUE(std::isnan(wide)) << bits;
      ASSERT_TRUE(std::isnan(this->kFormat.decode(TypeParam(wide).bits))) << bits;
    } else {
      ASSERT_EQ(wide, expected) << bits;
      ASSERT_EQ(TypeParam(wide).bits, bits);
    }
  }
}

TYPED_TEST(ShortFloats, RoundToTheNearestAndTiesToEven) {
  const ShortFloat format = this->kFormat;
  for (int below = 0; below < format.infinity(); ++below) {
    const int above = below + 1;
    const double next =
        above < format.infinity() ? format.decode(above) : std::ldexp(1.0, format.bias + 1);
    const auto middle = static_cast<float>((format.decode(below) + next) / 2);
    const int even = below % 2 == 0 ? below : above;
    ASSERT_EQ(TypeParam(std::nextafter(middle, 0.0F)).bits, below);
    ASSERT_EQ(TypeParam(std::nextafter(middle, static_cast<float>(kInfinity))).bits, above);
    ASSERT_EQ(TypeParam(middle).bits, even);
    ASSERT_EQ(TypeParam(-middle).bits, even + 0x8000);
  }
}

TYPED_TEST(ShortFloats, NaNStaysNaNWhateverItsPayload) {
  for (const std::uint32_t bits : {0x7f800001U, 0x7fffffffU, 0xff800001U, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(this->kFormat.decode(TypeParam(std::bit_cast<float>(bits)).bits)));
  }
}

TEST(Convert, KeepsFiniteDoublesFinite) {
  EXPECT_EQ(detail::convert<float>(-1e300), std::numeric_limits<float>::lowest());
  EXPECT_EQ(detail::convert<float>(1e300), std::numeric_limits<float>::max());
  EXPECT_EQ(detail::convert<float>(-kInfinity), -kInfinity);
  EXPECT_TRUE(std::isnan(detail::convert<float>(kNaN)));
}

}  // namespace
}  // namespace maskwise::test
