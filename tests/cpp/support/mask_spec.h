// Pairs a library mask with its meaning, which is worked out here pair by pair.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/array.h"

namespace maskwise::test {

/// Whether the pair at (batch, head, query, key) is visible.
using Rule = std::function<bool(const Axes&)>;

/// Names the sequence of a query or a key; a negative name stands for none.
using Labeller = std::function<Index(bool is_key, Index batch, Index token)>;

/// The key that a key descends from, or -1. The queries are the last keys.
using Parents = std::function<Index(Index batch, Index key)>;

/// A token's sequence, its position there, and how many tokens of its side the sequence has.
struct Place {
  Index sequence = 0;
  Index position = 0;
  Index length = 0;
};

using PlaceRule = std::function<bool(Index batch, const Place& query, const Place& key)>;

class MaskSpec {
 public:
  /// Shows everything.
  MaskSpec() = default;

  /// `arrays` are those that the mask views.
  static MaskSpec of_pairs(Mask mask, std::string text, Rule rule, std::vector<Array> arrays = {});
  static MaskSpec of_places(Mask mask, std::string text, PlaceRule rule,
                            std::vector<Array> arrays = {});
  static MaskSpec of_sequences(Mask mask, std::string text, Labeller labeller,
                               std::vector<Array> arrays = {});

  static MaskSpec of_tree(Mask mask, std::string text, Parents parents,
                          std::vector<Array> arrays = {});

  const Mask& mask() const { return mask_; }
  const std::string& text() const { return text_; }
  Rule rule(const Shape& shape) const { return bind(shape, {}); }

  MaskSpec operator&(const MaskSpec& other) const;
  MaskSpec operator|(const MaskSpec& other) const;
  MaskSpec operator~() const;

 private:
  /// What masks that are joined by & count positions in: a tree, or else their sequences.
  struct Scope {
    std::vector<Labeller> labellers;
    Parents parents;

    void narrow(const Scope& inner);
  };
  using Term = std::function<Rule(const Shape&, const Scope&)>;

  MaskSpec(Mask mask, std::string text, std::vector<Array> arrays = {});
  Rule bind(const Shape& shape, Scope scope) const;

  Mask mask_;
  std::string text_ = "everything";
  std::vector<Array> arrays_;
  Scope scope_;
  std::vector<Term> terms_;
};

MaskSpec window_spec(std::optional<Index> left, std::optional<Index> right, Align align);
MaskSpec causal_spec(Align align = Align::kTopLeft);
/// A float array may hold only 0 and -inf.
MaskSpec dense_spec(const Array& array);

}  // namespace maskwise::test
