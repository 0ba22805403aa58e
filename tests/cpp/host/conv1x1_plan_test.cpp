#include <doctest/doctest.h>

#include <algorithm>

#include "hip/conv1x1/args.h"
#include "hip/conv1x1/tiles.h"
#include "hipattn/conv1x1.h"
#include "hipattn/error.h"
#include "hopper/conv1x1/tiles.h"
#include "host/conv1x1/matrix.h"
#include "host/dry_run.h"

namespace hipattn {
namespace {

using doctest::Contains;
using Shape = std::array<int64_t, 4>;

const Device kMi300 = describe_device("gfx942", 304);

Conv1x1Params dense_params(const Shape& x, int64_t channels_out, DType dtype = DType::bf16) {
  return {{dense_view<4>(nullptr, dtype, x), dense_view<2>(nullptr, dtype, {channels_out, x[1]})},
          std::nullopt,
          dense_view<4>(nullptr, dtype, {x[0], channels_out, x[2], x[3]})};
}

Conv1x1BackwardParams all_gradients(const Conv1x1Params& forward) {
  return {forward, forward.out, forward.x, forward.weight,
          dense_view<1>(nullptr, forward.x.dtype, {forward.weight.size[0]})};
}

TEST_CASE("conv1x1 plan: the pixels of the whole batch fill the tiles") {
  const Launch launch = plan_conv1x1(dense_params({128, 512, 5, 5}, 2048), kMi300).product;
  CHECK(launch.workgroups == (128 * 25 / 128) * (2048 / 128));
}

TEST_CASE("conv1x1 plan: workgroups are persistent where sets of them nearly fill the device") {
  const auto workgroups = [](int64_t filters) {
    return plan_conv1x1(dense_params({64, 64, 32, 32}, filters), kMi300).product.workgroups;
  };
  CHECK(workgroups(5 * 128) == 2 * 304 / 5 * 5);
  CHECK(workgroups(400 * 128) == 400 * 512);
}

std::string kernel_of(const Conv1x1Params& params) {
  return name_of(plan_conv1x1(params, kMi300).product.kernel);
}

TEST_CASE("conv1x1 plan: gathers only what can't be read in vectors") {
  Conv1x1Params params = dense_params({8, 64, 16, 16}, 64);
  CHECK(kernel_of(params) == "PipelinedConv1x1<bf16, matrix, 64, 1>");
  params.x.stride[0] *= 3;
  CHECK(kernel_of(params) == "PipelinedConv1x1<bf16, matrix, 64, 1>");
  alignas(16) char memory[4];
  params.x.data = &memory[2];
  CHECK(kernel_of(params) == "PipelinedConv1x1<bf16, matrix, 64, 5>");
  CHECK(kernel_of(dense_params({8, 64, 14, 14}, 64)) == "PipelinedConv1x1<bf16, matrix, 64, 1>");
  CHECK(kernel_of(dense_params({8, 64, 7, 7}, 64)) == "PipelinedConv1x1<bf16, matrix, 64, 5>");
  CHECK(kernel_of(dense_params({64, 64, 7, 7}, 1024)) == "PipelinedConv1x1<bf16, matrix, 128, 9>");
  CHECK(kernel_of(dense_params({128, 64, 7, 7}, 1028)) == "PipelinedConv1x1<bf16, matrix, 128, 5>");
  CHECK(kernel_of(dense_params({8, 63, 7, 7}, 64)) == "Conv1x1<bf16, matrix, 128, 3>");
}

TEST_CASE("conv1x1 plan: what 31-bit offsets can't address takes the general main loop") {
  CHECK(kernel_of(dense_params({15, 64, 1024, 1024}, 64)) == "PipelinedConv1x1<bf16, matrix, 64, 1>");
  CHECK(kernel_of(dense_params({16, 64, 1024, 1024}, 64)) == "Conv1x1<bf16, matrix, 128, 0>");
  const auto unsupported = explain_conv1x1(dense_params({16, 64, 1024, 1024}, 64), kMi300).unsupported;
  REQUIRE(unsupported.size() == 1);
  CHECK(unsupported[0].first == "pipelined");
  CHECK(unsupported[0].second == "operands that span 2 GiB or more");
}

TEST_CASE("conv1x1 plan: small tiles take over where their rounds end sooner") {
  CHECK(kernel_of(dense_params({56, 64, 32, 32}, 128)) == "PipelinedConv1x1<bf16, matrix, 64, 1>");
  CHECK(kernel_of(dense_params({76, 64, 32, 32}, 128)) == "PipelinedConv1x1<bf16, matrix, 128, 1>");
}

Launch hopper_launch(const Shape& x, int64_t channels_out) {
  Device hopper = describe_device("sm_90", 132);
  hopper.is_specialized = true;
  return plan_conv1x1(dense_params(x, channels_out), hopper).product;
}

TEST_CASE("conv1x1 plan: Hopper's kernel is persistent, and runs unless the weight needs gathering") {
  CHECK(name_of(hopper_launch({64, 512, 16, 16}, 512).kernel) == "HopperConv1x1<bf16, matrix, 256, 0>");
  CHECK(name_of(hopper_launch({64, 512, 16, 16}, 128).kernel) == "HopperConv1x1<bf16, matrix, 128, 0>");
  CHECK(name_of(hopper_launch({64, 512, 15, 15}, 512).kernel) == "HopperConv1x1<bf16, matrix, 256, 2>");
  CHECK(name_of(hopper_launch({64, 512, 7, 7}, 2048).kernel) == "HopperConv1x1<bf16, matrix, 256, 4>");
  CHECK(hopper_launch({64, 512, 16, 16}, 512).workgroups == 132);
  CHECK(hopper_launch({64, 512, 16, 16}, 128).workgroups == 128);
  CHECK(std::string(hopper_launch({64, 511, 16, 16}, 512).kernel.body) == "Conv1x1");
}

TEST_CASE("conv1x1 plan: the portable path leaves Hopper's kernel out") {
  Device hopper = describe_device("sm_90", 132);
  hopper.is_specialized = true;
  const Conv1x1Plan plan = plan_conv1x1(dense_params({64, 512, 16, 16}, 512), hopper, KernelPath::portable);
  CHECK(plan.path == KernelPath::matrix);
  CHECK(std::string(plan.product.kernel.body).find("Hopper") == std::string::npos);
}

TEST_CASE("conv1x1 plan: on Hopper, a few more filters widen the last tile") {
  const Launch launch = hopper_launch({64, 512, 16, 16}, 264);
  CHECK(launch.kernel.size == 256);
  CHECK(launch.workgroups == 128);
}

TEST_CASE("conv1x1 plan: only a kernel with a fixed number of stages is explained with one") {
  const auto has_stages = [](bool is_specialized) {
    Device device = describe_device("sm_90", 132);
    device.is_specialized = is_specialized;
    const auto tiles = explain_conv1x1(dense_params({64, 512, 15, 15}, 512), device).tiles;
    return std::any_of(tiles.begin(), tiles.end(), [](const auto& entry) { return entry.first == "stages"; });
  };
  CHECK(has_stages(false));
  CHECK(!has_stages(true));
}

struct HopperQueue : test::DryQueue {
  HopperQueue() {
    gpu = describe_device("sm_90", 132);
    gpu.is_specialized = true;
  }
  void launch(const Launch& launch, const void* args) override {
    lds_bytes = launch.lds_bytes;
    layout = static_cast<const kernels::HopperGemmArgs*>(args)->plan;
  }
  void run(const Shape& x, int64_t channels_out, bool channels_last) {
    Conv1x1Params params = dense_params(x, channels_out);
    for (TensorView<4>* image : {&params.x, &params.out}) {
      const auto& [batch, channels, height, width] = image->size;
      image->data = test::new_address();
      if (channels_last) image->stride = {height * width * channels, 1, width * channels, channels};
    }
    params.weight.data = test::new_address();
    launch_conv1x1(params, plan_conv1x1(params, gpu), nullptr, *this);
  }

