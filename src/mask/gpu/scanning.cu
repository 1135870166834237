// Reads an array once, into bits. A warp takes a row, and a lane every 32nd entry.
#include "mask/gpu/kernels.h"
#include "mask/gpu/tally.h"

namespace maskwise::detail::gpu {
namespace {

struct ScanArray {
  static constexpr int kThreads = 128;
  static constexpr int kLoadsInFlight = 8;

  struct Arguments {
    Tensor array;
    Tensor shown;
    Key keys;
    Word* bits;
    Stretch* stretches;
  };

  template <class IsShown>
  static MASKWISE_DEVICE KeyTally mark(Key entries, Word* bits, const IsShown& is_shown) {
    KeyTally tally;
    for (Key first = 0; first < entries; first += kLoadsInFlight * kLanes) {
      bool shown[kLoadsInFlight];
      MASKWISE_UNROLLED
      for (int turn = 0; turn < kLoadsInFlight; ++turn) {
        const Key key = first + (turn * kLanes) + lane_index();
        shown[turn] = is_shown(smaller(key, entries - 1)) && key < entries;
      }
      Word own = 0;
      MASKWISE_UNROLLED
      for (int turn = 0; turn < kLoadsInFlight; ++turn) {
        const Word word = ballot(shown[turn]);
        if (turn == lane_index()) own = word;
      }
      const Key own_first = first + (lane_index() * 32);
      if (lane_index() < kLoadsInFlight && own_first < entries) bits[own_first / 32] = own;
      tally.add(own, own_first);
    }
    tally.join();
    return tally;
  }

  template <class Stored>
  static MASKWISE_DEVICE KeyTally mark_near_top(const Row& row, const Row& shown, Word* bits) {
    using T = std::conditional_t<sizeof(Stored) == 8, double, float>;
    const auto entries = static_cast<Key>(row.size);
    const auto value = [&](Key key) { return convert<T>(row.at<Stored>(key)); };
    T top = kLowest<T>;
    for (Key key = lane_index(); key < entries; key += kLanes) top = larger(top, value(key));
    top = largest_of_lanes(top);
    for (Key key = lane_index(); key < entries && shown.data != nullptr; key += kLanes) {
      shown.at<Stored>(key) = is_far_below(value(key), top) ? Stored(0.0F) : row.at<Stored>(key);
    }
    return mark(entries, bits, [&](Key key) { return !is_far_below(value(key), top); });
  }

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const Index job = job_of_warp<ScanArray>();
    if (job >= grid_of(a.array).rows()) return;
    const RowId id = grid_of(a.array).id(job);
    const Row row = a.array.row(id.batch, id.head, id.query);
    const auto words = static_cast<Key>(divide_up(row.size, kWordBits));
    Word* bits = a.bits + (job * words);
    KeyTally tally;
    if (is_float(row.dtype)) {
      with_float_type(row.dtype, [&]<class Stored>(Stored) {
        tally = mark_near_top<Stored>(row, a.shown.row(id.batch, id.head, id.query), bits);
      });
    } else {
      with_integer_type(row.dtype, [&]<class Stored>(Stored) {
        tally = mark(static_cast<Key>(row.size), bits,
                     [&](Key key) { return row.at<Stored>(key) != 0; });
      });
    }
    if (lane_index() > 0) return;
    const Key end =
        row.size == 1 ? tally.count * a.keys : tally.end;  // One entry stands for all keys.
    a.stretches[job] = {tally.begin, end, nullptr, tally.is_solid() ? nullptr : bits,
                        words,       0,   false};
  }
};

}  // namespace

Table scan_array(Stream& stream, const Tensor& array, Key keys, const Tensor& shown) {
  const RowGrid grid = grid_of(array);
  auto* stretches = stream.take<Stretch>(grid.rows());
  auto* bits = stream.take<Word>(grid.rows() * divide_up(array.shape[3], kWordBits));
  launch_warps<ScanArray>(stream, grid.rows(), 0, {array, shown, keys, bits, stretches});
  return {grid, nullptr, stretches};
}

}  // namespace maskwise::detail::gpu
