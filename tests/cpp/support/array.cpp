// Lays arrays out, and reads and writes their elements as doubles.
#include "support/array.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "support/short_floats.h"

namespace maskwise::test {
namespace {

constexpr std::uint8_t kUntouched = 0xff;

template <class Function>
auto with_stored_type(DType dtype, const Function& function) {
  using enum DType;
  if (dtype == kFloat32) return function(float{});
  if (dtype == kFloat64) return function(double{});
  if (dtype == kBool || dtype == kUInt8) return function(std::uint8_t{});
  if (dtype == kInt8) return function(std::int8_t{});
  if (dtype == kInt16) return function(std::int16_t{});
  if (dtype == kInt32) return function(std::int32_t{});
  if (dtype == kUInt32) return function(std::uint32_t{});
  if (dtype == kInt64) return function(std::int64_t{});
  if (dtype == kUInt64) return function(std::uint64_t{});
  return function(std::uint16_t{});
}

Index element_bytes(DType dtype) {
  return with_stored_type(dtype, [](auto stored) -> Index { return sizeof(stored); });
}

const ShortFloat* short_format(DType dtype) {
  if (dtype == DType::kFloat16) return &kHalf;
  return dtype == DType::kBFloat16 ? &kBrain : nullptr;
}

bool all_untouched(const std::vector<std::uint8_t>& bytes) {
  return std::ranges::all_of(bytes, [](std::uint8_t byte) { return byte == kUntouched; });
}

}  // namespace

void for_each_position(const Axes& shape, const std::function<void(const Axes&)>& visit) {
  Axes position{};
  for (Index left = count(shape); left > 0; --left) {
    visit(position);
    for (int axis = 3; axis >= 0 && ++position[axis] == shape[axis]; --axis) position[axis] = 0;
  }
}

Index flatten(const Axes& position, const Axes& shape) {
  Index number = 0;
  for (int axis = 0; axis < 4; ++axis) {
    if (shape[axis] != 1) number = (number * shape[axis]) + position[axis];
  }
  return number;
}

Storage random_storage(Random& random, bool may_repeat) {
  Storage storage;
  if (random.chance(0.4)) return storage;
  const int moved = random.chance(0.7) ? 3 : 4;  // The last axis mostly stays contiguous.
  for (int axis = 0; axis < moved; ++axis) {
    std::swap(storage.order[axis], storage.order[random.between(0, axis)]);
    if (random.chance(0.3)) storage.gaps[axis] = random.between(1, 3);
    if (random.chance(0.2)) storage.directions[axis] = -1;
    if (may_repeat && random.chance(0.08)) storage.directions[axis] = 0;
  }
  return storage;
}

Array::Array(DType dtype, const Axes& shape, const Storage& storage)
    : dtype_(dtype), shape_(shape) {
  Index extent = 1;
  for (int place = 3; place >= 0; --place) {
    const int axis = storage.order[place];
    const Index step = extent + storage.gaps[axis];
    strides_[axis] = step * storage.directions[axis];
    const Index reach = step * std::max<Index>(shape[axis] - 1, 0);
    if (strides_[axis] != 0) extent += reach;
    if (strides_[axis] < 0) origin_ += reach;
  }
  if (count(shape) == 0) extent = origin_ = 0;
  bytes_ = std::make_shared<std::vector<std::uint8_t>>(extent * element_bytes(dtype), kUntouched);
}

Index Array::byte_offset(const Axes& position) const {
  Index offset = origin_;
  for (int axis = 0; axis < 4; ++axis) {
    if (shape_[axis] != 1) offset += position[axis] * strides_[axis];
  }
  return offset * element_bytes(dtype_);
}

double Array::get(const Axes& position) const {
  const double value = with_stored_type(dtype_, [&](auto stored) {
    std::memcpy(&stored, bytes_->data() + byte_offset(position), sizeof(stored));
    return static_cast<double>(stored);
  });
  const ShortFloat* format = short_format(dtype_);
  return format != nullptr ? format->decode(static_cast<std::uint16_t>(value)) : value;
}

void Array::set(const Axes& position, double value) {
  if (const ShortFloat* format = short_format(dtype_)) value = format->encode(value);
  with_stored_type(dtype_, [&]<class Stored>(Stored) {
    const auto stored = static_cast<Stored>(value);
    std::memcpy(bytes_->data() + byte_offset(position), &stored, sizeof(stored));
  });
}

void Array::fill(const std::function<double(const Axes&)>& value) {
  for_each_position(shape_, [&](const Axes& position) { set(position, value(position)); });
}

std::vector<double> Array::values() const {
  std::vector<double> values;
  for_each_position(shape_, [&](const Axes& position) { values.push_back(get(position)); });
  return values;
}

View Array::view(const std::vector<int>& axes) const {
  View result;
  result.data = bytes_->data() + byte_offset({});
  result.dtype = dtype_;
  for (const int axis : axes) {
    result.shape[result.rank] = shape_[axis];
    result.strides[result.rank++] = strides_[axis];
  }
  return result;
}

View Array::view(Layout layout) const {
  if (layout == Layout::kBshd) return view({0, 2, 1, 3});
  if (layout == Layout::kSbhd) return view({2, 0, 1, 3});
  return layout == Layout::kThd ? view({2, 1, 3}) : view();
}

View Array::short_view(int least_rank) const {
  std::vector axes = {0, 1, 2, 3};
  while (std::ssize(axes) > least_rank && shape_[axes.front()] == 1) axes.erase(axes.begin());
  return view(axes);
}

bool Array::is_untouched() const { return all_untouched(*bytes_); }

bool Array::gaps_are_untouched() const {
  std::vector<std::uint8_t> bytes = *bytes_;
  for_each_position(shape_, [&](const Axes& position) {
    std::memset(bytes.data() + byte_offset(position), kUntouched, element_bytes(dtype_));
  });
  return all_untouched(bytes);
}

}  // namespace maskwise::test
