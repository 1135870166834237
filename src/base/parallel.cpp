// Deals tasks to threads through one atomic counter, and stops them if the caller says so.
#include "base/parallel.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "base/thread_pool.h"

namespace maskwise::detail {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kPollInterval{200};

/// Ends a task after another has failed.
struct Stopped : std::exception {};

/// An Interruptible's.
thread_local const std::function<void()>* lone_poll = nullptr;

void poll_if_due(const std::function<void()>& poll) {
  thread_local Clock::time_point due{};
  if (Clock::now() < due) return;
  poll();
  due = Clock::now() + kPollInterval;
}

class Team {
 public:
  Team(const Runtime& runtime, Index count, const std::function<void(Index)>& task)
      : poll_(runtime.poll), count_(count), task_(task) {}

  /// Never throws.
  void work() {
    Team* const outer = std::exchange(current, this);
    ++working_;
    guarded([&] {
      for (Index index = next_++; index < count_; index = next_++) {
        task_(index);
        allow_interruption();
      }
    });
    if (--working_ == 0 && is_watched_) {
      const std::scoped_lock lock(mutex_);
      finished_.notify_one();
    }
    if (polls() && Clock::now() > start_ + kLongTime) guarded([&] { poll_until_finished(); });
    current = outer;
  }

  void check() const {
    if (has_failed_.load(std::memory_order_relaxed)) throw Stopped();
    // The clock takes as long to read as the smallest steps of work do.
    thread_local unsigned calls = 0;
    if (++calls % 8 == 0 && polls()) poll_if_due(poll_);
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  static inline thread_local Team* current = nullptr;  // NOLINT(readability-identifier-naming)

 private:
  /// After less, the others will soon be done, and going to sleep would show in the call's time.
  static constexpr std::chrono::milliseconds kLongTime{20};

  bool polls() const { return poll_ && std::this_thread::get_id() == caller_; }

  /// The others may have long tasks left, and only this thread can ask whether to stop them.
  void poll_until_finished() {
    is_watched_ = true;
    std::unique_lock lock(mutex_);
    while (!has_failed_ && !finished_.wait_for(lock, kPollInterval, [&] { return working_ == 0; }))
      poll_();
  }

  template <class Step>
  void guarded(const Step& step) {
    try {
      step();
    } catch (...) {
      next_ = count_;
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  const std::function<void()>& poll_;
  Index count_;
  const std::function<void(Index)>& task_;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point start_ = poll_ ? Clock::now() : Clock::time_point{};
  std::atomic<Index> next_ = 0;
  std::atomic<int> working_ = 0;
  std::atomic<bool> is_watched_ = false;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

void parallel_for(const Runtime& runtime, Index count, const std::function<void(Index)>& task) {
  if (count == 0) return;
  Team team(runtime, count, task);
  const auto workers = static_cast<int>(std::min<Index>(runtime.threads, count));
  if (workers <= 1) {
    team.work();
  } else {
    Executor& executor = runtime.executor != nullptr ? *runtime.executor : own_thread_pool();
    executor.run(workers, [&] { team.work(); });
  }
  team.rethrow();
}

void allow_interruption() {
  if (Team::current != nullptr) {
    Team::current->check();
  } else if (lone_poll != nullptr) {
    poll_if_due(*lone_poll);
  }
}

Interruptible::Interruptible(const Runtime& runtime)
    : outer_(std::exchange(lone_poll, runtime.poll ? &runtime.poll : nullptr)) {}

Interruptible::~Interruptible() { lone_poll = outer_; }

Runtime sized_for(const Runtime& runtime, double nanoseconds) {
  // Handing work to a thread that is already spinning takes a few microseconds.
  constexpr double kLeastPerThread = 8000;
  Runtime sized = runtime;
  sized.threads =
      static_cast<int>(std::clamp<double>(nanoseconds / kLeastPerThread, 1, runtime.threads));
  return sized;
}

Runtime on_one_thread(const Runtime& runtime) {
  Runtime alone = runtime;
  alone.threads = 1;
  alone.poll = nullptr;
  return alone;
}

}  // namespace maskwise::detail
