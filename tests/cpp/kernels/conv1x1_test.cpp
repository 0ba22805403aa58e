// Inputs are small multiples of a power of two, so every sum is exact and a result must equal the rounded
// reference. The gaps between a tensor's elements hold NaN, which must neither be read into a result nor
// overwritten.
#include "hipattn/conv1x1.h"

#include <cmath>

#include "support/support.h"

namespace hipattn::test {
namespace {

using Shape = std::array<int64_t, 4>;

// The dimensions from the innermost, and the elements of padding after each.
struct Layout {
  std::array<int, 4> order;
  Shape padding{};
  int64_t offset = 0;
};

constexpr Layout kNchw{{3, 2, 1, 0}};
constexpr Layout kNhwc{{1, 3, 2, 0}};
constexpr Layout kCropped{{3, 2, 1, 0}, {2, 7, 5, 0}, 1};
constexpr Layout kCroppedNhwc{{1, 3, 2, 0}, {0, 8, 16, 0}};
constexpr Layout kTransposed{{2, 3, 1, 0}};

// A strided tensor on the device, with its copy on the host.
class Tensor {
 public:
  Tensor(DType dtype, const Shape& size, const Layout& layout) : buffer_(dtype, 0), offset_(layout.offset) {
    view_ = {nullptr, dtype, size, {}};
    int64_t stride = 1;
    int64_t last = offset_;
    for (int i = 0; i < 4; ++i) {
      const int dim = layout.order[i];
      view_.stride[dim] = stride;
      last += (size[dim] - 1) * stride;
      stride = stride * std::max<int64_t>(size[dim], 1) + layout.padding[i];
    }
    values_.assign(view_.numel() == 0 ? offset_ : last + 1, NAN);
    buffer_ = Buffer(dtype, static_cast<int64_t>(values_.size()));
    view_.data = buffer_.data<char>() + offset_ * element_bytes(dtype);
    for_each([&](const Shape& index) { (*this)[index] = 0; });
  }

  Tensor& randomize(uint64_t seed, double unit = 1) {
    const Values draws = random_values(DType::f32, view_.numel(), seed, 3);
    auto draw = draws.begin();
    for_each([&](const Shape& index) { (*this)[index] = std::round(*draw++) * unit; });
    buffer_.upload(values_);
    return *this;
  }

  template <class Visit>
  void for_each(const Visit& visit) const {
    const Shape& size = view_.size;
    for (int64_t i = 0; i < view_.numel(); ++i) {
      visit(Shape{i / size[3] / size[2] / size[1], i / size[3] / size[2] % size[1], i / size[3] % size[2],
                  i % size[3]});
    }
  }

  double& operator[](const Shape& index) {
    int64_t position = offset_;
    for (int dim = 0; dim < 4; ++dim) position += index[dim] * view_.stride[dim];
    return values_[position];
  }

  const TensorView<4>& image() const { return view_; }
  TensorView<2> matrix() const {
    return {view_.data, view_.dtype, {view_.size[0], view_.size[1]}, {view_.stride[0], view_.stride[1]}};
  }
  TensorView<1> vector() const { return {view_.data, view_.dtype, {view_.size[0]}, {view_.stride[0]}}; }

  void check_device_matches_host() {
    for_each([&](const Shape& index) { (*this)[index] = round_to(view_.dtype, (*this)[index]); });
    CHECK_CLOSE(buffer_.download(), values_);
  }

 private:
  Buffer buffer_;
  int64_t offset_;
  TensorView<4> view_;
  Values values_;
};

struct Case {
  const char* name;
  DType dtype;
  Shape x;
  int64_t channels_out;
  Layout x_layout = kNchw;
  Layout out_layout = kNchw;
  std::array<int64_t, 2> stride{1, 1};
  Layout weight_layout = kNchw;
  KernelPath path = KernelPath::automatic;
  double x_unit = 1, weight_unit = 1, grad_unit = 1;

