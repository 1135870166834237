// The emulated GPU's memory is the host's. Each array has an allocation of its own, filled with
// NaN.
#include "base/gpu/driver.h"

#include <maskwise/runtime.h>

#include <cstring>
#include <mutex>

#include "emulator/machine.h"

namespace maskwise::detail::gpu::driver {
namespace {

using emulator::Queue;

struct Place {
  Queue* queue;
  std::shared_ptr<const bool> has_passed;
};

Queue* queue_of(void* stream) { return static_cast<Queue*>(stream); }

std::mutex pinning;
std::set<const void*>& pinned() {
  static auto& addresses = *new std::set<const void*>;  // As the buffers, it is there to the end.
  return addresses;
}

}  // namespace

void* select_device(int /*device*/) { return nullptr; }
void restore_context(void* /*context*/) noexcept {}
int capability(int /*device*/) { return emulator::facts.capability; }
// NOLINTNEXTLINE(modernize-use-string-view): the real driver's is no constant.
std::string architecture(int /*device*/) { return "emulated"; }
int multiprocessors(int /*device*/) { return emulator::facts.multiprocessors; }

bool is_capturing(void* stream) { return stream != nullptr && queue_of(stream)->is_graph; }
void wait_for_device() {}

std::shared_ptr<void> allocate(std::size_t bytes, void* stream) {
  const auto memory = std::make_shared<std::vector<std::byte>>(bytes, std::byte{0xff});
  // It is freed in the stream's order.
  return {memory->data(), [memory, stream](void*) { emulator::enqueue(stream, [memory] {}); }};
}

std::size_t shared_allocation_bytes() { return 0; }

void* allocate_pinned(std::size_t bytes) {
  const std::scoped_lock lock(pinning);
  return const_cast<void*>(*pinned().insert(new std::byte[bytes]).first);
}

void copy_to_device(void* to, const void* from, std::size_t bytes, void* stream) {
  if (is_capturing(stream)) emulator::crash("a graph can't hold a copy from the host's memory");
  const std::scoped_lock lock(pinning);
  emulator::enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  if (stream != nullptr && !pinned().contains(from)) queue_of(stream)->finish();
}

void copy_to_host(void* to, const void* from, std::size_t bytes, void* stream) {
  if (is_capturing(stream)) emulator::crash("the host waits for a stream that is being captured");
  if (stream != nullptr) queue_of(stream)->finish();
  std::memcpy(to, from, bytes);
}

Event record(void* stream) {
  if (is_capturing(stream)) emulator::crash("an event is recorded in a graph");
  const auto is_reached = std::make_shared<bool>(false);
  emulator::enqueue(stream, [is_reached] { *is_reached = true; });
  return std::make_shared<Place>(Place{queue_of(stream), is_reached});
}

bool has_passed(const Event& event) { return *static_cast<Place*>(event.get())->has_passed; }

void order_after(const Event& event, void* stream) {
  emulator::enqueue(stream, [event] {
    if (!has_passed(event)) static_cast<Place*>(event.get())->queue->finish();
  });
}

void give_to_graph(void* owned, void (*release)(void*), void* stream) {
  emulator::enqueue(stream, [held = std::shared_ptr<void>(owned, release)] {});
}

}  // namespace maskwise::detail::gpu::driver

std::string_view maskwise::cuda_architectures() { return "emulated"; }
maskwise::CudaVersions maskwise::cuda_versions() { return emulator::facts.versions; }
