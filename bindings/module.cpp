// maskwise._core: the C++ interface, name for name. python/maskwise/_core.pyi gives its types.
#include <maskwise/maskwise.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "casters.h"
#include "torch_executor.h"

namespace maskwise::python {
namespace {

namespace nb = nanobind;

template <class T>
using Maybe = std::optional<T>;

// Tuples cross the boundary several times faster than bound classes are built.
using InputFields = std::tuple<ConstView, ConstView, ConstView, Maybe<ConstView>, Maybe<ConstView>>;
using OptionFields = std::tuple<int, Maybe<double>, Maybe<double>, double>;
using OutputFields = std::tuple<View, Maybe<View>, Maybe<View>>;
using UpstreamFields = std::tuple<ConstView, ConstView, ConstView, Maybe<ConstView>>;
using GradientFields = std::tuple<View, View, View, Maybe<View>, Maybe<View>>;
/// A count, and the address of torch_parallel_for. 0 stands for maskwise's own.
using Threads = std::pair<int, std::uintptr_t>;

template <class Struct, class Fields>
Struct from(const Fields& fields) {
  return std::apply([](const auto&... field) { return Struct{field...}; }, fields);
}

/// Calls `use(runtime)` without the GIL. The environment is read before, while no Python thread can
/// be changing it.
template <class Use>
auto with_runtime(Threads threads, const Use& use) {
  TorchExecutor executor(threads.second);
  Runtime runtime;
  if (threads.first > 0) runtime.threads = threads.first;
  if (threads.second != 0) runtime.executor = &executor;
  const nb::gil_scoped_release release;
  return use(runtime);
}

Options make_options(const OptionFields& fields, std::uint64_t seed, const Runtime& runtime) {
  const auto& [layout, scale, softcap, dropout] = fields;
  return {static_cast<Layout>(layout), scale, softcap, dropout, seed, runtime};
}

void bind_masks(nb::module_& module) {
  nb::class_<Mask>(module, "Mask")
      .def(nb::init<>())
      .def("__and__", [](const Mask& a, const Mask& b) { return a & b; })
      .def("__or__", [](const Mask& a, const Mask& b) { return a | b; })
      .def("__invert__", [](const Mask& a) { return ~a; });
  const auto maybe = nb::arg().none();
  module.def(
      "window",
      [](Maybe<std::int64_t> left, Maybe<std::int64_t> right, bool bottom_right) {
        return window(left, right, bottom_right ? Align::kBottomRight : Align::kTopLeft);
      },
      maybe, maybe, nb::arg());
  module.def("prefix", [](const ConstView& lengths) { return prefix(lengths); });
  module.def(
      "padding",
      [](const ConstView& keys, const Maybe<ConstView>& queries) { return padding(keys, queries); },
      nb::arg(), maybe);
  module.def(
      "documents",
      [](const ConstView& ids, const Maybe<ConstView>& key_ids) { return documents(ids, key_ids); },
      nb::arg(), maybe);
  module.def(
      "ragged",
      [](const ConstView& offsets, const Maybe<ConstView>& key_offsets,
         const Maybe<ConstView>& lengths, const Maybe<ConstView>& key_lengths) {
        return ragged(offsets, key_offsets, lengths, key_lengths);
      },
      nb::arg(), maybe, maybe, maybe);
  module.def("dense", &dense);

  nb::class_<Plan>(module, "Plan");  // NOLINT(bugprone-unused-raii): constructing it registers it.
  module.def("plan",
             [](const Mask& mask,
                const std::tuple<std::int64_t, std::int64_t, std::int64_t, std::int64_t>& shape,
                Threads threads) {
               return with_runtime(threads, [&](const Runtime& runtime) {
                 return plan(mask, from<Shape>(shape), runtime);
               });
             });
}

void bind_attention(nb::module_& module) {
  module.def("forward",
             [](const InputFields& inputs, const MaskOrPlan& mask, const OptionFields& options,
                std::uint64_t seed, Threads threads, const OutputFields& outputs) {
               return with_runtime(threads, [&](const Runtime& runtime) {
                 return forward(from<Inputs>(inputs), mask, make_options(options, seed, runtime),
                                from<Outputs>(outputs));
               });
             });
  module.def("backward", [](const InputFields& inputs, const MaskOrPlan& mask,
                            const OptionFields& options, std::uint64_t seed, Threads threads,
                            const UpstreamFields& upstream, const GradientFields& gradients) {
    with_runtime(threads, [&](const Runtime& runtime) {
      backward(from<Inputs>(inputs), mask, make_options(options, seed, runtime),
               from<Upstream>(upstream), from<Gradients>(gradients));
    });
  });
  module.def("explain", [](const InputFields& inputs, const MaskOrPlan& mask,
                           const OptionFields& options, Threads threads) {
    return with_runtime(threads, [&](const Runtime& runtime) {
      return explain(from<Inputs>(inputs), mask, make_options(options, 0, runtime));
    });
  });
  nb::class_<Explanation>(module, "Explanation")
      .def_ro("kernel", &Explanation::kernel)
      .def_ro("visible", &Explanation::visible)
      .def_ro("computed", &Explanation::computed);
}

void bind_machine(nb::module_& module) {
  module.def("instruction_set", [] { return name(default_instruction_set()); });
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const InstructionSet set : available_instruction_sets()) names.push_back(name(set));
    return names;
  });
  module.def("default_threads", &default_threads);
  module.def("measure_fma_peak",
             [](Threads threads) { return with_runtime(threads, measure_fma_peak); });
}

}  // namespace
}  // namespace maskwise::python

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // Autograd graphs may hold plans until the process ends.
  maskwise::python::bind_masks(module);
  maskwise::python::bind_attention(module);
  maskwise::python::bind_machine(module);
}
