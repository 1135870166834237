// On a GPU's first use, checks its driver and architecture, and compares each kind of kernel with
// the CPU's.
#include "gpu_check.h"

#include <maskwise/maskwise.h>

#include <cmath>
#include <map>
#include <mutex>

#include "base/dropout.h"
#include "base/error.h"
#include "base/gpu/driver.h"
#include "base/gpu/stream.h"

namespace maskwise::detail::gpu {
namespace {

constexpr int kOldestCapability = 80;

struct Trial {
  const char* name;
  DType dtype;
  Shape shape;  // Of one batch row, whose heads share one key head.
  Index head_size;
  Mask mask;
  double dropout = 0;
  bool tf32 = false;
};

std::vector<Trial> trials() {
  static constexpr std::int32_t kScattered[] = {3, 100, 500, 41, 200, 300};
  const Mask scattered = select(view(kScattered, DType::kInt32, {2, 3}));
  const Mask packed = ragged({0, 20, 140}) & causal();
  const Mask band = window(70, 3);
  return {{"packed bfloat16", DType::kBFloat16, {1, 1, 140, 140}, 64, packed, 0.25},
          {"windowed float16", DType::kFloat16, {1, 1, 70, 40}, 128, band},
          {"decoding bfloat16", DType::kBFloat16, {1, 2, 1, 520}, 16, padding({300})},
          {"windowed TF32", DType::kFloat32, {1, 1, 70, 40}, 32, band, 0, true},
          {"windowed float32", DType::kFloat32, {1, 2, 70, 40}, 8, band},
          {"sparse float32", DType::kFloat32, {1, 1, 2, 520}, 8, scattered}};
}

/// One head's tokens after another's, on the host or on the stream's GPU.
class Array {
 public:
  Array(DType dtype, const std::array<Index, 4>& shape, std::uint64_t seed, Stream* stream)
      : bytes_(shape[1] * shape[2] * shape[3] * size_of(dtype)), stream_(stream) {
    const Row all = entries(dtype);
    for (Index index = 0; index < all.size; ++index)
      all.set(index, (static_cast<float>(mix(mix(seed) + index) % 256) / 64) - 2);
    void* data = stream != nullptr ? const_cast<std::byte*>(stream->upload(bytes_)) : bytes_.data();
    view = maskwise::view(data, dtype, {shape[0], shape[1], shape[2], shape[3]});
    view.device = stream != nullptr ? stream->device() : kHost;
  }

  std::vector<double> values() {
    if (stream_ != nullptr)
      driver::copy_to_host(bytes_.data(), view.data, bytes_.size(), stream_->handle());
    const Row all = entries(view.dtype);
    std::vector<double> found(all.size);
    for (Index index = 0; index < all.size; ++index) found[index] = all.get<double>(index);
    return found;
  }

  View view;

 private:
  Row entries(DType dtype) {
    return {bytes_.data(), dtype, std::ssize(bytes_) / size_of(dtype), size_of(dtype)};
  }

