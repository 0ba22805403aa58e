#include "host/kv_cache/checks.h"

#include "host/common/overlap.h"

namespace hipattn::host {
namespace {

// transformers keeps both in one pool of pages, and its table names only those that don't collide.
bool are_pages_apart(const Footprint& keys, const Footprint& values) {
  const int64_t page_bytes = keys.stride[0] * keys.element_bytes, distance = values.address - keys.address;
  return keys.stride == values.stride && keys.size == values.size && page_bytes > 0 && distance != 0 &&
         distance % page_bytes == 0;
}

}  // namespace

void check_kv_cache_params(const KvCacheParams& params) {
  require(params.appended_keys == 0, "appended_keys must be 0, as new_k gives it, but is ",
          params.appended_keys);
  require(!params.out_residual && !params.softmax_state,
          "a cache has no backward pass, and so takes no out_residual and no softmax_state");
  check_kv_cache_inputs(CppApi(), params);
}

// Workgroups read and write in no order, so what the append writes may be nothing else that the call uses.
void require_separate_caches(const KvCacheParams& params) {
  require_writable("k", params.k);
  require_writable("v", params.v);
  const Footprint keys = footprint_of("k_cache", params.k), values = footprint_of("v_cache", params.v);
  const std::vector<Footprint> read{footprint_of("q", params.q),
                                    footprint_of("k", params.new_k),
                                    footprint_of("v", params.new_v),
                                    footprint_of("rotary_cos", params.rotary_cos),
                                    footprint_of("rotary_sin", params.rotary_sin),
                                    footprint_of("cache_seqlens", params.seqlens_k),
                                    footprint_of("cache_batch_idx", params.cache_index),
                                    footprint_of("cache_leftpad", params.left_padding),
                                    footprint_of("block_table", params.block_table),
                                    footprint_of("alibi_slopes", params.alibi_slopes),
                                    footprint_of("sinks", params.sinks),
                                    footprint_of("k_descale", params.k_descale),
                                    footprint_of("v_descale", params.v_descale)};
  if (!params.block_table || !are_pages_apart(keys, values)) return require_own_memory({keys, values}, read);
  for (const Footprint& cache : {keys, values}) require_own_memory({cache}, read);
}

void require_separate_caches(const SlotAppendParams& params) {
  require_own_memory({footprint_of("k_cache", params.k), footprint_of("v_cache", params.v)},
                     {footprint_of("k", params.new_k), footprint_of("v", params.new_v),
                      footprint_of("slot_mapping", params.slots), footprint_of("k_descale", params.k_descale),
                      footprint_of("v_descale", params.v_descale)});
}

}  // namespace hipattn::host
