// Puts a call into words, for `explain` and for the log.
#pragma once

#include <string>

#include "plan/problem.h"
#include "plan/workload.h"

namespace maskwise::detail {

std::string describe(const Problem& problem, const Workload& workload);

/// Prints a line to stderr, unless a call of this kind has had one. Batch sizes and lengths between
/// the same powers of two are of one kind, so that decoding doesn't print a line for each token.
void log_once(const char* pass, const Problem& problem, const Workload& workload);
/// For a GPU, whose plan the host doesn't wait to see.
void log_once(const char* pass, const Problem& problem, const std::string& kernel_family);

}  // namespace maskwise::detail
