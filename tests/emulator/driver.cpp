// The emulated GPU's memory is the host's. Each array has an allocation of its own, filled with
// NaN.
#include "base/gpu/driver.h"

#include <maskwise/runtime.h>

#include <cstring>
#include <utility>

#include "emulator/machine.h"

namespace maskwise::detail::gpu::driver {
namespace {

thread_local int current_device = 0;

}  // namespace

int select_device(int device) { return std::exchange(current_device, device); }
void restore_device(int device) noexcept { current_device = device; }
// NOLINTNEXTLINE(modernize-use-string-view): the real driver's is no constant.
std::string architecture(int /*device*/) { return "emulated"; }
bool is_capturing(void* stream) { return stream != nullptr; }

std::shared_ptr<void> allocate(std::size_t bytes, void* /*stream*/) {
  const auto memory = std::make_shared<std::vector<std::byte>>(bytes, std::byte{0xff});
  return {memory, memory->data()};
}

void copy_to_device(void* to, const void* from, std::size_t bytes, void* stream) {
  if (is_capturing(stream)) emulator::crash("a graph can't hold a copy from pageable memory");
  std::memcpy(to, from, bytes);
}

void copy_to_host(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }

std::size_t shared_allocation_bytes() { return 0; }

}  // namespace maskwise::detail::gpu::driver

std::string_view maskwise::cuda_architectures() { return "emulated"; }
