// Takes device memory from the caller's allocator, and brings the host's arrays over.
#include "base/gpu/stream.h"

#include "base/gpu/keeping.h"

namespace maskwise::detail::gpu {
namespace {

constexpr Index kAlignment = 16;
constexpr Index kMostWrittenBytes = Index{8} << 10;  // Past this, one copy beats the launches.

/// The bytes that a tensor with elements lies in, counted from its address.
Range extent_of(const Tensor& tensor) {
  Range extent{0, size_of(tensor.dtype)};
  for (int axis = 0; axis < 4; ++axis) {
    const Index reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

}  // namespace

Stream::Stream(const Gpu& gpu) : gpu_(gpu), previous_context_(driver::select_device(gpu.device)) {}

Stream::~Stream() {
  try {
    if (borrowed_) keep(std::move(borrowed_), handle());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device or the capture has failed, so nothing will read the memory. Its next use says so.
  }
  allocations_.clear();
  driver::restore_context(previous_context_);
}

std::byte* Stream::take_bytes(Index bytes) {
  if (bytes == 0) return nullptr;
  if (bytes > std::ssize(spare_)) {
    const std::size_t size = std::max<std::size_t>(bytes, driver::shared_allocation_bytes());
    const auto memory = gpu_.allocate ? gpu_.allocate(size) : driver::allocate(size, handle());
    allocations_.push_back(memory);
    spare_ = {static_cast<std::byte*>(memory.get()), size};
  }
  std::byte* taken = spare_.data();
  spare_ = spare_.subspan(std::min(round_up(bytes, kAlignment), std::ssize(spare_)));
  return taken;
}

Tensor Stream::take(DType dtype, const std::array<Index, 4>& shape) {
  Tensor tensor = row_major(nullptr, dtype, shape);
  tensor.data = take_bytes(tensor.elements() * size_of(dtype));
  return tensor;
}

std::shared_ptr<const Lasting> Stream::release() {
  if (allocations_.empty()) return nullptr;
  spare_ = {};
  const Event filled = is_capturing() ? nullptr : driver::record(handle());
  return std::make_shared<Lasting>(Lasting{std::exchange(allocations_, {}), handle(), filled});
}

void Stream::use(const std::shared_ptr<const Lasting>& memory) {
  if (!is_capturing()) release_finished();
  if (!memory) return;
  allocations_.push_back(memory);
  if (!memory->filled || (memory->stream == handle() && !is_capturing())) return;
  if (!driver::has_passed(memory->filled)) driver::order_after(memory->filled, handle());
  borrowed_ = memory;
}

std::byte* Stream::upload_bytes(std::span<const std::byte> bytes) {
  std::byte* to = take_bytes(std::ssize(bytes));
  // A graph would read the host's memory again at each replay, when it is long gone.
  if (std::ssize(bytes) <= kMostWrittenBytes || is_capturing()) {
    write(to, bytes);
  } else {
    stage_to_device(to, bytes, handle());
  }
  return to;
}

Tensor Stream::resident(const Tensor& tensor, int device) {
  if (device != kHost || tensor.elements() == 0) return tensor;
  const Range extent = extent_of(tensor);
  Tensor copy = tensor;
  copy.data = upload_bytes({tensor.data + extent.begin, tensor.data + extent.end}) - extent.begin;
  return copy;
}

const std::byte* Stream::fetch(const Tensor& tensor, std::vector<std::byte>& storage) const {
  if (tensor.elements() == 0) return nullptr;
  const Range extent = extent_of(tensor);
  storage.resize(extent.size());
  driver::copy_to_host(storage.data(), tensor.data + extent.begin, storage.size(), handle());
  return storage.data() - extent.begin;
}

Tensor Stream::copy_of(const Tensor& from) {
  const Tensor to = take(from.dtype, from.shape);
  copy(from, to);
  return to;
}

}  // namespace maskwise::detail::gpu
