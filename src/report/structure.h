// Names the structure of a plan, for people. No kernel depends on it.
#pragma once

#include <string>
#include <vector>

#include "plan/plan_data.h"

namespace maskwise::detail {

struct Trait {
  const char* name;
  std::string detail;  // May be empty.
};

/// Empty if the plan hides nothing.
std::vector<Trait> find_structure(const PlanData& plan);

/// A share as a percentage, with enough digits to tell it from none and from all.
std::string percent(double share);

}  // namespace maskwise::detail
