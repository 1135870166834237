// Tells whether some dictionaries still hold the objects that they did. A fused model asks that of
// hundreds in each call, which in Python would take as long as a short text does.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace maskwise::python {

/// The caller keeps the dictionaries and their values alive.
class DictSnapshot {
 public:
  explicit DictSnapshot(const nanobind::list& dicts) {
    for (const nanobind::handle dict : dicts) {
      const auto checked = nanobind::cast<nanobind::dict>(dict);
      dicts_.emplace_back(dict.ptr(), checked.size());
      for (const auto [key, value] : checked) values_.push_back(value.ptr());
    }
  }

  bool is_current() const {
    PyObject* const* wanted = values_.data();
    for (const auto& [dict, size] : dicts_) {
      if (PyDict_Size(dict) != size) return false;
      PyObject* value = nullptr;
      for (Py_ssize_t place = 0, left = size; left > 0; --left) {
        if (PyDict_Next(dict, &place, nullptr, &value) == 0 || value != *wanted++) return false;
      }
    }
    return true;
  }

 private:
  std::vector<std::pair<PyObject*, Py_ssize_t>> dicts_;
  std::vector<PyObject*> values_;
};

}  // namespace maskwise::python
