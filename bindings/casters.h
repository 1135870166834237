// Reads the tuples by which the Python package describes an array. It never passes users' objects.
#pragma once

#include <maskwise/view.h>
#include <nanobind/nanobind.h>

#include <cstdint>

namespace nanobind::detail {

/// (address, dtype + 256 * (1 + GPU), shape, strides in elements, owner)
template <class View>
struct ViewCaster {
  NB_TYPE_CASTER(View, const_name("Descriptor"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    PyObject* fields = source.ptr();
    if (!PyTuple_Check(fields) || PyTuple_Size(fields) != 5) return false;
    PyObject* shape = PyTuple_GetItem(fields, 2);
    PyObject* strides = PyTuple_GetItem(fields, 3);
    value.data = PyLong_AsVoidPtr(PyTuple_GetItem(fields, 0));
    const auto code = static_cast<int>(PyLong_AsLong(PyTuple_GetItem(fields, 1)));
    value.dtype = static_cast<maskwise::DType>(code % 256);
    value.device = (code / 256) - 1;
    value.rank =
        static_cast<int>(PyTuple_Size(shape));  // The library refuses one that is too high.
    for (int axis = 0; axis < value.rank && axis < maskwise::kMaxRank; ++axis) {
      value.shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
      value.strides[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides, axis));
    }
    return true;
  }
};

template <>
struct type_caster<maskwise::ConstView> : ViewCaster<maskwise::ConstView> {};

template <>
struct type_caster<maskwise::View> : ViewCaster<maskwise::View> {};

}  // namespace nanobind::detail
