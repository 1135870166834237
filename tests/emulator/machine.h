// Runs a kernel's threads as fibers, in the most hostile order that a GPU is allowed.
//
// Each warp runs alone until it meets a barrier, so one that lacks a barrier reads what others have
// not written, or overwrites what they have not read. Shared memory starts as NaN. An asynchronous
// copy turns its target to NaN at once, and lands only when it is waited for.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <set>
#include <source_location>
#include <span>
#include <string>
#include <vector>

#include "base/gpu/driver.h"

namespace maskwise::emulator {

/// What a stream's handle points to while it is being captured, as into a CUDA graph. Nothing
/// runs until it is replayed, so a host that read results back would find NaN.
struct Graph {
  std::vector<std::function<void()>> launches;

  void replay() const {
    for (const auto& launch : launches) launch();
  }
};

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
void start_copy(int to, const void* from, int bytes);
void land_copies(std::source_location site);

}  // namespace maskwise::emulator
