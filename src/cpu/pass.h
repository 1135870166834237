// What forward, backward and explain all start from.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "base/parallel.h"
#include "base/platform.h"
#include "cpu/kernels.h"

namespace maskwise::detail::cpu {

inline Costs costs_of(const Problem& problem, const Passes& kernels) {
  return estimate_costs(problem.head_size() + problem.value_size(), kernels.vector_lanes,
                        size_of(sum_type(problem.k.dtype)), kernels.multiply_add_cost);
}

/// Neighbouring jobs that one thread takes at once.
struct Bundle {
  Range jobs;
  double nanoseconds;
};

/// Handing out light jobs one by one would take as long as they do, and would send two threads to
/// the same lines of memory.
template <class Job>
std::vector<Bundle> bundle(const std::vector<Job>& jobs, int threads) {
  constexpr double kLightestJob = 100;
  constexpr double kHeaviestBundle = 100e3;
  double total = 0;
  for (const Job& job : jobs) total += job.nanoseconds;
  const double most = std::min(total / (8 * threads), kHeaviestBundle);
  std::vector<Bundle> bundles;
  for (Index job = 0; job < std::ssize(jobs); ++job) {
    const double nanoseconds = std::max(jobs[job].nanoseconds, kLightestJob);
    if (bundles.empty() || bundles.back().nanoseconds + nanoseconds > most) {
      bundles.push_back({{job, job}, 0});
    }
    ++bundles.back().jobs.end;
    bundles.back().nanoseconds += nanoseconds;
  }
  return bundles;
}

/// Runs `kernel(job)` for all jobs, the heaviest first, so that no thread is left with a long one.
template <class Job, class Kernel>
void run_heaviest_first(const Runtime& runtime, const std::vector<Job>& jobs,
                        const Kernel& kernel) {
  std::vector<Bundle> bundles = bundle(jobs, runtime.threads);
  if (runtime.threads > 1) std::ranges::stable_sort(bundles, std::greater{}, &Bundle::nanoseconds);
  parallel_for(runtime, std::ssize(bundles), [&](Index turn) {
    const FlushDenormals flush;
    const Range some = bundles[turn].jobs;
    for (Index job = some.begin; job < some.end; ++job) kernel(jobs[job]);
  });
}

}  // namespace maskwise::detail::cpu
