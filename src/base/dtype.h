// Element types: their names, sizes and conversions.
#pragma once

#include <maskwise/view.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>

namespace maskwise::detail {

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  constexpr explicit BFloat16(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const bool is_nan = (word & 0x7fffffffU) > 0x7f800000U;
    const std::uint32_t to_even = 0x7fffU + ((word >> 16U) & 1U);
    bits = static_cast<std::uint16_t>(is_nan ? 0x7fc0U : (word + to_even) >> 16U);
  }
  constexpr explicit operator float() const {
    return std::bit_cast<float>(std::uint32_t{bits} << 16U);
  }
};

// Neither conversion passes through a denormal float, which the kernels flush to zero.
struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  constexpr explicit Float16(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t size = word & 0x7fffffffU;
    std::uint32_t half = 0;
    if (size >= 0x47800000U) {  // 65536 and up, infinity, NaN
      half = size > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (size < 0x38800000U) {  // Below 2^-14. Adding 0.5 rounds to a multiple of 2^-24.
      half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + 0.5F) - 0x3f000000U;
    } else {
      half = (size - kBiasGap + 0xfffU + ((size >> 13U) & 1U)) >> 13U;
    }
    bits = static_cast<std::uint16_t>(half | ((word >> 16U) & 0x8000U));
  }
  constexpr explicit operator float() const {
    const std::uint32_t size = bits & 0x7fffU;
    std::uint32_t word = (size << 13U) + (size >= 0x7c00U ? 2 * kBiasGap : kBiasGap);
    if (size < 0x400U) word = std::bit_cast<std::uint32_t>(static_cast<float>(size) * 0x1p-24F);
    return std::bit_cast<float>(word | ((bits & 0x8000U) << 16U));
  }

 private:
  static constexpr std::uint32_t kBiasGap = (127U - 15U) << 23U;
};

/// Converts between float types. A finite double stays finite as a float, so that a float64 bias of
/// its lowest value is still a bias.
template <class To, class From>
constexpr To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, double>) {
    constexpr double kLimit = std::numeric_limits<float>::max();
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    if (value > kLimit && value < kInfinity) value = kLimit;
    if (value < -kLimit && value > -kInfinity) value = -kLimit;
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(static_cast<float>(value));
  }
}

constexpr bool is_float(DType dtype) { return dtype >= DType::kFloat16; }

/// The type in which products and sums of `dtype` are kept.
constexpr DType sum_type(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

/// Calls `function` with a value of the C++ type of a float dtype.
template <class Function>
constexpr decltype(auto) with_float_type(DType dtype, Function&& function) {
  if (dtype == DType::kFloat32) return function(float{});
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  if (dtype == DType::kFloat16) return function(Float16{});
  return function(double{});
}

/// Calls `function` with a value of the C++ type of an integer dtype; bool is a byte.
template <class Function>
constexpr decltype(auto) with_integer_type(DType dtype, Function&& function) {
  if (dtype == DType::kInt8) return function(std::int8_t{});
  if (dtype == DType::kInt16) return function(std::int16_t{});
  if (dtype == DType::kUInt16) return function(std::uint16_t{});
  if (dtype == DType::kInt32) return function(std::int32_t{});
  if (dtype == DType::kUInt32) return function(std::uint32_t{});
  if (dtype == DType::kInt64) return function(std::int64_t{});
  if (dtype == DType::kUInt64) return function(std::uint64_t{});
  return function(std::uint8_t{});
}

constexpr std::int64_t size_of(DType dtype) {
  const auto size = [](auto value) -> std::int64_t { return sizeof(value); };
  return is_float(dtype) ? with_float_type(dtype, size) : with_integer_type(dtype, size);
}

inline std::string_view name(DType dtype) {
  constexpr std::array<std::string_view, 13> kNames = {
      "bool",  "int8",   "uint8",   "int16",    "uint16",  "int32",  "uint32",
      "int64", "uint64", "float16", "bfloat16", "float32", "float64"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

}  // namespace maskwise::detail