  Shape out() const { return {x[0], channels_out, (x[2] - 1) / stride[0] + 1, (x[3] - 1) / stride[1] + 1}; }
  Shape weight() const { return {channels_out, x[1], 1, 1}; }
  Shape bias() const { return {channels_out, 1, 1, 1}; }
  Shape source(const Shape& out, int64_t channel) const {
    return {out[0], channel, out[2] * stride[0], out[3] * stride[1]};
  }
};

// With few compute units, small problems take the large tiles.
Device small_device(int compute_units, bool on_hopper) {
  Device device = test_queue().device();
  device.compute_units = compute_units;
  device.is_specialized = on_hopper;
  return device;
}

bool suits_hopper(const Case& test) {
  return test_queue().device().is_specialized && test.dtype == DType::bf16;
}

void check_forward(const Case& test, bool on_hopper = false) {
  Tensor x(test.dtype, test.x, test.x_layout);
  Tensor weight(test.dtype, test.weight(), test.weight_layout);
  Tensor bias(test.dtype, test.bias(), kCropped);
  Tensor out(test.dtype, test.out(), test.out_layout);
  const Conv1x1Params params{
      {x.randomize(1, test.x_unit).image(), weight.randomize(2, test.weight_unit).matrix(), test.stride},
      bias.randomize(3, test.x_unit * test.weight_unit).vector(),
      out.image()};
  const Device device = small_device(test.dtype == DType::f32 ? 64 : 1, on_hopper);
  launch_conv1x1(params, plan_conv1x1(params, device, test.path), nullptr, test_queue());

  out.for_each([&](const Shape& at) {
    out[at] = bias[{at[1]}];
    for (int64_t c = 0; c < test.x[1]; ++c) out[at] += weight[{at[1], c}] * x[test.source(at, c)];
  });
  out.check_device_matches_host();
}

// Returns the number of splits.
int check_backward(const Case& test, bool on_hopper = false) {
  Tensor x(test.dtype, test.x, test.x_layout), grad_x(test.dtype, test.x, test.x_layout);
  Tensor weight(test.dtype, test.weight(), test.weight_layout),
      grad_weight(test.dtype, test.weight(), kCropped);
  Tensor grad_out(test.dtype, test.out(), test.out_layout), grad_bias(test.dtype, test.bias(), kCropped);
  const Conv1x1BackwardParams params{
      {x.randomize(1, test.x_unit).image(), weight.randomize(2, test.weight_unit).matrix(), test.stride},
      grad_out.randomize(3, test.grad_unit).image(),
      grad_x.image(),
      grad_weight.matrix(),
      grad_bias.vector()};
  const Conv1x1BackwardPlan plan = plan_conv1x1_backward(params, small_device(64, on_hopper), test.path);
  const Buffer workspace = Buffer::workspace(plan.workspace_bytes);
  launch_conv1x1_backward(params, plan, workspace.data(), test_queue());

  grad_out.for_each([&](const Shape& at) {
    grad_bias[{at[1]}] += grad_out[at];
    for (int64_t c = 0; c < test.x[1]; ++c) {
      grad_x[test.source(at, c)] += grad_out[at] * weight[{at[1], c}];
      grad_weight[{at[1], c}] += grad_out[at] * x[test.source(at, c)];
    }
  });
  for (Tensor* gradient : {&grad_x, &grad_weight, &grad_bias}) gradient->check_device_matches_host();
  return plan.pixel_splits;
}

constexpr DType kBf16 = DType::bf16;
constexpr Layout kWeightByColumns{{0, 1, 2, 3}};

TEST_CASE("conv1x1: equals the reference in every layout") {
  const Case cases[] = {
      {"contiguous, with tails on every side", kBf16, {3, 168, 6, 8}, 200},
      {"channels-last", kBf16, {3, 72, 7, 11}, 136, kNhwc, kNhwc},
      {"images of 8-byte runs", kBf16, {5, 40, 6, 6}, 24},
      {"channels of 8-byte runs", kBf16, {1, 36, 3, 5}, 20, kNhwc, kNhwc},
      {"odd images", kBf16, {3, 40, 7, 7}, 72},
      {"cropped", kBf16, {6, 72, 5, 9}, 9, kCropped, kCropped},
      {"odd channels, at a stride", kBf16, {2, 35, 5, 8}, 7, kNhwc, kNhwc, {2, 3}},
      {"channels-last, at a stride", kBf16, {2, 40, 5, 7}, 16, kCroppedNhwc, kCroppedNhwc, {2, 2}},
      {"H and W swapped", kBf16, {2, 8, 5, 12}, 8, kTransposed},
      {"a transposed weight", kBf16, {1, 40, 4, 4}, 72, kNchw, kNchw, {1, 1}, kWeightByColumns},
      {"from contiguous to channels-last", kBf16, {2, 40, 4, 4}, 16, kNchw, kNhwc},
      {"more tiles of pixels than a GPU has dies", kBf16, {1, 8, 36, 32}, 136},
      {"no input channels", kBf16, {2, 0, 3, 3}, 5},
      {"the scalar path", kBf16, {2, 40, 4, 4}, 40, kNchw, kNchw, {1, 1}, kNchw, KernelPath::scalar},
      {"the scalar path, cropped",
       kBf16,
       {2, 35, 3, 3},
       9,
       kCropped,
       kNchw,
       {1, 1},
       kNchw,
       KernelPath::scalar},
      {"fp16", DType::f16, {2, 40, 4, 4}, 24},
      {"fp32", DType::f32, {2, 36, 5, 8}, 36},
      {"fp32, cropped, at a stride", DType::f32, {2, 35, 5, 4}, 7, kCropped, kNchw, {2, 1}},
  };
  for (const Case& test : cases) {
    INFO(std::string(test.name));
    check_forward(test);
    if (suits_hopper(test)) check_forward(test, true);
  }
}

TEST_CASE("conv1x1: persistent workgroups take several tiles, with each loader") {
  const Case cases[] = {
      {"channels-last", kBf16, {1, 40, 20, 25}, 72, kNhwc, kNhwc},
      {"contiguous, in one step", kBf16, {3, 8, 12, 12}, 24},
      {"gathered", kBf16, {3, 40, 9, 15}, 72, kCropped},
      {"whole images", kBf16, {7, 72, 7, 7}, 72},
  };
  for (const Case& test : cases) {
    INFO(std::string(test.name));
    check_forward(test);
  }
}

TEST_CASE("conv1x1: the gradients equal the reference in every layout") {
  const Case cases[] = {
      {"contiguous", kBf16, {3, 136, 4, 4}, 40},
      {"channels-last, at a stride", kBf16, {2, 24, 9, 7}, 136, kNhwc, kNhwc, {2, 2}},
      {"odd images", kBf16, {2, 24, 7, 7}, 40},
      {"layouts that differ", kBf16, {2, 16, 4, 6}, 24, kNchw, kNhwc},
      {"cropped, with odd channels", kBf16, {3, 11, 5, 7}, 9, kCropped, kCropped, {1, 2}},
      {"no input channels", kBf16, {2, 0, 4, 4}, 8},
      {"no output channels", kBf16, {2, 8, 4, 4}, 0},
      {"no pixels", kBf16, {0, 8, 4, 4}, 8},
      {"fp16", DType::f16, {2, 40, 4, 4}, 24},
      {"fp32, transposed", DType::f32, {2, 7, 5, 4}, 9, kTransposed},
  };
  for (const Case& test : cases) {
    INFO(std::string(test.name));
    check_backward(test);
    if (suits_hopper(test)) check_backward(test, true);
  }
}

TEST_CASE("conv1x1: the pipelined main loop follows jumps along the depth, in each orientation") {
  const Case cases[] = {
      {"images that end inside a step", kBf16, {3, 8, 8, 11}, 72},
      {"both along their channels, at a stride", kBf16, {2, 72, 9, 15}, 72, kCroppedNhwc, kNhwc, {2, 2}},
      {"only the gradient along its channels", kBf16, {2, 8, 8, 9}, 72, kNchw, kNhwc},
  };
  for (const Case& test : cases) {
    INFO(std::string(test.name));
    check_backward(test);
  }
}

TEST_CASE("conv1x1: subnormal fp16 values count, in every operand") {
  constexpr double kSubnormal = 0x1p-20;
  for (const auto& units :
       {std::array{kSubnormal, 16.0, 1.0}, {16.0, kSubnormal, 1.0}, {16.0, 16.0, kSubnormal}}) {
    Case test{"", DType::f16, {1, 40, 4, 4}, 24};
    test.x_unit = units[0];
    test.weight_unit = units[1];
    test.grad_unit = units[2];
    check_forward(test);
    check_backward(test);
  }
}

TEST_CASE("conv1x1: the weight's gradient adds up its splits") {
  CHECK(check_backward({"", kBf16, {5, 8, 10, 16}, 8}) > 2);
}

}  // namespace
}  // namespace hipattn::test
