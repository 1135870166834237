// Keeps memory alive for work that is still queued, where the stream's order alone does not.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace maskwise::detail::gpu {

/// Holds `memory` until the stream has done what it has been given so far or, if it is being
/// captured, until the graph is gone.
void keep(std::shared_ptr<const void> memory, void* stream);

/// Lets go of what no work needs any more.
void release_finished();

/// Copies from the host, whose memory may change as soon as this returns. It waits for the stream
/// only if 64 MiB of such copies are under way, or one is that large.
void stage_to_device(void* to, std::span<const std::byte> from, void* stream);

}  // namespace maskwise::detail::gpu
