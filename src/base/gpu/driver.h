// The calls into the CUDA runtime. Each throws if it fails. The tests' emulator has its own.
#pragma once

#include <cstddef>
#include <memory>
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

namespace driver {

/// Makes a device this thread's own, and returns the one that was.
int select_device(int device);
void restore_device(int device) noexcept;
/// Such as "sm_86".
std::string architecture(int device);

bool is_capturing(void* stream);
std::shared_ptr<void> allocate(std::size_t bytes, void* stream);
/// The host's memory may change as soon as this returns.
void copy_to_device(void* to, const void* from, std::size_t bytes, void* stream);
/// Waits for all the device's work first.
void copy_to_host(void* to, const void* from, std::size_t bytes);
void launch(const void* kernel, const Grid& grid, const void* arguments);

/// Small arrays share allocations of this many bytes.
std::size_t shared_allocation_bytes();

}  // namespace driver
}  // namespace maskwise::detail::gpu
