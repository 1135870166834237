// The kernels that move arrays.
#include <cstring>

#include "base/gpu/kernel.h"

namespace maskwise::detail::gpu {
namespace {

struct WriteBytes {
  static constexpr int kThreads = 128;
  static constexpr int kCapacity = 4000;

  struct Arguments {
    std::byte* to;
    int count;
    std::byte bytes[kCapacity];
  };

  static MASKWISE_DEVICE void run(const Arguments& a) {
    for (int index = thread_index(); index < a.count; index += kThreads)
      a.to[index] = a.bytes[index];
  }
};

/// A warp takes a piece of a row.
struct CopyRows {
  static constexpr int kThreads = 128;
  static constexpr Index kPiece = 1024;

  struct Arguments {
    Tensor from;
    Tensor to;
    Index pieces;  // Of each row.
    Index jobs;
  };

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const Index job = job_of_warp<CopyRows>();
    if (job >= a.jobs) return;
    const Index row = job / a.pieces;
    const Index head = row / a.to.shape[2];
    const auto row_of = [&](const Tensor& tensor) {
      return tensor.row(head / a.to.shape[1], head % a.to.shape[1], row % a.to.shape[2]);
    };
    const Row from = row_of(a.from);
    const Row to = row_of(a.to);
    const Index first = job % a.pieces * kPiece;
    for (Index index = first + lane_index(); index < smaller(first + kPiece, to.size);
         index += kLanes) {
      if (to.dtype == DType::kFloat64) {
        to.set(index, a.from ? from.get<double>(index) : 0);
      } else {
        to.set(index, a.from ? from.get<float>(index) : 0);
      }
    }
  }
};

}  // namespace

void Stream::write(std::byte* to, std::span<const std::byte> bytes) const {
  for (Index done = 0; done < std::ssize(bytes); done += WriteBytes::kCapacity) {
    WriteBytes::Arguments arguments{
        to + done,
        static_cast<int>(std::min<Index>(std::ssize(bytes) - done, WriteBytes::kCapacity)),
        {}};
    std::memcpy(arguments.bytes, bytes.data() + done, arguments.count);
    launch<WriteBytes>(*this, 1, 0, arguments);
  }
}

void Stream::copy(const Tensor& from, const Tensor& to) const {
  const Index pieces = divide_up(to.shape[3], CopyRows::kPiece);
  const Index jobs = to.shape[0] * to.shape[1] * to.shape[2] * pieces;
  launch_warps<CopyRows>(*this, jobs, 0, {from, to, pieces, jobs});
}

}  // namespace maskwise::detail::gpu
