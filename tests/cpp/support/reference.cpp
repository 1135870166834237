// Attention and its gradients one row at a time, with hidden pairs left out.
//
// Each term of a sum may be off by a share of its size: one rounding to the call's dtype on the way
// in and one on the way out, and what a few roundings of a score become under exp.
#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <sstream>

#include "support/qemu.h"
#include "support/short_floats.h"

namespace maskwise::test {
namespace {

constexpr double kHidingDepth = 8192;

double roundoff(DType dtype) {
  if (dtype == DType::kBFloat16) return 0x1p-8;
  if (dtype == DType::kFloat16) return 0x1p-11;
  return dtype == DType::kFloat32 ? 0x1p-24 : 0x1p-53;
}

/// An array's rows, converted once.
class Table {
 public:
  explicit Table(const Array& array) : shape_(array.shape()), values_(array.values()) {}

  std::span<const double> operator[](const Axes& row) const {
    return std::span(values_).subspan(flatten(row, shape_), shape_[3]);
  }

 private:
  Axes shape_;
  std::vector<double> values_;
};

/// A sum, and the sum of its terms' absolute values.
struct Sized {
  double value = 0;
  double size = 0;
};

Sized dot(std::span<const double> a, std::span<const double> b, double factor) {
  Sized sum;
  for (std::size_t index = 0; index < a.size(); ++index) {
    const double term = a[index] * b[index] * factor;
    sum.value += term;
    sum.size += std::abs(term);
  }
  return sum;
}

void add_scaled(Bounded* sums, Bounded factor, std::span<const double> row) {
  for (const double value : row) {
    sums->value += factor.value * value;
    sums->error += factor.error * std::abs(value);
    ++sums;
  }
}

std::string first_mistake(const char* name, const Array& array, const Expected& expected,
                          double underflow) {
  std::ostringstream text;
  text.precision(10);
  if (!array.gaps_are_untouched()) text << name << " was written between its elements\n";
  bool found = false;
  for_each_position(expected.shape, [&](const Axes& at) {
    const auto [value, error] = expected.numbers[flatten(at, expected.shape)];
    const double actual = array.get(at);
    const double allowed = error > 0 ? error + underflow : 0;
    if (found || actual == value || std::abs(actual - value) <= allowed) return;
    found = true;
    text << name << "[" << at[0] << ", " << at[1] << ", " << at[2] << ", " << at[3] << "] is "
         << actual << "; expected " << value << " within " << allowed << "\n";
  });
  return text.str();
}

}  // namespace

class Reference::Rows {
 public:
  Rows(const Call& call, Reference& sums) : call_(call), sums_(sums) {}

  void add(const Axes& row) {
    std::vector<Pair> pairs = score(row);
    const double sink = call_.sinks ? call_.sinks->get({0, 0, 0, row[1]}) : -kInfinity;
    if (pairs.empty()) {
      *sums_.lse_.at(row) = {.value = -kInfinity};
      return;
    }
    double top = sink;
    double largest = 0;
    for (const Pair& pair : pairs) {
      top = std::max(top, pair.score.value);
      largest = std::max(largest, pair.score.size);
    }
    double total = std::exp(sink - top);
    for (const Pair& pair : pairs) total += std::exp(pair.score.value - top);
    for (Pair& pair : pairs) pair.weight = std::exp(pair.score.value - top) / total;

    const double score_error = 8 * roundoff(call_.sum_type()) * (4 + largest);
    *sums_.lse_.at(row) = {.value = top + std::log(total), .error = score_error};
    // TF32 has float16's digits. Its tests give it inputs that it holds exactly.
    const auto& gpu = call_.options.runtime.gpu;
    const DType factors = gpu && gpu->tf32 ? DType::kFloat16 : call_.q.dtype();
    add_terms(row, pairs, std::exp(sink - top) / total, score_error + (2 * roundoff(factors)));
  }

 private:
  struct Pair {
    Axes position{};
    Axes key{};
    Sized score{};
    double slope = 1;  // Of the softcap.
    double kept = 1;
    double weight = 0;
    Sized weight_gradient{};
  };

  std::vector<Pair> score(const Axes& row) const {
    const Index key_head = row[1] / (call_.shape.heads / call_.k.shape()[1]);
    std::vector<Pair> pairs;
    for (Index key = 0; key < call_.shape.keys; ++key) {
      Pair pair{.position = {row[0], row[1], row[2], key}, .key = {row[0], key_head, key, 0}};
      const Index number = flatten(pair.position, axes_of(call_.shape));
      if (offsets_[number] == -kInfinity) continue;
      pair.score = dot(q_[row], k_[pair.key], scale_);
      if (const auto cap = call_.options.softcap) {
        const double squashed = std::tanh(pair.score.value / *cap);
        pair.score.value = *cap * squashed;
        pair.slope = 1 - (squashed * squashed);
      }
      pair.score.value += offsets_[number];
      pair.score.size += std::abs(offsets_[number]);
      pair.kept = kept_[number];
      pair.weight_gradient = dot(out_gradient_[row], v_[pair.key], pair.kept);
      pairs.push_back(pair);
    }
    return pairs;
  }

