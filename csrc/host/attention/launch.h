// The two halves of launch_attention, between which a KV cache appends.
#pragma once

#include "hipattn/attention.h"

namespace hipattn::host {

// Throws InvalidArgument.
void check_attention_launch(const AttentionParams& params, const AttentionPlan& plan, const Device& device);

void enqueue_attention(const AttentionParams& params, const AttentionPlan& plan, void* workspace,
                       Queue& queue);

}  // namespace hipattn::host
