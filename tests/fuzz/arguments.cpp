// libFuzzer's target: any shapes, options and mask arguments give a result or invalid_argument.
#include <maskwise/maskwise.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <deque>
#include <limits>
#include <span>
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
    if (seldom()) inputs.bias = filled(float_type(), {heads, 1, between(0, 40)});
    if (seldom()) inputs.sinks = filled(float_type(), {heads});
    const mw::Options options = this->options();
    const mw::Mask given = mask(3);

    const mw::View out = like_q();
    const mw::View statistics = array(sums, {batch, heads, queries, 2});
    const mw::Plan ran =
        mw::forward(inputs, given, options, {.out = out, .statistics = statistics});
    std::optional<mw::View> bias_gradient;
    if (const auto& bias = inputs.bias; bias && either())
      bias_gradient = array(sums, {bias->shape.begin(), bias->shape.begin() + bias->rank});
    mw::backward(inputs, ran, options,
                 {.out = out, .statistics = statistics, .out_gradient = like_q()},
                 {.q = like_q(), .k = like_k(), .v = like_k(), .bias = bias_gradient});
    const mw::Explanation found = mw::explain(inputs, ran, options);
    if (!(found.visible >= 0 && found.visible <= found.computed + 1e-9)) std::abort();
    mw::to_dense(mw::plan(given, shape_, options.runtime));
  }

 private:
  /// Zeros follow the fuzzer's bytes.
  std::uint8_t byte() { return taken_ < data_.size() ? data_[taken_++] : 0; }
  Index between(Index low, Index high) { return low + (byte() % (high - low + 1)); }
  bool either() { return byte() % 2 == 1; }
  bool seldom() { return byte() > 235; }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[byte() % values.size()];
  }

  Index number() {
    using Limits = std::numeric_limits<Index>;
    if (!seldom()) return between(0, 72) - 1;
    return one_of<Index>({Limits::min(), Limits::max(), Index{1} << 31, -70});
  }

  double real() {
    std::array<std::uint8_t, sizeof(double)> bytes{};
    for (std::uint8_t& next : bytes) next = byte();
    return std::bit_cast<double>(bytes);
  }

  mw::DType float_type() {
    return one_of(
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
    const auto period = static_cast<std::size_t>(between(1, 24));
    std::vector<std::byte>& bytes = memory_.back();
    for (std::size_t index = 0; index < bytes.size(); ++index)
      bytes[index] = index < period ? std::byte{byte()} : bytes[index - period];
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

  mw::ConstView parents() {
    const Index tokens = either() ? shape_.keys : shape_.queries;
    if (seldom()) return indices({shape_.batch, tokens});
    const mw::View view = array(mw::DType::kInt64, {tokens});
    auto* numbers = reinterpret_cast<Index*>(memory_.back().data());
    for (Index token = 0; token < std::ssize(memory_.back()) / Index{sizeof(Index)}; ++token) {
      numbers[token] = token - 1 - between(0, token);
    }
    return view;
  }

  std::vector<Index> score_sizes() {
    std::vector<Index> sizes = {shape_.batch, shape_.heads, shape_.queries, shape_.keys};
    for (Index& size : sizes) size = either() ? 1 : size;
    return sizes;
  }

  mw::Options options() {
    mw::Options options;
    if (seldom()) options.layout = static_cast<mw::Layout>(between(0, 3));
    if (seldom()) options.scale = real();
    if (seldom()) options.softcap = real();
    if (seldom()) options.dropout = static_cast<double>(between(-1, 11)) / 10;
    const std::vector sets = mw::available_instruction_sets();
    options.runtime = {.threads = 1,
                       .instruction_set = sets[between(0, std::ssize(sets) - 1)],
                       .clamps_indices = either()};
    return options;
  }

  mw::Mask mask(int depth) {
    const auto maybe = [&](const auto& make) {
      return either() ? std::optional(make()) : std::nullopt;
    };
    const auto side = [&] { return number(); };
    const auto lengths = [&] { return mw::Indices(indices({shape_.batch})); };
    const Index slots = between(0, 5);
    const auto offsets = [&] { return mw::Indices(indices({slots + 1}, true)); };
    const auto used = [&] { return mw::Indices(indices({slots})); };
    const mw::Align align = either() ? mw::Align::kTopLeft : mw::Align::kBottomRight;
    switch (between(0, depth > 0 ? 16 : 13)) {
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
        return mw::tree(parents());
      case 10:
        return mw::neighborhood({side(), between(1, 9)}, {side()}, {between(0, 3)},
                                either() ? mw::Edges::kShift : mw::Edges::kClip, side());
      case 11:
        return mw::dense(filled(any_type(), {between(1, 3), between(1, 3)}), {side(), side()});
      case 12:
        return mw::select(indices({between(1, 3), slots}), {side(), side()});
      case 13:
        return mw::relative_bias(align);
      case 14:
        return mask(depth - 1) & mask(depth - 1);
      case 15:
        return mask(depth - 1) | mask(depth - 1);
      default:
        return ~mask(depth - 1);
    }
  }

  std::span<const std::uint8_t> data_;
  std::size_t taken_ = 0;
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
