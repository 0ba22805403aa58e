// What an autograd function keeps for backward, and how it learns of a change in place where torch would not
// tell: under saved-tensor hooks, such as a checkpoint's, torch checks no version.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <bitset>

namespace torch::autograd {
struct AutogradContext;
}

namespace hipattn::ops {

// Places among the saved values.
using Places = std::bitset<32>;

void save(torch::autograd::AutogradContext* context, torch::jit::Stack values);

// Throws if a tensor was changed in place since it was saved, unless this pass leaves its elements `unread`.
// Compiled autograd traces this with fake tensors, so there the check joins the graph, and the last tensor is
// a copy that depends on it. So save a small tensor last, and pass it to the backward op.
torch::jit::Stack saved_in(torch::autograd::AutogradContext* context, Places unread = {});

// An alias of `output` to `save`. A change to `output` is then no error, and `output_is_intact` reports it.
at::Tensor watch_output(torch::autograd::AutogradContext* context, const at::Tensor& output);

// False also where it can't be known, as in a graph of compiled autograd, which serves later steps too.
bool output_is_intact(torch::autograd::AutogradContext* context);

}  // namespace hipattn::ops