  std::vector<std::byte> bytes_;
  Stream* stream_;
};

constexpr std::array kResults = {"output", "gradient of q", "gradient of k", "gradient of v"};

std::array<std::vector<double>, 4> results_of(const Trial& trial, const Runtime& runtime,
                                              Stream* stream) {
  const std::array of_queries = {Index{1}, trial.shape.heads, trial.shape.queries, trial.head_size};
  const std::array of_keys = {Index{1}, Index{1}, trial.shape.keys, trial.head_size};
  std::uint64_t seed = 0;
  const auto array = [&](const auto& shape) { return Array(trial.dtype, shape, ++seed, stream); };
  const std::array given = {array(of_queries), array(of_keys), array(of_keys), array(of_queries)};
  std::array found = {array(of_queries), array(of_queries), array(of_keys), array(of_keys)};
  const Array statistics(DType::kFloat32, {1, trial.shape.heads, trial.shape.queries, 2}, 0,
                         stream);

  const Inputs inputs{given[0].view, given[1].view, given[2].view};
  const Options options{.dropout = trial.dropout, .runtime = runtime};
  const Plan ran = forward(inputs, trial.mask, options, {found[0].view, {}, statistics.view});
  backward(inputs, ran, options, {found[0].view, statistics.view, given[3].view},
           {found[1].view, found[2].view, found[3].view});
  return {found[0].values(), found[1].values(), found[2].values(), found[3].values()};
}

/// Says which result is further from the CPU's than rounding explains, if any is.
std::string mistake_in(const Trial& trial, const Gpu& gpu) {
  Runtime runtime{.threads = 1, .log = false};
  const auto expected = results_of(trial, runtime, nullptr);
  runtime.gpu = Gpu{gpu.device, gpu.stream, gpu.allocate, false, trial.tf32};
  Stream stream(*runtime.gpu);
  const auto found = results_of(trial, runtime, &stream);

  // Of the largest entry. Rounding gives less than a fifth of these.
  const bool is_exact = trial.dtype == DType::kFloat32 && !trial.tf32;
  const double short_share = trial.dtype == DType::kBFloat16 ? 0.06 : 0.01;
  for (std::size_t which = 0; which < found.size(); ++which) {
    const double largest = std::abs(
        std::ranges::max(expected[which], {}, [](double value) { return std::abs(value); }));
    const auto [wrong, right] =
        std::ranges::mismatch(found[which], expected[which], [&](double a, double b) {
          return std::abs(a - b) <= largest * (is_exact ? 1e-4 : short_share);
        });
    if (wrong != found[which].end()) {
      return text("the ", kResults[which], " of a small ", trial.name, " call has ", *wrong,
                  " where the CPU has ", *right);
    }
  }
  return "";
}

std::string version_text(int version) { return text(version / 1000, ".", version % 1000 / 10); }

/// What can be told without running anything.
std::string misfit_of(int device) {
  const CudaVersions versions = cuda_versions();
  if (versions.driver == 0) return "there is no NVIDIA driver.";
  if (versions.driver / 1000 < versions.toolkit / 1000) {
    return text("the kernels were built with CUDA ", version_text(versions.toolkit),
                ", but the driver serves only CUDA ", version_text(versions.driver),
                ". Update the driver (CUDA 12 needs 525, and CUDA 13 needs 580), or build ",
                "maskwise with an older nvcc.");
  }
  if (device >= versions.gpus) return text("CUDA finds ", versions.gpus, " GPUs.");
  if (const int found = driver::capability(device); found < kOldestCapability)
    return text("it is sm_", found, "; expected sm_80 (Ampere) or later.");
  return "";
}

/// Nothing if the kernels can't be tried now.
std::optional<std::string> examine(const Gpu& gpu) try {
  if (std::string misfit = misfit_of(gpu.device); !misfit.empty()) return misfit;
  if (Stream(gpu).is_capturing()) return std::nullopt;
  for (const Trial& trial : trials()) {
    if (const std::string mistake = mistake_in(trial, gpu); !mistake.empty()) {
      return text(mistake, ". That is a fault in maskwise's kernels for ",
                  driver::architecture(gpu.device), ", or in the GPU. Please report it.");
    }
  }
  return "";
} catch (const DriverError& error) {
  return text("a first small call failed (", error.what(), ") The kernels were compiled for ",
              cuda_architectures(), ". If those don't serve this GPU, build maskwise again with ",
              "CUDAARCHS=native.");
}

/// The trials are calls too, and must not wait for their own verdict.
thread_local bool is_examining = false;

struct Examining {
  Examining() { is_examining = true; }
  ~Examining() { is_examining = false; }
  Examining(const Examining&) = delete;
  Examining& operator=(const Examining&) = delete;
};

}  // namespace

void require_usable(const Gpu& gpu) {
  if (const std::string obstacle = gpu_obstacle(gpu); !obstacle.empty())
    throw std::runtime_error("attention: " + obstacle);
}

}  // namespace maskwise::detail::gpu

std::string maskwise::gpu_obstacle(const Gpu& gpu) {
  static std::mutex mutex;
  static std::map<int, std::string> verdicts;
  if (detail::gpu::is_examining) return "";
  std::unique_lock lock(mutex);
  if (const auto known = verdicts.find(gpu.device); known != verdicts.end()) return known->second;
  lock.unlock();  // The caller's allocator may wait for a thread that is waiting here.
  const detail::gpu::Examining examining;
  std::optional<std::string> cause = detail::gpu::examine(gpu);
  if (!cause) return "";
  if (!cause->empty()) cause = detail::text("cuda:", gpu.device, " can't be used: ", *cause);
  lock.lock();
  return verdicts[gpu.device] = *cause;
}
