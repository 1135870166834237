// Non-owning, strided views of the caller's arrays.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

namespace maskwise {

enum class DType : std::uint8_t {
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

inline constexpr int kMaxRank = 4;

/// The device of an array in ordinary memory. GPUs have their CUDA index.
inline constexpr int kHost = -1;

/// An array that is read. Strides count elements, and may be zero or negative.
struct ConstView {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};
  int device = kHost;
};

/// An array that is written. Its elements overlap neither each other nor an input.
struct View : ConstView {};

/// Views a row-major array.
inline ConstView view(const void* data, DType dtype, std::initializer_list<std::int64_t> shape) {
  if (shape.size() > kMaxRank) throw std::invalid_argument("view: expected at most 4 axes.");
  ConstView result{.data = data, .dtype = dtype, .rank = static_cast<int>(shape.size())};
  std::int64_t stride = 1;
  for (int axis = result.rank - 1; axis >= 0; --axis) {
    result.shape[axis] = shape.begin()[axis];
    result.strides[axis] = stride;
    stride *= result.shape[axis];
  }
  return result;
}

inline View view(void* data, DType dtype, std::initializer_list<std::int64_t> shape) {
  return {view(static_cast<const void*>(data), dtype, shape)};
}

/// The order of the axes of q, k, v, the output and their gradients: batch, heads, sequence and
/// head size. `kThd` has three axes, tokens, heads and head size, and is one batch row.
enum class Layout : std::uint8_t { kBhsd, kBshd, kSbhd, kThd };

}  // namespace maskwise
