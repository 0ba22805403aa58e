// A step of decoding: appends new keys and values to a cache, and then attends to it.
#pragma once

#include "hipattn/attention.h"

namespace hipattn {

// `k` and `v` are the cache, and `seqlens_k` counts the positions that are in use before the call.
// `appended_keys` stays 0: new_k gives it.
struct KvCacheParams : AttentionParams {
  // [B, new keys, Hk, D or Dv]. Token i goes to position seqlens_k[b] + i. It is dropped if the length is
  // negative, or if its position, cache index or page is out of range: attention then gives NaN. The caches
  // may not overlap themselves, each other or any other tensor of the call, but that paged ones may be like
  // views that lie whole pages apart. An fp8 cache gets the values over their descales, rounded to nearest
  // and saturated.
  std::optional<TensorView<4>> new_k, new_v;

  // [positions, rotated columns / 2], in q's type or f32, with a row for each position of the cache. They
  // rotate new key i by row seqlens_k[b] + i. So too query i where the window has a limit, and otherwise
  // every query by row seqlens_k[b]. A query past the last row is NaN, and q itself is left as it is.
  std::optional<TensorView<2>> rotary_cos, rotary_sin;
  bool rotary_interleaved = true;  // pairs are neighbours, and not half of the rotated columns apart
};

struct KvCachePlan {
  AttentionPlan attention;
  int64_t workspace_bytes = 0;  // the rotated queries, and then attention's workspace

  // Internal.
  Launch append;  // has no workgroups when there is nothing to append or rotate
  detail::PlanBasis<KvCacheParams> basis;
};

// These three act as attention's do. Every check of the arguments comes before the cache is written.
KvCachePlan plan_kv_cache(const KvCacheParams& params, const Device& device,
                          KernelPath path = KernelPath::automatic);

Explanation explain_kv_cache(const KvCacheParams& params, const Device& device,
                             KernelPath path = KernelPath::automatic);

void launch_kv_cache(const KvCacheParams& params, const KvCachePlan& plan, void* workspace, Queue& queue);

// An append alone, to slots that the caller names. It writes as KvCacheParams says.
struct SlotAppendParams {
  TensorView<3> new_k, new_v;  // [tokens, Hk, D or Dv]
  TensorView<4> k, v;          // [pages, page size, Hk, D or Dv]
  // i32 or i64, for the first tokens or for all: page * page size + position in the page. A token whose slot
  // lies outside the cache, as -1 does, is skipped.
  TensorView<1> slots;
  std::optional<TensorView<2>> k_descale, v_descale;  // f32 [slots, Hk]
};

struct SlotAppendPlan {
  int64_t workspace_bytes = 0;

  // Internal.
  Launch append;
  detail::PlanBasis<SlotAppendParams> basis;
};

// One kernel serves every path.
SlotAppendPlan plan_slot_append(const SlotAppendParams& params, const Device& device,
                                KernelPath path = KernelPath::automatic);

Explanation explain_slot_append(const SlotAppendParams& params, const Device& device,
                                KernelPath path = KernelPath::automatic);

void launch_slot_append(const SlotAppendParams& params, const SlotAppendPlan& plan, void* workspace,
                        Queue& queue);

}  // namespace hipattn
