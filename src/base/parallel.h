// Runs numbered tasks on a runtime's threads.
#pragma once

#include <maskwise/runtime.h>

#include <functional>

#include "base/range.h"

namespace maskwise::detail {

/// Starts tasks 0 to count - 1 in order, each on whichever thread is free. Rethrows the first
/// exception, after which no further task starts.
void parallel_for(const Runtime& runtime, Index count, const std::function<void(Index)>& task);

/// A long task calls this between its steps. It throws if the runtime's `poll` does, or if another
/// task has failed.
void allow_interruption();

/// The runtime with only as many threads as `nanoseconds` of work can keep usefully busy.
Runtime sized_for(const Runtime& runtime, double nanoseconds);

}  // namespace maskwise::detail
