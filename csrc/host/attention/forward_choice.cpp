#include "host/attention/forward_choice.h"

#include "host/attention/hook.h"
#include "host/attention/inputs.h"
#include "host/attention/kernels.h"
#include "host/common/tuning.h"

namespace hipattn::host {
namespace {

using kernels::ceil_div;
using kernels::ForwardTiles;

// Compares tiles of one main loop by the rows, padding included, that the busiest compute unit takes. The
// factors were measured on an H100.
double relative_time(const AttentionParams& params, const Device& device, const ForwardTiles& tiles) {
  constexpr int64_t kChunkLength = kernels::kChunkBytes / 2;
  const bool is_unaligned = params.k.size[3] % kChunkLength != 0 || params.v.size[3] % kChunkLength != 0;
  const int64_t workgroups = workgroup_count(params, packed_rows(params), tiles.rows());
  return static_cast<double>(ceil_div<int64_t>(workgroups, device.compute_units) * tiles.rows()) *
         (is_unaligned && !tiles.prefetches_unaligned ? 1.75 : 1);
}

// The alternative tiles are about a tenth slower on a long call, but may pad less or load unaligned rows
// sooner.
bool suits_alternative(const AttentionParams& params, const Device& device, const ForwardTiles& plain,
                       const ForwardTiles& alternative) {
  return plain.loop == alternative.loop &&
         1.1 * relative_time(params, device, alternative) < relative_time(params, device, plain);
}

// No choice may then depend on the other sequences.
bool is_batch_invariant(const AttentionParams& params) {
  return params.key_splits == 1 && (params.offsets_q || is_cache(params));
}

bool has_all_kernels(const AttentionParams& params, KernelPath path) {
  return path == KernelPath::matrix && params.q.dtype != DType::f32;
}

KernelId general_kernel(const AttentionParams& params, KernelPath path) {
  const int size = has_all_kernels(params, path) ? head_size_bucket(params, {32, 64, 96, 128, 192, 256})
                                                 : head_size_bucket(params, {32, 64, 128});
  return kGeneralForwardSpec.id(params.q.dtype, path, size, kernels::kGeneralForward);
}

KernelId choose_kernel(const AttentionParams& params, const Device& device, KernelPath path) {
  const KernelId general = general_kernel(params, path);
  if (!has_all_kernels(params, path)) return general;
  const DType dtype = general.dtype;
  const int size = general.size;
  const bool is_invariant = is_batch_invariant(params);
  const auto* hook = is_invariant ? nullptr : hook_for<AttentionHook>(device);
  const std::optional<KernelId> specialized =
      hook != nullptr ? hook->forward_kernel(params, device, packed_rows(params)) : std::nullopt;

  // The taller tiles pay when they keep the device busy. Only such calls were timed by `tune`.
  const auto keeps_busy = [&](const KernelId& kernel) {
    return is_invariant ||
           fills_tiles(params, packed_rows(params), tiles_of(device, kernel).rows(), device.compute_units);
  };
  const Needs needs = needs_of(params);
  if (!needs.are_met_by(kPlainForwardSpec)) {
    if (specialized || size <= 32 || size > 128 || !needs.are_met_by(kScoreModForwardSpec))
      return specialized.value_or(general);
    const KernelId tall =
        kScoreModForwardSpec.id(dtype, path, size <= 64 ? 64 : 128, kernels::kScoreModForward);
    return keeps_busy(tall) ? tall : general;
  }
  const KernelId plain = kPlainForwardSpec.id(dtype, path, size, kernels::kPlainForward);
  if (is_invariant) return plain;
  const KernelId alternative = kPlainForwardSpec.id(dtype, path, size, kernels::kAlternativeForward);
  const bool is_large = keeps_busy(plain);
  const bool has_alternative = (size == 64 || size == 128) && keeps_busy(alternative);
  const Candidate tuned =
      is_large ? tuned_candidate(device, {Tunable::forward, size, dtype}) : Candidate::standard;
  if (tuned == Candidate::short_tiles) return general;
  if (tuned == Candidate::alternative && has_alternative) return alternative;
  if (specialized && tuned != Candidate::portable) return *specialized;
  if (has_alternative &&
      suits_alternative(params, device, tiles_of(device, plain), tiles_of(device, alternative)))
    return alternative;
  return is_large ? plain : general;
}

// Packed sequences in pages always have one. Others repay its launch only if they may differ in length, and a
// workgroup could be left alone with many keys.
bool needs_list(const AttentionParams& params, const Device& device) {
  if (params.offsets_q) return params.block_table.has_value();
  if (!params.seqlens_k || params.q.size[0] == 1 || params.key_splits > 0 || params.mask || params.block_mask)
    return false;
  constexpr int64_t kKeysWorthALaunch = 1024;
  const int64_t heads = std::max<int64_t>(1, params.q.size[0] * params.k.size[2]);
  return key_capacity(params) > kKeysWorthALaunch * std::max<int64_t>(1, 2 * device.compute_units / heads);
}

// With no more queries than sequences, nearly all have one. The decode kernel takes any others too, if
// slowly.
bool has_only_few_rows(const AttentionParams& params) {
  return packed_rows(params) <= kFewRows || (params.offsets_q && params.q.size[1] <= sequence_count(params) &&
                                             group_size(params) <= kFewRows && !is_batch_invariant(params));
}

// For a kernel whose tiles fill the device: whether one long sequence would leave most of it idle. A prompt
// that is a large share of the cache has sequences of about its own length.
bool may_idle_beside_longest(const AttentionParams& params, const Device& device, const KernelId& kernel) {
  const int64_t tiles = ceil_div<int64_t>(packed_rows(params), tiles_of(device, kernel).rows());
  return 4 * tiles * params.k.size[2] < device.compute_units && 16 * params.q.size[1] <= key_capacity(params);
}

}  // namespace

ForwardKernels choose_forward_kernels(const AttentionParams& params, const Device& device, KernelPath path) {
  const KernelId usual = choose_kernel(params, device, path);
  if (!is_cache(params)) return {usual};
  const bool is_listed = needs_list(params, device);
  const Needs needs = needs_of(params);
  const int size = head_size_bucket(params, {64, 128, 256});
  const auto cache_kernel = [&](int variant) {
    return kCacheForwardSpec.id(params.q.dtype, path, size, variant);
  };
  // The decode kernel sums Q K^T in its own order, which a backward pass could not repeat.
  const bool has_cache_kernels = has_all_kernels(params, path) && size <= kernels::kLargestPagedSize &&
                                 needs.are_met_by(kCacheForwardSpec) && !params.softmax_state &&
                                 !params.out_residual;
  std::optional<KernelId> decode;
  if (has_cache_kernels) decode = cache_kernel(kernels::decode_variant(params.k.dtype));
  // An engine cuts a prompt into chunks by the rest of the batch, so every row must take the same kernel.
  if (is_batch_invariant(params) && params.offsets_q) decode.reset();

  if (usual.is_specialized && !is_listed) return {usual};
  if (decode && has_only_few_rows(params)) return {*decode, std::nullopt, is_listed};
  const bool repays_list = is_listed && has_cache_kernels && may_idle_beside_longest(params, device, usual);
  if (usual.variant != kernels::kGeneralForward && !repays_list) return {usual};
  if (!params.offsets_q) decode.reset();
  if (has_cache_kernels)
    return {cache_kernel(needs.has(kFp8Kv) ? kernels::kFp8PagedForward : kernels::kPagedForward), decode,
            is_listed};

  KernelId general = general_kernel(params, path);
  // Pages with dropout, for one, need the size that still serves caches.
  if (has_all_kernels(params, path) && (is_listed || needs.has(kPagedKv) || needs.has(kFp8Kv)))
    general.size = kernels::kAnyHeadSize;
  return {general, std::nullopt, is_listed};
}

ForwardTiles tiles_of(const Device& device, const KernelId& kernel) {
  if (const auto* hook = hook_for<AttentionHook>(kernel)) return hook->forward_tiles(kernel);
  return kernels::forward_tiles({device.family, kernel.path, kernel.dtype}, kernel.size, kernel.variant);
}

}  // namespace hipattn::host
