// libFuzzer's target: any shapes, options and mask arguments give a result or invalid_argument.
#include <fuzzer/FuzzedDataProvider.h>
#include <maskwise/maskwise.h>

#include <array>
#include <cstdlib>
#include <deque>
#include <limits>
#include <stdexcept>

namespace {

namespace mw = maskwise;
using Index = std::int64_t;

/// Every view is true to its memory, which has no byte to spare. All else may be nonsense.
class Arguments {
 public:
  Arguments(const std::uint8_t* data, std::size_t size) : data_(data, size) {}

  void call() {
    shape_ = {between(0, 2), between(0, 4), between(0, 70), between(0, 70)};
    const auto [batch, heads, queries, keys] = shape_;
    const mw::DType dtype = float_type();
    const mw::DType sums = dtype == mw::DType::kFloat64 ? dtype : mw::DType::kFloat32;
    const Index key_heads = seldom() ? between(0, 4) : heads;
    const Index size = between(0, 20);
    const auto like_q = [&] { return array(dtype, {batch, heads, queries, size}); };
    const auto like_k = [&] { return array(dtype, {batch, key_heads, keys, size}); };
    mw::Inputs inputs{.q = like_q(), .k = like_k(), .v = like_k()};
    if (seldom()) inputs.bias = filled(float_type(), score_sizes());
    if (seldom()) inputs.sinks = filled(float_type(), {heads});
    const mw::Options options = this->options();
    const mw::Mask given = mask(3);

    const mw::View out = like_q();
    const mw::View statistics = array(sums, {batch, heads, queries, 2});
    const mw::Plan ran =
        mw::forward(inputs, given, options, {.out = out, .statistics = statistics});
    mw::backward(inputs, ran, options,
                 {.out = out, .statistics = statistics, .out_gradient = like_q()},
                 {.q = like_q(), .k = like_k(), .v = like_k()});
    const mw::Explanation found = mw::explain(inputs, ran, options);
    if (!(found.visible >= 0 && found.visible <= found.computed + 1e-9)) std::abort();
    mw::to_dense(mw::plan(given, shape_, options.runtime));
  }

 private:
  Index between(Index low, Index high) { return data_.ConsumeIntegralInRange(low, high); }
  bool seldom() { return between(0, 255) > 235; }

  Index number() {
    using Limits = std::numeric_limits<Index>;
    if (!seldom()) return between(0, 72) - 1;
    return data_.PickValueInArray<Index>({Limits::min(), Limits::max(), Index{1} << 31, -70});
  }

  mw::DType float_type() {
    return data_.PickValueInArray(
        {mw::DType::kFloat32, mw::DType::kBFloat16, mw::DType::kFloat16, mw::DType::kFloat64});
  }
  mw::DType any_type() {
    return static_cast<mw::DType>(between(0, static_cast<Index>(mw::DType::kFloat64)));
  }

  mw::View array(mw::DType dtype, std::vector<Index> sizes) {
    static constexpr std::array<Index, 13> kBytes = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8};
    if (between(0, 255) == 255) sizes[between(0, std::ssize(sizes) - 1)] = between(0, 9);
    if (between(0, 255) == 255) sizes.pop_back();
    mw::View view = mw::view(static_cast<void*>(nullptr), dtype, {});
    view.rank = static_cast<int>(sizes.size());
    Index count = 1;
    for (int axis = view.rank - 1; axis >= 0; count *= sizes[axis--]) {
      view.shape[axis] = sizes[axis];
      view.strides[axis] = count;
    }
    view.data = memory_.emplace_back(count * kBytes.at(static_cast<std::size_t>(dtype))).data();
    return view;
  }

  /// With a short pattern of bytes, over and over.
  mw::View filled(mw::DType dtype, const std::vector<Index>& sizes) {
    const mw::View view = array(dtype, sizes);
    const std::vector pattern = data_.ConsumeBytes<std::byte>(between(1, 24));
    for (std::size_t index = 0; index < memory_.back().size() && !pattern.empty(); ++index)
      memory_.back()[index] = pattern[index % pattern.size()];
    return view;
  }

  mw::ConstView indices(const std::vector<Index>& sizes, bool rise = false) {
    if (seldom()) return filled(any_type(), sizes);
    const mw::View view = array(mw::DType::kInt64, sizes);
    auto* numbers = reinterpret_cast<Index*>(memory_.back().data());
    for (std::size_t index = 0; index < memory_.back().size() / sizeof(Index); ++index) {
      const Index before = index > 0 ? numbers[index - 1] : 0;
      numbers[index] = rise && !seldom() ? (before % 1000) + between(0, 20) : number();
    }
    return view;
  }

  std::vector<Index> score_sizes() {
    std::vector<Index> sizes = {shape_.batch, shape_.heads, shape_.queries, shape_.keys};
    for (Index& size : sizes) size = data_.ConsumeBool() ? 1 : size;
    return sizes;
  }

  mw::Options options() {
    const auto real = [&] { return data_.ConsumeFloatingPoint<double>(); };
    mw::Options options;
    if (seldom()) options.layout = static_cast<mw::Layout>(between(0, 3));
    if (seldom()) options.scale = real();
    if (seldom()) options.softcap = real();
    if (seldom()) options.dropout = data_.ConsumeFloatingPointInRange(-0.1, 1.1);
    const std::vector sets = mw::available_instruction_sets();
    options.runtime = {.threads = 1,
                       .instruction_set = sets[between(0, std::ssize(sets) - 1)],
                       .clamps_indices = data_.ConsumeBool()};
    return options;
  }

  mw::Mask mask(int depth) {
    const auto maybe = [&](const auto& make) {
      return data_.ConsumeBool() ? std::optional(make()) : std::nullopt;
    };
    const auto side = [&] { return number(); };
    const auto lengths = [&] { return mw::Indices(indices({shape_.batch})); };
    const Index slots = between(0, 5);
    const auto offsets = [&] { return mw::Indices(indices({slots + 1}, true)); };
    const auto used = [&] { return mw::Indices(indices({slots})); };
    const mw::Align align = data_.ConsumeBool() ? mw::Align::kTopLeft : mw::Align::kBottomRight;
    switch (between(0, depth > 0 ? 11 : 8)) {
      case 0:
        return mw::window(maybe(side), maybe(side), align);
      case 1:
        return mw::prefix(lengths());
      case 2:
        return mw::padding(lengths(), maybe(lengths));
      case 3:
        return mw::documents(indices({shape_.batch, shape_.queries}),
                             maybe([&] { return mw::Indices(indices({shape_.keys})); }));
      case 4:
        return mw::ragged(offsets(), maybe(offsets), maybe(used), maybe(used));
      case 5:
        return mw::dense(filled(any_type(), score_sizes()));
      case 6:
        return mw::select(indices({shape_.queries, slots}));
      case 7:
        return mw::sparse({{shape_.queries, shape_.keys},
                           {indices({slots}), indices({slots})},
                           filled(any_type(), {slots})});
      case 8:
        return mw::alibi(filled(float_type(), {shape_.heads}), align);
      case 9:
        return mask(depth - 1) & mask(depth - 1);
      case 10:
        return mask(depth - 1) | mask(depth - 1);
      default:
        return ~mask(depth - 1);
    }
  }

  FuzzedDataProvider data_;
  mw::Shape shape_{};
  std::deque<std::vector<std::byte>> memory_;
};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    Arguments(data, size).call();
  } catch (const std::invalid_argument& error) {
    if (std::string_view(error.what()).size() < 20) std::abort();
  }
  return 0;
}
