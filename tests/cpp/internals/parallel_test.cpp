// parallel_for runs each task once, and carries exceptions back to its caller.
#include "base/parallel.h"

#include <gtest/gtest.h>

#include <atomic>
#include <stdexcept>
#include <thread>
#include <vector>

#include "support/executors.h"

namespace maskwise::detail {
namespace {

void expect_each_task_once(const Runtime& runtime, Index count) {
  std::vector<std::atomic<int>> runs(count);
  parallel_for(runtime, count, [&](Index task) { ++runs.at(task); });
  for (const std::atomic<int>& times : runs) ASSERT_EQ(times, 1);
}

TEST(ParallelFor, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 9}) {
    for (const Index count : {0, 1, 2, 1000}) expect_each_task_once({.threads = threads}, count);
  }
}

TEST(ParallelFor, MayBeCalledFromATask) {
  parallel_for({.threads = 3}, 20, [](Index) { expect_each_task_once({.threads = 3}, 50); });
}

TEST(ParallelFor, RethrowsAndWorksAfterwards) {
  test::SpawningExecutor spawning;
  const auto fail = [](Index task) {
    if (task % 7 == 3) throw std::out_of_range("task");
  };
  for (const Runtime& runtime :
       {Runtime{.threads = 1}, {.threads = 4}, {.threads = 4, .executor = &spawning}}) {
    EXPECT_THROW(parallel_for(runtime, 100, fail), std::out_of_range);
    expect_each_task_once(runtime, 100);
  }
}

TEST(ParallelFor, StopsEndlessTasksWhenItsPollThrows) {
  const std::thread::id caller = std::this_thread::get_id();
  for (const int threads : {1, 3}) {
    for (const bool caller_finishes : {false, true}) {
      const Runtime runtime{.threads = threads, .poll = [&] {
                              EXPECT_EQ(std::this_thread::get_id(), caller);
                              throw std::out_of_range("poll");
                            }};
      std::atomic<int> started = 0;
      const auto task = [&](Index) {
        for (++started; started < threads;) std::this_thread::yield();
        if (threads > 1 && caller_finishes && std::this_thread::get_id() == caller) {
          std::this_thread::sleep_for(std::chrono::milliseconds(30));
          return;
        }
        while (true) allow_interruption();
      };
      EXPECT_THROW(parallel_for(runtime, threads, task), std::out_of_range);
    }
  }
}

TEST(ParallelFor, StartsNoTaskAfterAnException) {
  class OneAfterAnother : public Executor {
   public:
    void run(int workers, const std::function<void()>& work) override {
      for (int worker = 0; worker < workers; ++worker) work();
    }
  } executor;
  std::vector<Index> started;
  const auto fail_third = [&](Index task) {
    started.push_back(task);
    if (task == 2) throw std::out_of_range("task");
  };
  EXPECT_THROW(parallel_for({.threads = 4, .executor = &executor}, 100, fail_third),
               std::out_of_range);
  EXPECT_EQ(started, (std::vector<Index>{0, 1, 2}));
}

}  // namespace
}  // namespace maskwise::detail
