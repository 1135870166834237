// Plans: a mask's work, done once for one shape.
#pragma once

#include <maskwise/mask.h>
#include <maskwise/runtime.h>
#include <maskwise/view.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <variant>
#include <vector>

namespace maskwise {

namespace detail {
struct PlanData;
}

/// The shape of the scores. `heads` counts query heads.
struct Shape {
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;

  bool operator==(const Shape&) const = default;
};

/// Immutable, cheap to copy and safe to share between threads.
class Plan {
 public:
  explicit Plan(std::shared_ptr<const detail::PlanData> data) : data_(std::move(data)) {}

  Shape shape() const;
  const detail::PlanData& data() const { return *data_; }

 private:
  std::shared_ptr<const detail::PlanData> data_;
};

using MaskOrPlan = std::variant<Mask, Plan>;

/// The plan owns all its data, and refuses any other shape.
Plan plan(const Mask& mask, const Shape& shape, const Runtime& runtime = {});

/// The shape with the fewest batch rows and heads that the mask's arrays allow.
Shape smallest_shape(const Mask& mask, std::int64_t queries, std::int64_t keys);

struct DenseMask {
  Shape shape;                        ///< Its batch and heads are 1 where those don't matter.
  std::vector<std::uint8_t> visible;  ///< 1 or 0 for each pair, row-major.
};

/// Only the runtime's `poll` is used.
DenseMask to_dense(const Plan& plan, const Runtime& runtime = {});

}  // namespace maskwise
