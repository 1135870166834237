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

/// A warp takes a piece of a long row, or several short rows.
struct CopyRows {
  static constexpr int kThreads = 128;
  static constexpr Index kPiece = 1024;
  static constexpr Index kMostRows = 16;

  struct Arguments {
    Tensor from;
    Tensor to;
    float factor;
    Index rows;    // Of a job.
    Index pieces;  // Of a row.
    Index jobs_in_head;
    Index jobs;
  };

  template <class From, class To>
  static MASKWISE_DEVICE void copy(const Arguments& a, Index job) {
    const Index head = job / a.jobs_in_head;
    const Index first_row = job % a.jobs_in_head / a.pieces * a.rows;
    const Index first = job % a.pieces * kPiece;
    const auto count = static_cast<int>(smaller(Index{kPiece}, a.to.shape[3] - first));
    const auto given = static_cast<int>(std::clamp<Index>(a.from.shape[3] - first, 0, count));
    const auto row_of = [&](const Tensor& tensor) {
      return tensor.row(head / a.to.shape[1], head % a.to.shape[1], first_row)
          .part({first, first + count});
    };
    Row from = row_of(a.from);
    Row to = row_of(a.to);
    for (Index row = smaller(a.rows, a.to.shape[2] - first_row); row > 0; --row) {
      for (int index = lane_index(); index < count; index += kLanes) {
        From value = index < given ? from.at<From>(index) : From{};
        if constexpr (std::is_same_v<From, float>) value *= a.factor;
        to.at<To>(index) = convert<To>(value);
      }
      from.data += a.from.strides[2];
      to.data += a.to.strides[2];
    }
  }

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const Index job = job_of_warp<CopyRows>();
    if (job >= a.jobs) return;
    with_float_type(a.to.dtype, [&]<class To>(To) {
      with_float_type(a.from.dtype, [&]<class From>(From) { copy<From, To>(a, job); });
    });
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

void Stream::copy(const Tensor& from, const Tensor& to, float factor) const {
  if (to.elements() == 0) return;
  const Index rows = std::clamp<Index>(CopyRows::kPiece / to.shape[3], 1, CopyRows::kMostRows);
  const Index pieces = divide_up(to.shape[3], CopyRows::kPiece);
  const Index jobs_in_head = divide_up(to.shape[2], rows) * pieces;
  const Index jobs = to.shape[0] * to.shape[1] * jobs_in_head;
  launch_warps<CopyRows>(*this, jobs, 0, {from, to, factor, rows, pieces, jobs_in_head, jobs});
}

}  // namespace maskwise::detail::gpu
