// The indexer's score kernels, what each supports, and the choice between them.
#pragma once

#include "hip/indexer/tiles.h"
#include "hipattn/indexer.h"
#include "host/common/features.h"
#include "host/common/path_choice.h"

namespace hipattn::host::indexer {

inline constexpr Feature kUnroundedF32 = "float32 without round_to_half";
inline constexpr Feature kWideHeads = "head sizes over 128";
inline constexpr Feature kManyHeads = "more than 2048 heads";
inline constexpr Feature kUnalignedQueries = "a q whose heads are not aligned rows of 16-byte chunks";
inline constexpr Feature kUnalignedKeys = "unaligned keys";
inline constexpr Feature kPackedKeys = "packed pages that are not contiguous, or have unaligned scales";
inline constexpr Feature kShuffledKeys = "shuffled pages";
inline constexpr Feature kScatteredShuffle = "shuffled pages that are not contiguous";
inline constexpr Features kEveryFeature{kUnroundedF32,  kWideHeads,  kManyHeads,    kUnalignedQueries,
                                        kUnalignedKeys, kPackedKeys, kShuffledKeys, kScatteredShuffle};

// The first two give the same bits.
inline constexpr KernelSpec kPipelined{
    "pipelined", "hip/indexer/scores_pipelined.h", "PipelinedIndexerScores", {kShuffledKeys}};
inline constexpr KernelSpec kGeneral{"general", "hip/indexer/scores.h", "IndexerScores", kEveryFeature};
inline constexpr KernelSpec kRocwmma{"rocwmma", "hip/indexer/scores_rocwmma.h", "IndexerRocwmma",
                                     kEveryFeature};

PathObstacles obstacles_to(const IndexerInputs& inputs, const Device& device);

// What the inputs need of a matrix kernel that multiplies this type.
Needs needs_of(const IndexerInputs& inputs, const Device& device, DType multiplied);

KernelId choose_kernel(const IndexerInputs& inputs, const Device& device, KernelPath path);

// The instance of kGeneral that takes the same types as `kernel`.
KernelId general_kernel(const KernelId& kernel);

kernels::IndexerTiles tiles_of(const KernelId& kernel, const Device& device);

}  // namespace hipattn::host::indexer
