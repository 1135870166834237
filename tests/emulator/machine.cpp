// The scheduler of a thread block's fibers.
#include "emulator/machine.h"

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>

#include "emulator/fiber.h"

namespace maskwise::emulator {
namespace {

constexpr int kLanes = 32;
constexpr int kCopyBytes = 16;

enum class Waiting : std::uint8_t { kForWarp, kForBlock, kForNothing };

struct Copy {
  std::byte* to;
  const void* from;  // Null for zeros.
};

void run_thread();

struct Thread {
  Fiber fiber{run_thread};
  Waiting waiting = Waiting::kForWarp;
  int meetings = 0;
  std::vector<Copy> copies;
};

struct Machine {
  std::deque<Thread> threads;
  Thread* current = nullptr;
  const std::function<void()>* kernel = nullptr;
  // One lane may bring its next parcel before another has read the last ones.
  std::array<std::array<Parcel, kLanes>, 2> parcels{};
  bool any_so_far = false;
  bool any = false;
};

thread_local Machine* machine = nullptr;

void wait(Waiting reason) {
  machine->current->waiting = reason;
  machine->current->fiber.yield();
}

void run_thread() {
  while (true) {
    (*machine->kernel)();
    if (!machine->current->copies.empty() && faults == nullptr)
      crash("a thread ended with copies in flight");
    wait(Waiting::kForNothing);
  }
}

/// Runs a warp up to its next barrier, and returns false if it has ended instead.
bool run_warp(int warp) {
  std::array<Thread*, kLanes> lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = &machine->threads[(warp * kLanes) + lane];
  while (true) {
    for (int lane = 0; lane < kLanes; ++lane) {
      running.thread = (warp * kLanes) + lane;
      machine->current = lanes[lane];
      lanes[lane]->fiber.resume();
      if (lanes[lane]->waiting != lanes[0]->waiting)
        crash("the lanes of a warp wait for different things");
    }
    if (lanes[0]->waiting != Waiting::kForWarp) return lanes[0]->waiting == Waiting::kForBlock;
  }
}

void run_block(int warps) {
  std::ranges::fill(running.shared, std::byte{0xff});
  for (int thread = 0; thread < warps * kLanes; ++thread) {
    machine->threads[thread].meetings = 0;
    machine->threads[thread].copies.clear();
  }
  for (int waiting = warps; waiting > 0;) {
    waiting = 0;
    machine->any_so_far = false;
    for (int turn = 0; turn < warps; ++turn)
      waiting += run_warp(running.block % 2 == 0 ? turn : warps - 1 - turn) ? 1 : 0;
    if (waiting > 0 && waiting < warps) crash("only some warps of a block met a barrier");
    machine->any = machine->any_so_far;
  }
}

void run_grid(const detail::gpu::Grid& grid, const std::function<void()>& kernel) {
  thread_local Machine own;
  machine = &own;
  while (std::ssize(own.threads) < grid.threads) own.threads.emplace_back();
  own.kernel = &kernel;
  std::vector<std::byte> shared(grid.shared_bytes);
  running.shared = shared;
  for (unsigned turn = 0; turn < grid.blocks; ++turn) {
    running.block = reverses_blocks ? grid.blocks - 1 - turn : turn;
    run_block(grid.threads / kLanes);
  }
}

bool is_skipped(std::source_location site) {
  if (faults == nullptr) return false;
  const std::string name = std::filesystem::path(site.file_name()).filename().string() + ":" +
                           std::to_string(site.line());
  faults->met.insert(name);
  return name == faults->skipped;
}

}  // namespace

void crash(const std::string& cause) {
  std::fprintf(stderr, "emulated GPU: %s (block %u, thread %d)\n", cause.c_str(), running.block,
               running.thread);
  std::abort();
}

void launch(const detail::gpu::Grid& grid, std::function<void()> kernel) {
  if (grid.shared_bytes > detail::gpu::kMostSharedBytes)
    crash("a kernel asks for more shared memory than sm_86 has");
  if (!facts.has_kernels) throw detail::gpu::DriverError("no kernel image is available");
  ++launches;
  largest_grid = std::max(largest_grid, static_cast<int>(grid.blocks));
  enqueue(grid.stream, [grid, kernel = std::move(kernel)] { run_grid(grid, kernel); });
}

void enqueue(void* stream, std::function<void()> step) {
  stream == nullptr ? step() : static_cast<Queue*>(stream)->work.push_back(std::move(step));
}

std::byte* shared_piece(int offset, int bytes) {
  if (offset < 0 || offset + bytes > std::ssize(running.shared) || offset % bytes != 0) {
    crash("shared memory is accessed out of bounds or unaligned, at " + std::to_string(offset));
  }
  return running.shared.data() + offset;
}

int meeting_parity() { return machine->current->meetings % 2; }

Parcel& own_parcel() { return machine->parcels[meeting_parity()][running.thread % kLanes]; }

const Parcel* meet_warp() {
  const Parcel* all = machine->parcels[machine->current->meetings++ % 2].data();
  wait(Waiting::kForWarp);
  return all;
}

bool meet_block(bool condition, std::source_location site) {
  if (is_skipped(site)) return false;
  machine->any_so_far = machine->any_so_far || condition;
  wait(Waiting::kForBlock);
  return machine->any;
}

void start_copy(int to, const void* from, bool is_inside) {
  if (reinterpret_cast<std::uintptr_t>(from) % kCopyBytes != 0)
    crash("an asynchronous copy is unaligned");
  if (is_inside) copied_bytes += kCopyBytes;
  std::byte* target = shared_piece(to, kCopyBytes);
  std::memset(target, 0xff, kCopyBytes);
  machine->current->copies.push_back({target, is_inside ? from : nullptr});
}

void land_copies(std::source_location site) {
  if (is_skipped(site)) return;
  for (const Copy& copy : machine->current->copies) {
    std::memset(copy.to, 0, kCopyBytes);
    if (copy.from != nullptr) std::memcpy(copy.to, copy.from, kCopyBytes);
  }
  machine->current->copies.clear();
}

}  // namespace maskwise::emulator
