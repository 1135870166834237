// The wording of explanations and log lines.
#include "report/report.h"

#include <maskwise/runtime.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/platform.h"
#include "report/structure.h"

namespace maskwise {
namespace detail {
namespace {

bool adds_bias(const Problem& problem) { return std::ranges::count(problem.plan->biased, 1) > 0; }

std::string structure_text(const std::vector<Trait>& traits, bool with_details) {
  if (traits.empty()) return "hides nothing";
  std::string result;
  for (const Trait& trait : traits) {
    result += text(result.empty() ? "" : ", ", trait.name);
    if (with_details && !trait.detail.empty()) result += text(" (", trait.detail, ")");
  }
  return result;
}

std::string settings_text(const Problem& problem) {
  std::string result = text(name(problem.q.dtype), ", head size ", problem.head_size());
  if (problem.value_size() != problem.head_size()) result += text("/", problem.value_size());
  if (problem.group() > 1) result += text(", key heads ", problem.key_heads);
  if (problem.dropout > 0) result += ", dropout";
  if (problem.softcap > 0) result += ", softcap";
  if (problem.sinks) result += ", sinks";
  return result;
}

std::string shares_text(const Workload& workload) {
  return text(percent(workload.visible), " of the pairs are visible, and ",
              percent(workload.tiled + workload.listed), " are computed");
}

std::string reason_text(const Workload& workload) {
  const auto filled = [&] {
    return percent((workload.visible - workload.listed) / workload.tiled);
  };
  const std::string rule =
      workload.break_even == 0
          ? "The sparse row kernel is for many keys, scattered by an array."
          : text("For scattered keys at this head size, the sparse row kernel wins ",
                 "below about ", percent(workload.break_even), ".");
  if (workload.visible == 0) return "No pair is visible, so the result is zeros.";
  if (workload.listed == 0)
    return text("The tiles that it works on are ", filled(), " visible. ", rule);
  if (workload.tiled == 0) {
    return text("Too few keys, or too few queries, lie together to fill tiles. ", rule);
  }
  return text("Tiles that are ", filled(), " visible hold ",
              percent(1 - (workload.listed / workload.visible)),
              " of the visible pairs, and the rest lie too far apart. ", rule);
}

/// Calls that differ only in `details` are of one kind.
void log_line(const char* pass, const Problem& problem, const std::string& kind,
              const std::string& details) {
  static std::mutex mutex;
  static std::set<std::string> kinds;
  const std::string settings = settings_text(problem) + kind;
  const auto magnitude = [](Index size) {
    return std::bit_width(static_cast<std::uint64_t>(size - 1));
  };
  const Shape& shape = problem.shape;
  const Shape rough{static_cast<Index>(magnitude(shape.batch)), shape.heads,
                    static_cast<Index>(magnitude(shape.queries)),
                    static_cast<Index>(magnitude(shape.keys))};
  const std::scoped_lock lock(mutex);
  if (!kinds.insert(text(pass, shape_text(rough), settings)).second) return;
  const std::string line =
      text("maskwise: ", pass, " ", shape_text(shape), " ", settings, details, "\n");
  std::fputs(line.c_str(), stderr);
}

}  // namespace

std::string describe(const Problem& problem, const Workload& workload) {
  return text("kernel:    ", workload.kernel,
              "\ncall:      (batch, heads, queries, keys) = ", shape_text(problem.shape), ", ",
              settings_text(problem),
              "\nmask:      ", structure_text(find_structure(*problem.plan), true),
              adds_bias(problem) ? "; float entries are added as a bias" : "",
              "\nwork:      ", shares_text(workload), "\nwhy:       ", reason_text(workload));
}

void log_once(const char* pass, const Problem& problem, const Workload& workload) {
  log_line(pass, problem,
           text(adds_bias(problem) ? ", bias" : "", "; mask: ",
                structure_text(find_structure(*problem.plan), false), "; ", workload.kernel),
           text("; ", shares_text(workload)));
}

void log_once(const char* pass, const Problem& problem, const std::string& kernel_family) {
  log_line(pass, problem, text("; ", kernel_family), "");
}

}  // namespace detail

bool default_log() {
  const std::string setting = detail::environment("MASKWISE_LOG");
  return !setting.empty() && setting != "0";
}

}  // namespace maskwise
