// The calls into the CUDA runtime. Each throws if it fails. The tests' emulator has its own.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>

namespace maskwise::detail::gpu {

/// What a block may have on sm_86 and sm_89, which have the least.
inline constexpr int kMostSharedBytes = 99 << 10;

struct Grid {
  void* stream;
  unsigned blocks;
  int threads;
  int shared_bytes;
};

/// Any failure of CUDA's but a lack of memory.
struct DriverError : std::runtime_error {
  using runtime_error::runtime_error;
};

/// A point in a stream's work.
using Event = std::shared_ptr<void>;

namespace driver {

/// Makes a device this thread's own, and returns the context that was, which may be none.
void* select_device(int device);
void restore_context(void* context) noexcept;
/// Such as 86 for sm_86.
int capability(int device);
/// Such as "sm_86".
std::string architecture(int device);
int multiprocessors(int device);

bool is_capturing(void* stream);
void launch(const void* kernel, const Grid& grid, const void* arguments);
void wait_for_device();

std::shared_ptr<void> allocate(std::size_t bytes, void* stream);
/// Small arrays share allocations of this many bytes.
std::size_t shared_allocation_bytes();
/// Host memory that a GPU can read by itself. It is never given back.
void* allocate_pinned(std::size_t bytes);
/// Pinned memory is read when the stream gets there. Other memory is read before this returns,
/// which may mean waiting for the stream.
void copy_to_device(void* to, const void* from, std::size_t bytes, void* stream);
/// Waits for the stream.
void copy_to_host(void* to, const void* from, std::size_t bytes, void* stream);

/// The stream is not being captured.
Event record(void* stream);
bool has_passed(const Event& event);
/// The stream's later work waits for the event. The host does not.
void order_after(const Event& event, void* stream);
/// Calls `release(owned)` once the graph that the stream is being captured into is gone, with all
/// its copies. That is on a thread which must not call CUDA.
void give_to_graph(void* owned, void (*release)(void*), void* stream);

}  // namespace driver
}  // namespace maskwise::detail::gpu
