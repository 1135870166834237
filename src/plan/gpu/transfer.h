// Carries plans between the host and a GPU.
#pragma once

#include <vector>

#include "base/gpu/driver.h"
#include "plan/gpu/plan_view.h"

namespace maskwise::detail::gpu {

/// Each set goes up once, however many rows share it.
Table upload_rows(const PlanData& plan, Stream& stream);

void upload(const PlannedDistances& distances, Stream& stream, PlanView& view);

/// Gives `view` the host plan's rows as its formula, and its biases and positions.
void upload(const PlanData& plan, Stream& stream, PlanView& view);

// These two wait for the default stream.

template <class T>
std::vector<T> download(const T* values, Index count) {
  std::vector<T> copy(values != nullptr ? count : 0);
  if (!copy.empty()) driver::copy_to_host(copy.data(), values, count * sizeof(T), nullptr);
  return copy;
}

/// Which pairs a GPU's plan shows, and which rows it adds a bias to, as a host plan has them.
PlanData download(const PlanData& plan, Stream& stream);

/// Starts the kernel that writes the words of some rows, one row after another.
void write_words(const Stream& stream, const PlanView& plan, Range rows, Word* words);

}  // namespace maskwise::detail::gpu
