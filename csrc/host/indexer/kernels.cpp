#include "host/indexer/kernels.h"

#include <algorithm>

#include "host/common/checks.h"
#include "host/common/tuning.h"
#include "host/indexer/hook.h"
#include "host/indexer/inputs.h"

namespace hipattn::host::indexer {

PathObstacles obstacles_to(const IndexerInputs& inputs, const Device& device) {
  const char* narrow = matrix_obstacle(device, DType::f16);
  const bool keeps_f32 = inputs.q.dtype == DType::f32 && !inputs.round_to_half;
  if (narrow == nullptr && keeps_f32)
    narrow = "it would round fp32 inputs to fp16, which needs round_to_half";
  const int64_t head_size = inputs.q.size[3];
  const bool prefers_rocwmma =
      head_size > 64 && head_size <= 128 &&
      tuned_candidate(device, {Tunable::indexer, 128, inputs.q.dtype}) == Candidate::rocwmma;
  return {keeps_f32 && has_matrix_product(device.family, DType::f32) ? nullptr : narrow,
          device.has_rocwmma ? narrow : "this build has no rocWMMA kernel for the target", prefers_rocwmma};
}

Needs needs_of(const IndexerInputs& inputs, const Device& device, DType multiplied) {
  const int64_t head_size = inputs.q.size[3];
  const int64_t head_stride = inputs.q.stride[2];
  // Heads must not overlap, as the end of a buffer hides those past the last.
  const bool has_aligned_heads = inputs.q.size[2] > 0 && head_size > 0 && has_aligned_runs(inputs.q, 3) &&
                                 head_size * element_bytes(multiplied) % kernels::kChunkBytes == 0 &&
                                 head_stride >= head_size && head_stride <= kernels::kMaxWholeRowStride;
  // Loads straight into registers need only aligned words.
  const kernels::ProductKind kind{device.family, KernelPath::matrix, multiplied};
  const int key_alignment = kind.keeps_resident_in_registers() ? int{sizeof(uint32_t)} : kernels::kChunkBytes;
  Needs needs;
  needs.add_if(multiplied == DType::f32, kUnroundedF32);
  needs.add_if(head_size > 128, kWideHeads);
  needs.add_if(padded_heads(inputs) > kernels::kMaxWorkgroupWeights, kManyHeads);
  needs.add_if(!has_aligned_heads, kUnalignedQueries);
  needs.add_if(inputs.is_packed, kPackedKeys);
  needs.add_if(inputs.is_shuffled, kShuffledKeys);
  needs.add_if(inputs.is_shuffled && inputs.k.stride[1] != head_size, kScatteredShuffle);
  needs.add_if(!has_aligned_runs(inputs.k, 2, key_alignment), kUnalignedKeys);
  return needs;
}

KernelId choose_kernel(const IndexerInputs& inputs, const Device& device, KernelPath path) {
  const int64_t head_size = inputs.q.size[3];
  const DType dtype = inputs.q.dtype;
  int size = head_size <= 128 ? 128 : 256;
  int variant = kernels::kStoredAsMultiplied;
  if (is_fp8(dtype)) {
    const bool has_units = path == KernelPath::matrix && size == 128 && inputs.k.dtype == dtype &&
                           has_matrix_product(device.family, dtype);
    if (!has_units) variant = kernels::kStoredAsFp8;
  } else if (dtype == DType::f32) {
    if (path != KernelPath::scalar && inputs.round_to_half) variant = kernels::kStoredAsF32;
  } else if (path == KernelPath::matrix && head_size <= 64) {
    size = 64;
  }
  const DType multiplied = variant == kernels::kStoredAsMultiplied ? dtype : DType::f16;
  if (path != KernelPath::matrix)
    return (path == KernelPath::rocwmma ? kRocwmma : kGeneral).id(multiplied, path, size, variant);

  const KernelId pipelined = kPipelined.id(multiplied, path, size, variant);
  const Needs needs = needs_of(inputs, device, multiplied);
  if (const auto* hook = hook_for<IndexerHook>(device)) {
    if (const std::optional<KernelId> specialized = hook->kernel(pipelined, inputs, needs))
      return *specialized;
  }
  const bool pipelines = needs.are_met_by(kPipelined) &&
                         tuned_candidate(device, {Tunable::indexer, size, dtype}) != Candidate::alternative;
  return pipelines ? pipelined : general_kernel(pipelined);
}

KernelId general_kernel(const KernelId& kernel) {
  return kGeneral.id(kernel.dtype, kernel.path, std::max(kernel.size, 128), kernel.variant);
}

kernels::IndexerTiles tiles_of(const KernelId& kernel, const Device& device) {
  return kernels::indexer_tiles(device.family, kernel.path, kernel.dtype, kernel.size, kernel.variant,
                                std::string_view(kernel.body) == kPipelined.body);
}

}  // namespace hipattn::host::indexer
