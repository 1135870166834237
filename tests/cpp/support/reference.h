// The right answer to a call in plain float64, with a bound on the rounding error of each number.
#pragma once

#include <string>
#include <vector>

#include "support/call.h"

namespace maskwise::test {

/// For each pair in row-major order, what masks and bias add to its score: -inf if it is hidden.
std::vector<double> score_offsets(const Call& call);

/// A sum, and the error that its terms may bring with them.
struct Bounded {
  double value = 0;
  double error = 0;
};

struct Expected {
  explicit Expected(const Array& like) : shape(like.shape()), numbers(count(shape)) {}

  Bounded* at(const Axes& position) { return numbers.data() + flatten(position, shape); }

  Axes shape;
  std::vector<Bounded> numbers;
};

class Reference {
 public:
  explicit Reference(const Call& call) : Reference(call, Results(call)) {}

  /// Describes the first wrong number of each array; empty if there is none.
  std::string mistakes(const Results& results) const;

 private:
  class Rows;

  Reference(const Call& call, const Results& like);

  Expected out_;
  Expected lse_;
  Expected q_gradient_;
  Expected k_gradient_;
  Expected v_gradient_;
  Expected bias_gradient_;
  Expected sinks_gradient_;
};

/// 1 / (1 - dropout) for the pairs that the call keeps and 0 for the others. It is read from a call
/// that shares only the seed, the probability and the shape, and whose values are the identity.
std::vector<double> dropout_factors(const Shape& shape, const Options& options);

}  // namespace maskwise::test
