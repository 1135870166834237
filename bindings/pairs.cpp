// Binds what maskwise/pairs.h reads from a plan, on NumPy arrays. A result's shape gives the size
// of its rows.
#include "pairs.h"

#include <maskwise/pairs.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include <stdexcept>

namespace maskwise::python {
namespace {

namespace nb = nanobind;

using Triple = std::array<std::int64_t, 3>;
using Keys = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Pairs = nb::ndarray<T, nb::ndim<4>, nb::c_contig, nb::device::cpu>;

template <class T>
detail::Rows rows_of(const Triple& first, const Keys& keys, const Pairs<T>& pairs) {
  if (pairs.shape(3) != keys.size()) throw std::invalid_argument("pairs: one column for each key.");
  const std::int64_t* shape = pairs.shape_ptr();
  return {first, {shape[0], shape[1], shape[2]}};
}

nb::tuple seen_keys(const Plan& plan, const Triple& first, const Triple& size) {
  detail::SeenKeys seen = detail::seen_keys(plan, {first, size});
  const nb::ndarray<nb::numpy, std::int64_t> keys(seen.keys.data(), {seen.keys.size()});
  return nb::make_tuple(nb::cast(keys, nb::rv_policy::copy), seen.plain, seen.has_blind_rows,
                        seen.distinct);
}

template <class T>
void write_addends(const Plan& plan, const Triple& first, const Keys& keys, const Pairs<T>& out) {
  detail::write_addends(plan, rows_of(first, keys, out), {keys.data(), keys.size()}, out.data());
}

void write_distances(const Plan& plan, const Triple& first, const Keys& keys,
                     const Pairs<std::int64_t>& out) {
  detail::write_distances(plan, rows_of(first, keys, out), {keys.data(), keys.size()}, out.data());
}

void write_kept(double dropout, std::uint64_t seed, const Triple& first, const Keys& keys,
                const Pairs<bool>& out) {
  detail::write_kept(dropout, seed, rows_of(first, keys, out), {keys.data(), keys.size()},
                     out.data());
}

}  // namespace

void bind_pairs(nb::module_& module) {
  const nb::arg any;
  const auto written = nb::arg().noconvert();  // A converted copy would take the result with it.
  module.def("takes_table", &detail::takes_table);
  module.def("seen_keys", &seen_keys);
  module.def("write_addends", &write_addends<float>, any, any, any, written);
  module.def("write_addends", &write_addends<double>, any, any, any, written);
  module.def("write_distances", &write_distances, any, any, any, written);
  module.def("write_kept", &write_kept, any, any, any, any, written);
}

}  // namespace maskwise::python
