// One list for the process, of memory and the event that frees it, and a pool of pinned buffers.
#include "base/gpu/keeping.h"

#include <algorithm>
#include <bit>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "base/gpu/driver.h"

namespace maskwise::detail::gpu {
namespace {

constexpr std::size_t kMostPinnedBytes = std::size_t{64} << 20U;

struct Kept {
  std::shared_ptr<const void> memory;
  Event until;  // Null for what a graph has given back.
};

struct Store {
  std::mutex mutex;
  std::list<Kept> kept;
  std::multimap<std::size_t, void*> spare_buffers;  // Pinned, by size.
  std::size_t pinned_bytes = 0;
};

/// Never destroyed: at exit, the allocators that its memory would go back to may be gone.
Store& store() {
  static Store& only = *new Store;
  return only;
}

void add(Kept kept) {
  const std::scoped_lock lock(store().mutex);
  store().kept.push_back(std::move(kept));
}

/// Null if the pool is used up.
std::shared_ptr<void> pinned_buffer(std::size_t bytes) {
  Store& pool = store();
  std::unique_lock lock(pool.mutex);
  std::pair<std::size_t, void*> buffer{std::bit_ceil(bytes), nullptr};
  if (const auto spare = pool.spare_buffers.lower_bound(bytes); spare != pool.spare_buffers.end()) {
    buffer = *spare;
    pool.spare_buffers.erase(spare);
  } else {
    if (pool.pinned_bytes + buffer.first > kMostPinnedBytes) return nullptr;
    buffer.second = driver::allocate_pinned(buffer.first);
    pool.pinned_bytes += buffer.first;
  }
  lock.unlock();
  return {buffer.second, [buffer](void* /*memory*/) {
            const std::scoped_lock again(store().mutex);
            store().spare_buffers.insert(buffer);
          }};
}

}  // namespace

void keep(std::shared_ptr<const void> memory, void* stream) {
  if (!driver::is_capturing(stream)) {
    add({std::move(memory), driver::record(stream)});
    return;
  }
  const auto give_back = [](void* owned) {
    add(std::move(*std::unique_ptr<Kept>(static_cast<Kept*>(owned))));
  };
  driver::give_to_graph(new Kept{std::move(memory), {}}, give_back, stream);
}

void release_finished() {
  std::list<Kept> finished;  // It outlives the lock, since an allocator may take locks of its own.
  const std::scoped_lock lock(store().mutex);
  std::list<Kept>& kept = store().kept;
  for (auto next = kept.begin(); next != kept.end();) {
    const auto entry = next++;
    if (!entry->until || driver::has_passed(entry->until))
      finished.splice(finished.end(), kept, entry);
  }
}

void stage_to_device(void* to, std::span<const std::byte> from, void* stream) {
  const std::shared_ptr<void> buffer = pinned_buffer(from.size());
  if (!buffer) {
    // The caller's memory may be pinned, and would then be read too late.
    driver::copy_to_device(to, std::vector(from.begin(), from.end()).data(), from.size(), stream);
    return;
  }
  std::ranges::copy(from, static_cast<std::byte*>(buffer.get()));
  driver::copy_to_device(to, buffer.get(), from.size(), stream);
  keep(buffer, stream);
}

}  // namespace maskwise::detail::gpu
