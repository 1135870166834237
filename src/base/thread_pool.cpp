// A pool in which the caller works too, so that a call finishes even if no helper turns up.
#include "base/thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/platform.h"

namespace maskwise::detail {
namespace {

/// Waking a sleeping thread costs about as much as this, so a short wait is spent awake.
template <class Condition>
void spin_briefly(const Condition& done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!done() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

class ThreadPool final : public Executor {
 public:
  void run(int workers, const std::function<void()>& work) override {
    Job job{.work = work, .openings = workers - 1};
    {
      const std::scoped_lock lock(mutex_);
      grow(job.openings);
      jobs_.push_back(&job);
      has_jobs_ = true;
    }
    for (int helper = 1; helper < workers; ++helper) job_posted_.notify_one();
    work();
    {
      const std::scoped_lock lock(mutex_);
      close(job);
    }
    const auto finished = [&] { return job.helpers == 0; };
    spin_briefly(finished);
    std::unique_lock lock(mutex_);
    helper_left_.wait(lock, finished);
  }

  const int process = process_id();

 private:
  struct Job {
    const std::function<void()>& work;
    int openings;
    std::atomic<int> helpers = 0;
  };

  void grow(int threads) {
    try {
      for (; threads_ < threads; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // The system has no more threads to give; those we have do all the tasks.
    }
  }

  void close(Job& job) {
    jobs_.remove(&job);
    has_jobs_ = !jobs_.empty();
  }

  [[noreturn]] void serve() {
    const auto has_jobs = [this] { return has_jobs_.load(); };
    while (true) {
      spin_briefly(has_jobs);
      std::unique_lock lock(mutex_);
      job_posted_.wait(lock, has_jobs);
      Job& job = *jobs_.front();
      ++job.helpers;
      if (--job.openings == 0) close(job);
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.helpers == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_posted_;
  std::condition_variable helper_left_;
  std::list<Job*> jobs_;
  std::atomic<bool> has_jobs_ = false;
  int threads_ = 0;
};

}  // namespace

Executor& own_thread_pool() {
  // Pools are never destroyed: their threads outlive main, and a pool inherited through a fork has
  // no threads and perhaps a locked mutex.
  static std::atomic<ThreadPool*> current = nullptr;
  ThreadPool* pool = current;
  if (pool != nullptr && pool->process == process_id()) return *pool;
  auto fresh = std::make_unique<ThreadPool>();
  return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

}  // namespace maskwise::detail
