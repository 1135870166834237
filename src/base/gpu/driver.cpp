// The only file that calls the CUDA runtime, which is linked in and loads the driver on first use.
#include "base/gpu/driver.h"

#include <cuda_runtime_api.h>
#include <maskwise/runtime.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include "base/error.h"
#include "base/platform.h"

namespace maskwise::detail::gpu::driver {
namespace {

constexpr int kUnaskedSharedBytes = 48 << 10;

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  const std::string message =
      text("attention: CUDA could not ", action, ": ", cudaGetErrorString(status), ".");
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw DriverError(message);
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }

/// Two of the driver's functions. The runtime can't say that a thread has no device yet: it names
/// GPU 0, and going back to that would make a context there.
struct Contexts {
  int (*current)(void**) = find<void**>("cuCtxGetCurrent");
  int (*set_current)(void*) = find<void*>("cuCtxSetCurrent");

  // The runtime's own lookup fails where the driver's minor version is below the toolkit's.
  template <class Argument>
  static auto find(const char* name) -> int (*)(Argument) {
#ifdef _WIN32
    auto* address = GetProcAddress(LoadLibraryA("nvcuda.dll"), name);
#else
    void* address = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
#endif
    if (address == nullptr) throw DriverError(text("attention: the driver lacks ", name, "."));
    return reinterpret_cast<int (*)(Argument)>(address);
  }
};

const Contexts& contexts() {
  static const Contexts kContexts;
  return kContexts;
}

/// Makes a call that would otherwise end another stream's capture, on any thread, with an error.
template <class Action>
cudaError_t beside_captures(const Action& action) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status = action();
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status;
}

}  // namespace

void* select_device(int device) {
  void* previous = nullptr;
  contexts().current(&previous);
  check(cudaSetDevice(device), "select the device");
  return previous;
}

// NOLINTNEXTLINE(bugprone-exception-escape): select_device has found the functions.
void restore_context(void* context) noexcept { contexts().set_current(context); }

int capability(int device) {
  return (10 * attribute(cudaDevAttrComputeCapabilityMajor, device)) +
         attribute(cudaDevAttrComputeCapabilityMinor, device);
}

std::string architecture(int device) { return text("sm_", capability(device)); }

int multiprocessors(int device) { return attribute(cudaDevAttrMultiProcessorCount, device); }

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(as_stream(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

void launch(const void* kernel, const Grid& grid, const void* arguments) {
  if (grid.shared_bytes > kUnaskedSharedBytes) {
    // Always the same limit, so that threads that launch with different sizes don't disturb others.
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes),
        "prepare a kernel");
  }
  void* first = const_cast<void*>(arguments);
  check(cudaLaunchKernel(kernel, {grid.blocks, 1, 1}, {static_cast<unsigned>(grid.threads), 1, 1},
                         &first, grid.shared_bytes, as_stream(grid.stream)),
        "launch a kernel");
}

void wait_for_device() { check(cudaDeviceSynchronize(), "finish its work"); }

std::shared_ptr<void> allocate(std::size_t bytes, void* stream) {
  void* memory = nullptr;
  check(beside_captures([&] { return cudaMallocAsync(&memory, bytes, as_stream(stream)); }),
        "allocate memory");
  return {memory, [stream](void* taken) {
            beside_captures([&] { return cudaFreeAsync(taken, as_stream(stream)); });
          }};
}

std::size_t shared_allocation_bytes() {
  // A memory checker sees an overrun only at the end of an allocation.
  static const bool kIsSeparate = !environment("MASKWISE_SEPARATE_ARRAYS").empty();
  return kIsSeparate ? 0 : std::size_t{256} << 10U;
}

void* allocate_pinned(std::size_t bytes) {
  void* memory = nullptr;
  check(beside_captures([&] { return cudaHostAlloc(&memory, bytes, cudaHostAllocPortable); }),
        "pin memory");
  return memory;
}

void copy_to_device(void* to, const void* from, std::size_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, as_stream(stream)),
        "copy to the device");
}

void copy_to_host(void* to, const void* from, std::size_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, as_stream(stream)),
        "copy to the host");
  check(beside_captures([&] { return cudaStreamSynchronize(as_stream(stream)); }),
        "finish its work");
}

Event record(void* stream) {
  cudaEvent_t made = nullptr;
  check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "make an event");
  Event event(made, cudaEventDestroy);
  check(cudaEventRecord(made, as_stream(stream)), "record an event");
  return event;
}

bool has_passed(const Event& event) {
  const cudaError_t status = beside_captures([&] { return cudaEventQuery(as_event(event)); });
  if (status != cudaErrorNotReady) check(status, "query an event");
  return status == cudaSuccess;
}

void order_after(const Event& event, void* stream) {
  const unsigned flags = is_capturing(stream) ? cudaEventWaitExternal : cudaEventWaitDefault;
  check(cudaStreamWaitEvent(as_stream(stream), as_event(event), flags), "wait for an event");
}

void give_to_graph(void* owned, void (*release)(void*), void* stream) {
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  cudaUserObject_t object = nullptr;
  check(cudaStreamGetCaptureInfo(as_stream(stream), &status, nullptr, &graph), "find the graph");
  check(cudaUserObjectCreate(&object, owned, release, 1, cudaUserObjectNoDestructorSync),
        "make a graph's object");
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
        "give a plan to a graph");
}

}  // namespace maskwise::detail::gpu::driver

std::string_view maskwise::cuda_architectures() { return MASKWISE_CUDA_ARCHITECTURES; }

maskwise::CudaVersions maskwise::cuda_versions() {
  CudaVersions versions{.toolkit = CUDART_VERSION};
  cudaDriverGetVersion(&versions.driver);
  if (cudaGetDeviceCount(&versions.gpus) != cudaSuccess) versions.gpus = 0;
  cudaGetLastError();
  return versions;
}
