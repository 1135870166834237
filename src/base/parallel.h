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

/// While it lasts, `allow_interruption` polls the runtime outside tasks too.
class Interruptible {
 public:
  explicit Interruptible(const Runtime& runtime);
  ~Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

 private:
  const std::function<void()>* outer_;
};

/// Allows interruption after steps that may each be too short to be worth that call.
class Ticker {
 public:
  /// `work` is in keys or entries, each of which takes a few nanoseconds at most.
  void tick(Index work = 64) {
    work_ += work;
    if (work_ < 16384) return;
    work_ = 0;
    allow_interruption();
  }

  /// A comparison for sorting, that ticks each time.
  auto less() {
    return [this](const auto& a, const auto& b) {
      tick(4);
      return a < b;
    };
  }

 private:
  Index work_ = 0;
};

/// The runtime with only as many threads as `nanoseconds` of work can keep usefully busy.
Runtime sized_for(const Runtime& runtime, double nanoseconds);

/// The runtime for calls that a task makes.
Runtime on_one_thread(const Runtime& runtime);

}  // namespace maskwise::detail