  void add_terms(const Axes& row, const std::vector<Pair>& pairs, double sink_weight,
                 double share) {
    Sized shift;  // What the softmax takes from each weight's gradient.
    if (call_.lse_gradient) shift.value = -call_.lse_gradient->get(row);
    shift.size = std::abs(shift.value);
    for (const Pair& pair : pairs) {
      shift.value += pair.weight * pair.weight_gradient.value;
      shift.size += pair.weight * pair.weight_gradient.size;
    }
    const auto score_gradient = [&](double weight, Sized own) {
      return Bounded{.value = weight * (own.value - shift.value),
                     .error = share * weight * (own.size + shift.size)};
    };
    constexpr std::array kOne = {1.0};
    if (call_.sinks) {
      add_scaled(sums_.sinks_gradient_.at({0, 0, 0, row[1]}), score_gradient(sink_weight, {}),
                 kOne);
    }
    for (const Pair& pair : pairs) {
      const Bounded weight{.value = pair.weight * pair.kept,
                           .error = share * pair.weight * pair.kept};
      add_scaled(sums_.out_.at(row), weight, v_[pair.key]);
      add_scaled(sums_.v_gradient_.at(pair.key), weight, out_gradient_[row]);
      Bounded gradient = score_gradient(pair.weight, pair.weight_gradient);
      if (call_.bias) add_scaled(sums_.bias_gradient_.at(pair.position), gradient, kOne);
      gradient.value *= pair.slope * scale_;
      gradient.error *= std::abs(scale_);
      add_scaled(sums_.q_gradient_.at(row), gradient, k_[pair.key]);
      add_scaled(sums_.k_gradient_.at(pair.key), gradient, q_[row]);
    }
  }

  const Call& call_;
  Reference& sums_;
  Table q_{call_.q};
  Table k_{call_.k};
  Table v_{call_.v};
  Table out_gradient_{call_.out_gradient};
  std::vector<double> offsets_ = score_offsets(call_);
  std::vector<double> kept_ = dropout_factors(call_.shape, call_.options);
  double scale_ = call_.options.scale.value_or(1 / std::sqrt(call_.q.shape()[3]));
};

Reference::Reference(const Call& call, const Results& like)
    : out_(like.out),
      lse_(like.lse),
      q_gradient_(like.q_gradient),
      k_gradient_(like.k_gradient),
      v_gradient_(like.v_gradient),
      bias_gradient_(like.bias_gradient),
      sinks_gradient_(like.sinks_gradient) {
  Rows rows(call, *this);
  for_each_position(lse_.shape, [&](const Axes& row) { rows.add(row); });
}

std::string Reference::mistakes(const Results& results) const {
  // float16 is coarse near zero, and the output that backward reads has been through it.
  const double underflow =
      results.out.dtype() == DType::kFloat16 ? 0x1p-18 + flushed_float16() : 1e-30;
  return first_mistake("out", results.out, out_, underflow) +
         first_mistake("lse", results.lse, lse_, underflow) +
         first_mistake("q's gradient", results.q_gradient, q_gradient_, underflow) +
         first_mistake("k's gradient", results.k_gradient, k_gradient_, underflow) +
         first_mistake("v's gradient", results.v_gradient, v_gradient_, underflow) +
         first_mistake("bias's gradient", results.bias_gradient, bias_gradient_, underflow) +
         first_mistake("sinks' gradient", results.sinks_gradient, sinks_gradient_, underflow);
}

std::vector<double> score_offsets(const Call& call) {
  const Rule is_visible = call.spec.rule(call.shape);
  std::vector<double> offsets;
  for_each_position(axes_of(call.shape), [&](const Axes& pair) {
    double offset = is_visible(pair) ? 0 : -kInfinity;
    if (call.float_mask) offset += call.float_mask->get(pair);
    if (call.bias) offset += call.bias->get(pair);
    offsets.push_back(offset);
  });
  for (Index start = 0; start < std::ssize(offsets); start += call.shape.keys) {
    const auto row = std::span(offsets).subspan(start, call.shape.keys);
    const double floor = std::ranges::max(row) - kHidingDepth;
    std::ranges::replace_if(row, [&](double offset) { return offset <= floor; }, -kInfinity);
  }
  return offsets;
}

std::vector<double> dropout_factors(const Shape& shape, const Options& options) {
  std::vector<double> factors(count(axes_of(shape)), 1);
  if (options.dropout == 0) return factors;
  Array zeros(DType::kFloat32, {shape.batch, shape.heads, shape.queries, 1});
  Array keys(DType::kFloat32, {1, 1, shape.keys, 1});
  Array identity(DType::kFloat32, {1, 1, shape.keys, shape.keys});
  zeros.fill([](const Axes&) { return 0; });
  keys.fill([](const Axes&) { return 0; });
  identity.fill([](const Axes& at) { return at[2] == at[3]; });
  const Array weights(DType::kFloat32, axes_of(shape));
  forward({.q = zeros.view(), .k = keys.view(), .v = identity.view()}, Mask(),
          {.dropout = options.dropout, .seed = options.seed}, {.out = weights.view()});
  std::ranges::transform(weights.values(), factors.begin(),
                         [&](double weight) { return weight > 0 ? 1 / (1 - options.dropout) : 0; });
  return factors;
}

}  // namespace maskwise::test
