// Draws mask expressions and arrays over the scores.
#pragma once

#include "support/mask_spec.h"

namespace maskwise::test {

DType random_float_type(Random& random);

/// An unfilled array that broadcasts to the scores.
Array random_score_array(Random& random, DType dtype, const Shape& shape);

/// An expression whose operators nest at most `depth` deep.
MaskSpec random_mask(Random& random, const Shape& shape, int depth);

/// A bool array that shows each pair with the given probability.
MaskSpec scattered_mask(Random& random, const Shape& shape, double density);

}  // namespace maskwise::test
