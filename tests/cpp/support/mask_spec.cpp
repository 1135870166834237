// Counts positions inside sequences, and joins rules by &, | and ~.
#include "support/mask_spec.h"

#include <algorithm>
#include <map>
#include <utility>

namespace maskwise::test {
namespace {

/// The places of all queries and keys, by batch row and token.
struct Places {
  std::vector<std::vector<Place>> queries;
  std::vector<std::vector<Place>> keys;
};

/// Tokens share a sequence when all their labels agree.
Places find_places(const Shape& shape, const std::vector<Labeller>& labellers) {
  std::map<std::vector<Index>, Index> sequences;
  const auto place_row = [&](bool is_key, Index batch) {
    std::vector<Place> places;
    std::map<Index, Index> lengths;
    for (Index token = 0; token < (is_key ? shape.keys : shape.queries); ++token) {
      std::vector<Index> labels(labellers.size());
      std::ranges::transform(labellers, labels.begin(),
                             [&](const Labeller& label) { return label(is_key, batch, token); });
      const bool is_left_out = std::ranges::any_of(labels, [](Index label) { return label < 0; });
      const Index sequence =
          is_left_out ? -1 : sequences.try_emplace(labels, std::ssize(sequences)).first->second;
      places.push_back({.sequence = sequence, .position = lengths[sequence]++});
    }
    for (Place& place : places) place.length = lengths[place.sequence];
    return places;
  };
  Places places;
  for (Index batch = 0; batch < shape.batch; ++batch) {
    places.queries.push_back(place_row(false, batch));
    places.keys.push_back(place_row(true, batch));
  }
  return places;
}

/// Neither side is longer than the other, so no alignment moves a depth.
Places find_depths(const Shape& shape, const Parents& parents) {
  Places places;
  for (Index batch = 0; batch < shape.batch; ++batch) {
    std::vector<Place>& keys = places.keys.emplace_back();
    for (Index key = 0; key < shape.keys; ++key) {
      const Index parent = parents(batch, key);
      keys.push_back({.position = parent < 0 ? 0 : keys[parent].position + 1});
    }
    places.queries.emplace_back(keys.end() - shape.queries, keys.end());
  }
  return places;
}

Rule bind_places(const PlaceRule& rule, Places found) {
  return [rule, places = std::move(found)](const Axes& pair) {
    return rule(pair[0], places.queries[pair[0]][pair[2]], places.keys[pair[0]][pair[3]]);
  };
}

bool same_sequence(Index /*batch*/, const Place& query, const Place& key) {
  return query.sequence >= 0 && query.sequence == key.sequence;
}

template <class T>
void append(std::vector<T>& list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

const char* align_text(Align align) { return align == Align::kTopLeft ? "top" : "bottom"; }

Index diagonal(Align align, const Place& query, const Place& key) {
  return query.position + (align == Align::kBottomRight ? key.length - query.length : 0);
}

}  // namespace

MaskSpec::MaskSpec(Mask mask, std::string text, std::vector<Array> arrays)
    : mask_(std::move(mask)), text_(std::move(text)), arrays_(std::move(arrays)) {}

MaskSpec MaskSpec::of_pairs(Mask mask, std::string text, Rule rule, std::vector<Array> arrays) {
  MaskSpec spec(std::move(mask), std::move(text), std::move(arrays));
  spec.terms_.emplace_back([rule = std::move(rule)](const Shape&, const Scope&) { return rule; });
  return spec;
}

MaskSpec MaskSpec::of_places(Mask mask, std::string text, PlaceRule rule,
                             std::vector<Array> arrays) {
  MaskSpec spec(std::move(mask), std::move(text), std::move(arrays));
  spec.terms_.emplace_back([rule = std::move(rule)](const Shape& shape, const Scope& outer) {
    return bind_places(rule, outer.parents ? find_depths(shape, outer.parents)
                                           : find_places(shape, outer.labellers));
  });
  return spec;
}

MaskSpec MaskSpec::of_sequences(Mask mask, std::string text, Labeller labeller,
                                std::vector<Array> arrays) {
  MaskSpec spec(std::move(mask), std::move(text), std::move(arrays));
  spec.scope_.labellers.push_back(std::move(labeller));
  return spec;
}

MaskSpec MaskSpec::of_tree(Mask mask, std::string text, Parents parents,
                           std::vector<Array> arrays) {
  MaskSpec spec(std::move(mask), std::move(text), std::move(arrays));
  spec.scope_.parents = parents;
  spec.terms_.emplace_back([parents = std::move(parents)](const Shape& shape, const Scope&) {
    std::vector<bool> shown(shape.batch * shape.queries * shape.keys);
    for (Index row = 0; row < shape.batch * shape.queries; ++row) {
      const Index own = shape.keys - shape.queries + (row % shape.queries);
      for (Index key = own; key >= 0; key = parents(row / shape.queries, key)) {
        shown[(row * shape.keys) + key] = true;
      }
    }
    return [shape, shown](const Axes& pair) -> bool {
      return shown[(((pair[0] * shape.queries) + pair[2]) * shape.keys) + pair[3]];
    };
  });
  return spec;
}

void MaskSpec::Scope::narrow(const Scope& inner) {
  append(labellers, inner.labellers);
  if (inner.parents) parents = inner.parents;
}

Rule MaskSpec::bind(const Shape& shape, Scope scope) const {
  scope.narrow(scope_);
  std::vector<Rule> rules = {bind_places(same_sequence, find_places(shape, scope.labellers))};
  for (const Term& term : terms_) rules.push_back(term(shape, scope));
  return [rules = std::move(rules)](const Axes& pair) {
    return std::ranges::all_of(rules, [&](const Rule& rule) { return rule(pair); });
  };
}

MaskSpec MaskSpec::operator&(const MaskSpec& other) const {
  MaskSpec both = *this;
  both.mask_ = mask_ & other.mask_;
  both.text_ = "(" + text_ + " & " + other.text_ + ")";
  append(both.arrays_, other.arrays_);
  both.scope_.narrow(other.scope_);
  append(both.terms_, other.terms_);
  return both;
}

MaskSpec MaskSpec::operator|(const MaskSpec& other) const {
  MaskSpec either(mask_ | other.mask_, "(" + text_ + " | " + other.text_ + ")");
  either.terms_.emplace_back([self = *this, other](const Shape& shape, const Scope& outer) {
    return [first = self.bind(shape, outer), second = other.bind(shape, outer)](const Axes& pair) {
      return first(pair) || second(pair);
    };
  });
  return either;
}

MaskSpec MaskSpec::operator~() const {
  MaskSpec negation(~mask_, "~" + text_);
  negation.terms_.emplace_back([self = *this](const Shape& shape, const Scope& outer) {
    return std::not_fn(self.bind(shape, outer));
  });
  return negation;
}

MaskSpec window_spec(std::optional<Index> left, std::optional<Index> right, Align align) {
  const std::string text = "window(" + std::to_string(left.value_or(-1)) + ", " +
                           std::to_string(right.value_or(-1)) + ", " + align_text(align) + ")";
  return MaskSpec::of_places(window(left, right, align), text,
                             [=](Index, const Place& query, const Place& key) {
                               const Index ahead = key.position - diagonal(align, query, key);
                               return (!left || -ahead <= *left) && (!right || ahead <= *right);
                             });
}

MaskSpec causal_spec(Align align) {
  return MaskSpec::of_places(causal(align), std::string("causal(") + align_text(align) + ")",
                             [=](Index, const Place& query, const Place& key) {
                               return key.position <= diagonal(align, query, key);
                             });
}

MaskSpec dense_spec(const Array& array) {
  const bool is_float = array.dtype() >= DType::kFloat16;
  return MaskSpec::of_pairs(dense(array.short_view()), is_float ? "dense(floats)" : "dense",
                            [=](const Axes& pair) { return (array.get(pair) == 0) == is_float; });
}

}  // namespace maskwise::test
