// maskwise._core: the C++ interface, name for name. python/maskwise/_core.pyi gives its types.
#include <maskwise/maskwise.h>
#include <maskwise/pairs.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "casters.h"
#include "encoder.h"
#include "leaves.h"
#include "pairs.h"
#include "partition.h"
#include "runtime.h"
#include "xla.h"

namespace maskwise::python {
namespace {

namespace nb = nanobind;

template <class T>
using Maybe = std::optional<T>;

// Tuples cross the boundary several times faster than bound classes are built.
using InputFields = std::tuple<ConstView, ConstView, ConstView, Maybe<ConstView>, Maybe<ConstView>>;
using OutputFields = std::tuple<View, Maybe<View>, Maybe<View>>;
using UpstreamFields = std::tuple<ConstView, ConstView, ConstView, Maybe<ConstView>>;
using GradientFields = std::tuple<View, View, View, Maybe<View>, Maybe<View>>;
using Seed = std::variant<std::uint64_t, ConstView>;
using ShapeFields = std::tuple<std::int64_t, std::int64_t, std::int64_t, std::int64_t>;

template <class Struct, class Fields>
Struct from(const Fields& fields) {
  return std::apply([](const auto&... field) { return Struct{field...}; }, fields);
}

/// Python's Options. nanobind would copy a named tuple before reading it.
struct OptionFields {
  explicit OptionFields(const nb::tuple& named)
      : layout(static_cast<Layout>(nb::cast<int>(named[0]))),
        scale(nb::cast<Maybe<double>>(named[1])),
        softcap(nb::cast<Maybe<double>>(named[2])),
        dropout(nb::cast<double>(named[3])) {}

