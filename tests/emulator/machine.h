// Runs a kernel's threads as fibers, in the most hostile order that a GPU is allowed.
//
// Each warp runs alone until it meets a barrier, so one that lacks a barrier reads what others have
// not written, or overwrites what they have not read. Shared memory starts as NaN. An asynchronous
// copy turns its target to NaN at once, and lands only when it is waited for.
#pragma once

#include <maskwise/runtime.h>

#include <array>
#include <cstddef>
#include <functional>
#include <set>
#include <source_location>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/gpu/driver.h"

namespace maskwise::emulator {

/// What a stream's handle points to. Nothing in it runs until it is asked to, so a host that read
/// results back would find NaN. The null stream runs its work at once.
struct Queue {
  bool is_graph = false;
  std::vector<std::function<void()>> work{};

  void replay() const {
    for (const auto& step : work) step();
  }
  void finish() {
    for (const auto& step : std::exchange(work, {})) step();
  }
};

/// A stream that is being captured.
struct Graph : Queue {
  Graph() { is_graph = true; }
};

void enqueue(void* stream, std::function<void()> step);

/// What the driver says of itself and of each device.
struct Facts {
  CudaVersions versions{.toolkit = 12000, .driver = 12000, .gpus = 100};
  int capability = 80;
  int multiprocessors = 4;
  bool has_kernels = true;  // False for a build for other architectures.
};
inline thread_local Facts facts;

/// Lets tests plant a missing barrier or wait. A site is "file:line".
struct Faults {
  std::set<std::string> met;
  std::string skipped;
};
inline thread_local Faults* faults = nullptr;

/// A GPU starts blocks in any order.
inline thread_local bool reverses_blocks = false;

/// Counts all kernels that have been started, or captured.
inline thread_local int launches = 0;
inline thread_local int largest_grid = 0;
/// What asynchronous copies have read.
inline thread_local std::int64_t copied_bytes = 0;

[[noreturn]] void crash(const std::string& cause);

void launch(const detail::gpu::Grid& grid, std::function<void()> kernel);

// The rest is for a kernel's threads.

struct Running {
  int thread;
  unsigned block;
  std::span<std::byte> shared;
};
inline constinit thread_local Running running{};

/// `bytes` bytes of shared memory, aligned to as many.
std::byte* shared_piece(int offset, int bytes);

/// What a lane brings to an instruction of its whole warp.
struct alignas(64) Parcel {
  std::array<std::byte, 64> bytes;
};

/// Tells apart a lane's next meeting with its warp from the one before it.
int meeting_parity();
/// Where the lane puts its parcel before it calls `meet_warp`.
Parcel& own_parcel();
/// Waits for the warp's other lanes, and returns all their parcels.
const Parcel* meet_warp();

bool meet_block(bool condition, std::source_location site);
void start_copy(int to, const void* from, bool is_inside);
void land_copies(std::source_location site);

}  // namespace maskwise::emulator