  int lds_bytes = 0;
  kernels::HopperGemmPlan layout{};
};

TEST_CASE("conv1x1 plan: Hopper's launches lay out no more LDS than they ask for") {
  HopperQueue queue;
  for (const int64_t side : {7, 9, 14, 16}) {
    for (int64_t channels = 8; channels < 1200; channels += 64) {
      for (int64_t filters = 8; filters < 600; filters += 24) {
        queue.run({1000, channels, side, side}, filters, filters % 48 == 8);
        const int output_bytes = 128 * std::max(queue.layout.output_row_bytes, 128);
        REQUIRE(queue.layout.stages >= 2);
        REQUIRE(queue.layout.output_offset + output_bytes == queue.lds_bytes);
        REQUIRE(queue.lds_bytes <= 227 * 1024);
      }
    }
  }
}

TEST_CASE("conv1x1 plan: Hopper keeps few weights, and stores in bulk only rows that split sectors") {
  HopperQueue queue;
  queue.run({511, 40, 9, 9}, 72, true);
  CHECK(queue.layout.keeps_weights);
  CHECK(queue.layout.output_row_bytes > 0);
  queue.run({511, 40, 9, 9}, 80, true);
  CHECK(queue.layout.output_row_bytes == 0);
  queue.run({511, 4096, 9, 9}, 80, true);
  CHECK_FALSE(queue.layout.keeps_weights);
}

TEST_CASE("conv1x1 plan: Hopper leaves room in L1 for rows that split sectors, and keeps them in a full L2") {
  HopperQueue queue;
  queue.run({64, 2048, 14, 14}, 256, true);
  CHECK_FALSE(queue.layout.has_room_in_l1);
  queue.run({64, 1096, 14, 14}, 256, true);
  CHECK(queue.layout.has_room_in_l1);
  CHECK(queue.layout.evicts_pixels_first);
  queue.run({640, 1096, 14, 14}, 256, true);
  CHECK_FALSE(queue.layout.evicts_pixels_first);
}

TEST_CASE("conv1x1 plan: every launch fits LDS on every family") {
  for (const char* target :
       {"gfx90a", "gfx942", "gfx950", "gfx908", "gfx1030", "gfx1100", "gfx1201", "sm_80"}) {
    const Device device = describe_device(target, 60);
    for (const DType dtype : {DType::f16, DType::f32}) {
      for (const int64_t size : {7, 8, 255, 256}) {
        for (const int64_t channels : {63, 64}) {
          const Launch launch =
              plan_conv1x1(dense_params({64, channels, size, size}, size, dtype), device).product;
          CHECK(launch.lds_bytes <= lds_limit(device.family));
          CHECK(launch.threads % wave_size(device.family) == 0);
        }
      }
    }
  }
}

TEST_CASE("conv1x1 plan: a matrix's offsets are the tensor's, in either order of the pixels") {
  const TensorView<4> image{nullptr, DType::f16, {2, 3, 5, 8}, {int64_t{1} << 33, 1000, 3, 40}};
  for (const int run : {1, 4}) {
    const kernels::StridedMatrix matrix = host::pixel_matrix(image, run).for_kernel();
    const int strip = run == 1 ? 8 : run;
    for (int pixel = 0; pixel < 80; ++pixel) {
      const int h = pixel / strip % 5;
      const int w = pixel % 40 / (5 * strip) * strip + pixel % strip;
      CHECK(matrix.offset(pixel, 2) == 2 * (pixel / 40 * image.stride[0] + 2000 + 3 * h + 40 * w));
    }
  }
}

TEST_CASE("conv1x1 plan: an empty output has no launch") {
  CHECK(explain_conv1x1(dense_params({0, 8, 4, 4}, 8), kMi300).launches.empty());
  CHECK(explain_conv1x1(dense_params({2, 8, 4, 4}, 0), kMi300).launches.empty());
}

TEST_CASE("conv1x1 plan: a forced path is taken, or refused with the reason") {
  CHECK(plan_conv1x1(dense_params({1, 8, 4, 4}, 8), kMi300).path == KernelPath::matrix);
  CHECK(plan_conv1x1(dense_params({1, 8, 4, 4}, 8), kMi300, KernelPath::scalar).path == KernelPath::scalar);
  CHECK_THROWS_WITH_AS(plan_conv1x1(dense_params({1, 8, 4, 4}, 8), kMi300, KernelPath::rocwmma),
                       Contains("only indexer_scores"), DeviceError);
}

TEST_CASE("conv1x1 plan: bad parameters are named") {
  const auto check_refused = [](const auto& change, const char* message) {
    Conv1x1Params params = dense_params({2, 8, 4, 4}, 6);
    change(params);
    CHECK_THROWS_WITH_AS(plan_conv1x1(params, kMi300), Contains(message), InvalidArgument);
  };
  check_refused([](auto& p) { p.x.dtype = DType::i32; }, "x must be f16, bf16 or f32");
  check_refused([](auto& p) { p.x.size[2] = -1; }, "x has a negative size");
  check_refused([](auto& p) { p.weight.size[1] = 7; }, "weight must have x's 8 input channels");
  check_refused([](auto& p) { p.bias = dense_view<1>(nullptr, DType::f32, {6}); },
                "bias must have x's type, bf16");
  check_refused([](auto& p) { p.stride = {1, 0}; }, "stride must be one or two positive integers");
  check_refused([](auto& p) { p.stride = {2, 3}; }, "out must have shape [2, 6, 2, 2]");
  check_refused([](auto& p) { p.x.size[0] = int64_t{1} << 27; }, "x's number of pixels");
}

TEST_CASE("conv1x1 backward plan: launches only what the gradients asked for need") {
  Conv1x1BackwardParams params = all_gradients(dense_params({64, 256, 56, 56}, 64));
  const Conv1x1BackwardPlan plan = plan_conv1x1_backward(params, kMi300);
  CHECK(plan.clear_grad_x.workgroups == 0);
  CHECK(plan.grad_weight.workgroups >= kMi300.compute_units);
  CHECK(plan.grad_weight.workgroups <= 4 * kMi300.compute_units);

  params.grad_weight.reset();
  params.grad_bias.reset();
  const Explanation input_only = explain_conv1x1_backward(params, kMi300);
  CHECK(input_only.launches.size() == 1);
  CHECK(input_only.workspace_bytes == 0);
}

}  // namespace
}  // namespace hipattn
