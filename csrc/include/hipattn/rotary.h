// Rotary position embedding: each pair of columns (x, y) becomes (x cos - y sin, y cos + x sin).
#pragma once

#include <cstdint>
#include <optional>

#include "hipattn/plan.h"
#include "hipattn/queue.h"
#include "hipattn/tensor.h"

namespace hipattn {

// A token's position is its place in its sequence, plus that sequence's entry of `first_positions`. Where the
// tables have no such row, its rotated columns are NaN.
struct RotaryParams {
  TensorView<4> x;  // [B, S, H, D]: f16, bf16 or f32
  // [positions, pairs], of any float type. The first 2 * pairs columns are rotated, and the rest copied.
  TensorView<2> cos, sin;
  bool interleaved = false;  // pairs are neighbours, and not half of the rotated columns apart
  bool conjugate = false;    // turns the other way, which is the backward pass

  std::optional<TensorView<1>> first_positions;  // i32 or i64 [sequences]
  // i32 [sequences + 1], where packed sequences start, with B = 1. A token outside them all is copied.
  std::optional<TensorView<1>> offsets;

  TensorView<4> out;  // like x. It may be exactly x, and may overlap nothing else.
};

struct RotaryPlan {
  int64_t workspace_bytes = 0;  // always 0

  // Internal.
  Launch rotation;
  detail::PlanBasis<RotaryParams> basis;
};

// These act as attention's do, and a plan serves any strides with the same bits. There is no product, so
// every path runs the same kernel.
RotaryPlan plan_rotary(const RotaryParams& params, const Device& device,
                       KernelPath path = KernelPath::automatic);

Explanation explain_rotary(const RotaryParams& params, const Device& device,
                           KernelPath path = KernelPath::automatic);

void launch_rotary(const RotaryParams& params, const RotaryPlan& plan, void* workspace, Queue& queue);

}  // namespace hipattn
