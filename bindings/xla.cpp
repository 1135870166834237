// Both passes as XLA FFI handlers. The CUDA ones differ from the CPU's only in their Runtime.
//
// Operands: q, k, v, bias, sinks, seed, dropout's batch and head ids, the mask's arrays, and for
// backward those of Upstream. Results: those of Outputs, or of Gradients. The attributes `given`
// and `wanted` say which of them are there.
#include "xla.h"

#include <maskwise/maskwise.h>

#include <new>

#include "xla_buffers.h"
#include "xla_executor.h"
#include "xla_mask.h"

namespace maskwise::python {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

enum class Pass : std::uint8_t { kForward, kBackward };

/// Reads the environment once, on import. Handlers run while Python may be changing it.
const Runtime& base_runtime() {
  static const Runtime kRuntime{.clamps_indices = true};
  return kRuntime;
}

template <class T>
T checked(ffi::ErrorOr<T> result) {
  if (result.has_error()) throw std::invalid_argument(result.error().message());
  return *result;
}

template <class T>
std::span<const T> list(const ffi::Dictionary& attributes, std::string_view name) {
  const auto values = checked(attributes.get<ffi::Span<const T>>(name));
  return {values.begin(), values.size()};
}

std::optional<double> optional_number(const ffi::Dictionary& attributes, std::string_view name) {
  const std::span<const double> values = list<double>(attributes, name);
  return values.empty() ? std::nullopt : std::optional(values[0]);
}

/// Puts the buffers that `get(index)` gives in the places that are flagged.
template <class Get>
Buffers spread(std::span<const std::uint8_t> flags, const Get& get) {
  Buffers buffers;
  std::size_t index = 0;
  for (const std::uint8_t flag : flags) {
    buffers.push_back(flag != 0 ? std::optional(get(index++)) : std::nullopt);
  }
  return buffers;
}

void run_sample(Pass pass, const ffi::Dictionary& attributes, const Runtime& runtime,
                BufferReader operands, BufferReader results) {
  const Inputs inputs{operands.next(), operands.next(), operands.next(), operands.next_optional(),
                      operands.next_optional()};
  Options options{.layout = static_cast<Layout>(checked(attributes.get<std::int32_t>("layout"))),
                  .scale = optional_number(attributes, "scale"),
                  .softcap = optional_number(attributes, "softcap"),
                  .dropout = checked(attributes.get<double>("dropout")),
                  .runtime = runtime,
                  .seed_array = operands.next_optional(),
                  .dropout_batch_ids = operands.next_optional(),
                  .dropout_head_ids = operands.next_optional()};
  // Programs that the first release exported don't say.
  if (options.runtime.gpu && attributes.contains("tf32"))
    options.runtime.gpu->tf32 = checked(attributes.get<bool>("tf32"));
  const Mask mask = read_mask(checked(attributes.get<std::string_view>("steps")),
                              list<std::int64_t>(attributes, "numbers"), operands);
  if (pass == Pass::kForward) {
    forward(inputs, mask, options, {results.next(), results.next_optional(), results.next()});
    return;
  }
  backward(inputs, mask, options,
           {operands.next(), operands.next(), operands.next(), operands.next_optional()},
           {results.next(), results.next(), results.next(), results.next_optional(),
            results.next_optional()});
}

ffi::Error run(Pass pass, const Runtime& runtime, const ffi::RemainingArgs& arguments,
               const ffi::RemainingRets& returns, const ffi::Dictionary& attributes) try {
  const Buffers operands = spread(list<std::uint8_t>(attributes, "given"), [&](std::size_t index) {
    return checked(arguments.get<ffi::AnyBuffer>(index));
  });
  const auto result = [&](std::size_t index) {
    return *checked(returns.get<ffi::AnyBuffer>(index));
  };
  const Buffers results = spread(list<std::uint8_t>(attributes, "wanted"), result);

  const auto sizes = result(0).dimensions();  // Results have every mapped axis in full.
  std::vector<std::int64_t> sample(checked(attributes.get<std::int32_t>("mapped")));
  std::int64_t samples = 1;
  for (std::size_t axis = 0; axis < sample.size(); ++axis) samples *= sizes[axis];
  const int device = runtime.gpu ? runtime.gpu->device : kHost;
  for (std::int64_t done = 0; done < samples; ++done) {
    run_sample(pass, attributes, runtime, {operands, sample, device}, {results, sample, device});
    for (auto axis = std::ssize(sample) - 1; axis >= 0 && ++sample[axis] == sizes[axis]; --axis) {
      sample[axis] = 0;
    }
  }
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(error.what());
} catch (const std::bad_alloc& error) {
  return {ffi::ErrorCode::kResourceExhausted, error.what()};
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

template <Pass kPass>
XLA_FFI_Error* on_cpu(XLA_FFI_CallFrame* frame) {
  static const auto kHandler =
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs().To(
          [](const ffi::ThreadPool& pool, const auto&... call) {
            XlaExecutor executor(pool);
            Runtime runtime = base_runtime();
            runtime.threads = std::max(1, static_cast<int>(pool.num_threads()));
            runtime.executor = &executor;
            return run(kPass, runtime, call...);
          });
  return kHandler->Call(frame);
}

template <Pass kPass>
XLA_FFI_Error* on_cuda(XLA_FFI_CallFrame* frame) {
  static const auto kHandler =
      ffi::Ffi::Bind()
          .Ctx<ffi::PlatformStream<void*>>()
          .Ctx<ffi::DeviceOrdinal>()
          .Ctx<ffi::ScratchAllocator>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To([](void* stream, std::int32_t device, ffi::ScratchAllocator scratch,
                 const auto&... call) {
            // XLA takes the memory back, in the stream's order, when the handler returns.
            const auto allocate = [&scratch](std::size_t bytes) {
              const std::optional<void*> memory = scratch.Allocate(bytes, 16);
              if (!memory) throw std::bad_alloc();
              return std::shared_ptr<void>(*memory, [](void*) {});
            };
            Runtime runtime = base_runtime();
            runtime.gpu = Gpu{.device = device, .stream = stream, .allocate = allocate};
            return run(kPass, runtime, call...);
          });
  return kHandler->Call(frame);
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.def("xla_handlers", [] {
    base_runtime();
    const auto entry = [](const char* name, const char* platform, XLA_FFI_Handler* handler) {
      return nb::make_tuple(name, platform, nb::capsule(reinterpret_cast<void*>(handler)));
    };
    return nb::make_tuple(entry("maskwise_forward", "cpu", on_cpu<Pass::kForward>),
                          entry("maskwise_backward", "cpu", on_cpu<Pass::kBackward>),
                          entry("maskwise_forward", "CUDA", on_cuda<Pass::kForward>),
                          entry("maskwise_backward", "CUDA", on_cuda<Pass::kBackward>));
  });
}

}  // namespace maskwise::python
