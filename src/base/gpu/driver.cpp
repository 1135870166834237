// The only file that calls the CUDA runtime, which is linked in and loads the driver on first use.
#include "base/gpu/driver.h"

#include <cuda_runtime_api.h>
#include <maskwise/runtime.h>

#include <cstring>
#include <vector>

#include "base/error.h"

namespace maskwise::detail::gpu::driver {
namespace {

constexpr int kOldestMajorVersion = 8;
constexpr int kUnaskedSharedBytes = 48 << 10;

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  const std::string message =
      text("attention: CUDA could not ", action, ": ", cudaGetErrorString(status), ".");
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw std::runtime_error(message);
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }

}  // namespace

int select_device(int device) {
  int previous = 0;
  check(cudaGetDevice(&previous), "find a device");
  if (attribute(cudaDevAttrComputeCapabilityMajor, device) < kOldestMajorVersion) {
    fail("attention: cuda:", device, " is ", architecture(device),
         "; expected sm_80 (Ampere) or later.");
  }
  if (device != previous) check(cudaSetDevice(device), "select the device");
  return previous;
}

void restore_device(int device) noexcept {
  int current = device;
  cudaGetDevice(&current);
  if (current != device) cudaSetDevice(device);
}

std::string architecture(int device) {
  return text("sm_", attribute(cudaDevAttrComputeCapabilityMajor, device),
              attribute(cudaDevAttrComputeCapabilityMinor, device));
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(as_stream(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

std::shared_ptr<void> allocate(std::size_t bytes, void* stream) {
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, as_stream(stream)), "allocate memory");
  return {memory, [stream](void* taken) { cudaFreeAsync(taken, as_stream(stream)); }};
}

void copy_to_device(void* to, const void* from, std::size_t bytes, void* stream) {
  // CUDA takes its own copy of pageable memory before it returns, but reads pinned memory later.
  cudaPointerAttributes source{};
  check(cudaPointerGetAttributes(&source, from), "query an address");
  std::vector<std::byte> pageable(source.type == cudaMemoryTypeUnregistered ? 0 : bytes);
  if (!pageable.empty()) from = std::memcpy(pageable.data(), from, bytes);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, as_stream(stream)),
        "copy to the device");
}

void copy_to_host(void* to, const void* from, std::size_t bytes) {
  check(cudaDeviceSynchronize(), "finish its work");
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToHost), "copy to the host");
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

std::size_t shared_allocation_bytes() { return std::size_t{256} << 10U; }

}  // namespace maskwise::detail::gpu::driver

std::string_view maskwise::cuda_architectures() { return MASKWISE_CUDA_ARCHITECTURES; }
