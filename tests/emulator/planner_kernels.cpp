// The planner's kernels, compiled for the host.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "base/gpu/copies.cu"
#include "mask/gpu/blocks.cu"
#include "mask/gpu/scanning.cu"
#include "mask/gpu/sorting.cu"
#include "mask/gpu/summary.cu"
#include "plan/gpu/words.cu"
// NOLINTEND(bugprone-suspicious-include)
