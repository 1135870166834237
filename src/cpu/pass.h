// What forward, backward and explain all start from.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/parallel.h"
#include "base/platform.h"
#include "cpu/kernels.h"

namespace maskwise::detail::cpu {

inline Costs costs_of(const Problem& problem, const Passes& kernels) {
  return estimate_costs(problem.head_size() + problem.value_size(), kernels.vector_lanes,
                        size_of(sum_type(problem.k.dtype)), kernels.multiply_add_cost);
}

/// Runs `kernel(job)` for all jobs, the heaviest first, so that no thread is left with a long one.
template <class Job, class Kernel>
void run_heaviest_first(const Runtime& runtime, const std::vector<Job>& jobs,
                        const Kernel& kernel) {
  std::vector<Index> order;
  if (runtime.threads > 1) {
    order.resize(jobs.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater{},
                             [&](Index job) { return jobs[job].nanoseconds; });
  }
  parallel_for(runtime, std::ssize(jobs), [&](Index turn) {
    const FlushDenormals flush;
    kernel(jobs[order.empty() ? turn : order[turn]]);
  });
}

}  // namespace maskwise::detail::cpu
