// Binds maskwise/partition.h, name for name, on NumPy vectors.
#include "partition.h"

#include <maskwise/partition.h>
#include <nanobind/ndarray.h>

namespace maskwise::python {
namespace {

namespace nb = nanobind;

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Tokens = Vector<const std::int32_t>;

template <class T>
std::span<T> span_of(const Vector<T>& vector) {
  return {vector.data(), vector.size()};
}

}  // namespace

void bind_partition(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  const auto written = nb::arg().noconvert();  // A converted copy would take the result with it.
  module.def(
      "count_pairs",
      [](const Plan& plan, const Vector<std::int64_t>& pairs) {
        detail::count_pairs(plan, span_of(pairs));
      },
      nb::arg(), written, unlocked);
  module.def(
      "line_up",
      [](const Plan& plan, const Vector<std::int32_t>& order, const Vector<std::int64_t>& shared) {
        detail::line_up(plan, span_of(order), span_of(shared));
      },
      nb::arg(), written, written, unlocked);
  module.def(
      "mark_seen",
      [](const Plan& plan, const Tokens& queries, const Vector<bool>& seen) {
        detail::mark_seen(plan, span_of(queries), span_of(seen));
      },
      nb::arg(), nb::arg(), written, unlocked);
  module.def(
      "restricted",
      [](const Plan& plan, std::int64_t batch, std::int64_t heads, const Tokens& queries,
         const Tokens& keys) {
        return detail::restricted(plan, batch, heads, span_of(queries), span_of(keys));
      },
      unlocked);
  module.def("fingerprint", &detail::fingerprint, unlocked);
}

}  // namespace maskwise::python
