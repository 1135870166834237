// One call's use of a GPU: the order of its work, and its memory.
#pragma once

#include <maskwise/runtime.h>

#include <memory>
#include <span>
#include <vector>

#include "base/gpu/driver.h"
#include "base/tensor.h"

namespace maskwise::detail::gpu {

/// Memory that outlives the call that filled it.
struct Lasting {
  std::vector<std::shared_ptr<const void>> allocations;
  void* stream;  // In whose order it was filled, and will be freed.
  Event filled;  // Null if a graph fills it. It then belongs to the graph's pool.
};

/// The GPU is the thread's current device for as long as this lives.
class Stream {
 public:
  explicit Stream(const Gpu& gpu);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  int device() const { return gpu_.device; }
  void* handle() const { return gpu_.stream; }
  bool is_capturing() const { return driver::is_capturing(handle()); }

  /// Memory of undefined content, aligned to 16 bytes.
  template <class T>
  T* take(Index count) {
    return reinterpret_cast<T*>(take_bytes(count * Index{sizeof(T)}));
  }

  /// Row-major.
  Tensor take(DType dtype, const std::array<Index, 4>& shape);

  /// Hands over all memory taken or used so far, which would otherwise go with this object. Null
  /// if there is none.
  std::shared_ptr<const Lasting> release();
  /// Lets this call's work read memory that any stream filled, and that may be dropped at any time.
  void use(const std::shared_ptr<const Lasting>& memory);

  /// Null if there are no values.
  template <class T>
  const T* upload(const std::vector<T>& values) {
    return reinterpret_cast<const T*>(upload_bytes(std::as_bytes(std::span(values))));
  }

  /// The tensor itself if `device` is this one, or else a copy of the host's, with its strides.
  Tensor resident(const Tensor& tensor, int device);

  /// Copies a device's tensor into `storage`, with its strides, and returns its new address. It
  /// waits for the stream, which must not be capturing.
  const std::byte* fetch(const Tensor& tensor, std::vector<std::byte>& storage) const;

  /// Between any float types. Float32 is multiplied by `factor`. Where the rows of `from` are
  /// shorter, or it is null, zeros are written.
  void copy(const Tensor& from, const Tensor& to, float factor = 1) const;
  Tensor copy_of(const Tensor& from);

 private:
  std::byte* take_bytes(Index bytes);
  std::byte* upload_bytes(std::span<const std::byte> bytes);
  /// Passes the bytes as kernels' arguments, which a CUDA graph keeps a copy of.
  void write(std::byte* to, std::span<const std::byte> bytes) const;

  const Gpu& gpu_;
  void* previous_context_;
  std::vector<std::shared_ptr<const void>> allocations_;
  std::shared_ptr<const Lasting> borrowed_;  // If the stream's order would not keep it.
  std::span<std::byte> spare_;
};

}  // namespace maskwise::detail::gpu