  Layout layout;
  Maybe<double> scale;
  Maybe<double> softcap;
  double dropout;
};

Options make_options(const OptionFields& fields, const Seed& seed, const Runtime& runtime) {
  Options options{fields.layout, fields.scale, fields.softcap, fields.dropout, 0, runtime};
  if (const auto* number = std::get_if<std::uint64_t>(&seed)) {
    options.seed = *number;
  } else {
    options.seed_array = std::get<ConstView>(seed);
  }
  return options;
}

ShapeFields fields_of(const Shape& shape) {
  return {shape.batch, shape.heads, shape.queries, shape.keys};
}

/// A NumPy array that takes a vector over.
template <class Element, class Stored>
nb::object to_numpy(std::vector<Stored> elements, std::initializer_list<std::int64_t> shape) {
  static_assert(sizeof(Element) == sizeof(Stored));
  using Vector = std::vector<Stored>;
  auto* held = new Vector(std::move(elements));
  const nb::capsule owner(held, [](void* vector) noexcept { delete static_cast<Vector*>(vector); });
  const std::vector<std::size_t> sizes(shape.begin(), shape.end());
  return nb::ndarray<nb::numpy, Element>(held->data(), sizes.size(), sizes.data(), owner).cast();
}

/// `answer(first, size)` returns a descriptor, and so does `answer_list(indices)`, which gets an
/// array for each axis.
Mask python_predicate(const nb::callable& answer, const nb::callable& answer_list) {
  const auto for_region = [answer](const Region& region, const RegionReader& read) {
    const nb::gil_scoped_acquire acquire;
    const nb::object descriptor = answer(region.first, region.size);
    read(nb::cast<ConstView>(descriptor));
  };
  return predicate_by_region(for_region,
                             [answer_list](const PairList& pairs, const RegionReader& read) {
                               const nb::gil_scoped_acquire acquire;
                               nb::list indices;
                               for (const auto& axis : pairs) {
                                 indices.append(to_numpy<std::int64_t>(axis, {std::ssize(axis)}));
                               }
                               const nb::object descriptor = answer_list(indices);
                               read(nb::cast<ConstView>(descriptor));
                             });
}

/// A node is a name, numbers and a count of arrays. A predicate's array is its finished Mask.
Mask make_mask(const nb::tuple& nodes, const nb::list& arrays) {
  MaskBuilder builder;
  std::size_t taken = 0;
  for (const nb::handle each : nodes) {
    const auto node = nb::borrow<nb::tuple>(each);
    const auto name = nb::cast<std::string_view>(node[0]);
    if (builder.join(name)) continue;
    LeafArrays own(nb::cast<std::size_t>(node[2]));
    if (own.size() > arrays.size() - taken)
      throw std::invalid_argument("mask: an array is missing.");
    if (own.size() == 1 && nb::isinstance<Mask>(arrays[taken])) {
      builder.push(nb::cast<Mask>(arrays[taken++]));
      continue;
    }
    for (auto& array : own) array = nb::cast<Maybe<ConstView>>(arrays[taken++]);
    builder.push(leaf_kind(name).make(nb::cast<LeafNumbers>(node[1]), own));
  }
  return builder.result();
}

void bind_masks(nb::module_& module) {
  nb::class_<Mask>(module, "Mask").def(nb::init<>());
  module.def("mask", &make_mask);
  module.def("predicate", &python_predicate);
}

void bind_plans(nb::module_& module) {
  nb::class_<Plan>(module, "Plan").def("to_dense", [](const Plan& plan) {
    DenseMask dense = with_runtime(Threads{}, std::bind_front(to_dense, plan));
    const auto [batch, heads, queries, keys] = dense.shape;
    return to_numpy<bool>(std::move(dense.visible), {batch, heads, queries, keys});
  });
  module.def("plan", [](const Mask& mask, const ShapeFields& shape, const Processor& processor) {
    return with_runtime(
        processor, [&](const Runtime& runtime) { return plan(mask, from<Shape>(shape), runtime); });
  });
  module.def("smallest_shape", [](const Mask& mask, std::int64_t queries, std::int64_t keys) {
    return fields_of(smallest_shape(mask, queries, keys));
  });
}

void bind_attention(nb::module_& module) {
  module.def("check",
             [](const InputFields& inputs, const nb::tuple& named, const MaskOrPlan& mask) {
               const OptionFields options(named);
               const auto arguments = from<Inputs>(inputs);
               Runtime runtime;
               if (arguments.q.device != kHost) runtime.gpu = Gpu{.device = arguments.q.device};
               check(arguments, make_options(options, {}, runtime), mask);
             });
  module.def("forward",
             [](const InputFields& inputs, const MaskOrPlan& mask, const nb::tuple& named,
                const Seed& seed, const Processor& processor, const OutputFields& outputs) {
               const OptionFields options(named);
               Plan plan = with_runtime(processor, [&](const Runtime& runtime) {
                 return forward(from<Inputs>(inputs), mask, make_options(options, seed, runtime),
                                from<Outputs>(outputs));
               });
               // Only a backward pass wants the plan, and it needs the statistics too.
               return std::get<2>(outputs) ? Maybe<Plan>(std::move(plan)) : std::nullopt;
             });
  module.def("backward", [](const InputFields& inputs, const MaskOrPlan& mask,
                            const nb::tuple& named, const Seed& seed, const Processor& processor,
                            const UpstreamFields& upstream, const GradientFields& gradients) {
    const OptionFields options(named);
    with_runtime(processor, [&](const Runtime& runtime) {
      backward(from<Inputs>(inputs), mask, make_options(options, seed, runtime),
               from<Upstream>(upstream), from<Gradients>(gradients));
    });
  });
  module.def("host_plan", [](const InputFields& inputs, const MaskOrPlan& mask,
                             const nb::tuple& named, const Processor& processor) {
    const OptionFields options(named);
    return with_runtime(processor, [&](const Runtime& runtime) {
      return detail::host_plan(from<Inputs>(inputs), mask, make_options(options, {}, runtime));
    });
  });
}

void bind_explain(nb::module_& module) {
  module.def("explain", [](const InputFields& inputs, const MaskOrPlan& mask,
                           const nb::tuple& named, const Processor& processor) {
    const OptionFields options(named);
    Explanation found = with_runtime(processor, [&](const Runtime& runtime) {
      return explain(from<Inputs>(inputs), mask, make_options(options, {}, runtime));
    });
    nb::list pictures;
    for (auto& [batch, head, rows, columns, treatment, visible] : found.pictures) {
      pictures.append(nb::make_tuple(batch, head,
                                     to_numpy<std::uint8_t>(std::move(treatment), {rows, columns}),
                                     to_numpy<std::uint8_t>(std::move(visible), {rows, columns})));
    }
    return nb::make_tuple(found.kernel, found.visible, found.computed, found.description,
                          fields_of(found.shape), pictures);
  });
}

void bind_machine(nb::module_& module) {
  module.def("instruction_set", [] { return name(default_instruction_set()); });
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const InstructionSet set : available_instruction_sets()) names.push_back(name(set));
    return names;
  });
  module.def("cuda_architectures", &cuda_architectures);
  module.def("cuda_versions", [] {
    const CudaVersions versions = cuda_versions();
    return std::tuple(versions.toolkit, versions.driver, versions.gpus);
  });
  module.def("gpu_obstacle", [](int device) {
    const nb::gil_scoped_release release;
    return gpu_obstacle({.device = device});
  });
  module.def("gpu_obstacle", [](const GpuFields& gpu) {
    return with_runtime(Processor(gpu), [](const Runtime& runtime) {
      return gpu_obstacle(runtime.gpu.value_or(Gpu{}));
    });
  });
  module.def("default_threads", &default_threads);
  module.def("measure_fma_peak",
             [](Threads threads) { return with_runtime(threads, measure_fma_peak); });
}

}  // namespace
}  // namespace maskwise::python

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // Autograd graphs may hold plans until the process ends.
  const nanobind::object thread = nanobind::module_::import_("threading").attr("main_thread")();
  maskwise::python::main_thread = nanobind::cast<unsigned long>(thread.attr("ident"));
  maskwise::python::bind_masks(module);
  maskwise::python::bind_plans(module);
  maskwise::python::bind_pairs(module);
  maskwise::python::bind_partition(module);
  maskwise::python::bind_attention(module);
  maskwise::python::bind_explain(module);
  maskwise::python::bind_encoder(module);
  maskwise::python::bind_machine(module);
#ifdef MASKWISE_XLA
  maskwise::python::bind_xla(module);
#endif
}
