// Streams q through two stages of LDS, with no branch, where its heads are rows of aligned chunks. A stage
// holds kStepHeads heads of one token. Heads and columns past the end are zeros.
#pragma once

#include "hip/arch/bounded_buffer.h"
#include "hip/indexer/traits.h"

namespace hipattn::kernels {

template <class Traits>
class AlignedQueries {
  using Tile = typename Traits::QueryTile;
  using Stored = Element<Traits::kStored>;
  using Staged = StoredChunk<Traits::kType, Traits::kStored>;
  using Part = typename Staged::Part;
  static constexpr int kStageBytes = Traits::kTiles.stage_bytes();
  static constexpr int kChunksInRow = Tile::kColumns / Staged::kLength;
  static constexpr int kPassRows = Traits::kThreads / kChunksInRow;
  static constexpr int kPasses = kStepHeads / kPassRows;
  static_assert(kPasses * kPassRows == kStepHeads && (!Tile::kHasGaps || kPassRows % 16 == 0) &&
                kStepHeads * kMaxWholeRowStride * sizeof(Stored) < kAbsent);

 public:
  static constexpr bool kDirect = kCopiesDirectly && Traits::kStored == Traits::kType;

  HIPATTN_DEVICE AlignedQueries(const IndexerScoresArgs& args, int batch, int first_token, char* lds)
      : q_(args.q.address<Stored>(batch, first_token)),
        token_stride_(args.q.stride[1]),
        head_stride_(static_cast<uint32_t>(args.q.stride[2])),
        last_head_(args.padded_heads.value - kStepHeads),
        last_bytes_((args.heads - last_head_) * head_stride_ * uint32_t{sizeof(Stored)}),
        format_(args.q.dtype),
        lds_(lds),
        place_(recomputed(static_cast<int>(tile(0).row_major(row(0), column()) - tile(0).row_major(0, 0)))) {
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t offset = (row(pass) * head_stride_ + column()) * sizeof(Stored);
      offsets_[pass] = recomputed(static_cast<int>(column() < args.head_size ? offset : kAbsent));
    }
  }

  // Makes this token's first step the next that `fetch` reads.
  HIPATTN_DEVICE void seek(int token) {
    next_ = q_ + static_cast<uint32_t>(token) * token_stride_;
    head_ = 0;
  }

  // Starts to read the next step, if it exists. Nobody may still be reading `stage` if the copy is direct.
  HIPATTN_DEVICE void fetch([[maybe_unused]] int stage, bool exists = true) {
    const bool ends_token = head_ == last_head_;
    const uint32_t step_stride = kStepHeads * head_stride_;
    const uint32_t bytes = ends_token ? last_bytes_ : step_stride * uint32_t{sizeof(Stored)};
    const BoundedBuffer heads{next_, exists ? bytes : 0};
    next_ += ends_token ? token_stride_ - int64_t{last_head_} * head_stride_ : step_stride;
    head_ = ends_token ? 0 : head_ + kStepHeads;
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if constexpr (kDirect) {
        copy_async<kChunkBytes>(place(stage, pass),
                                add_bytes(static_cast<const char*>(heads.base), offsets_[pass]),
                                offsets_[pass] < heads.bytes);
      } else {
        HIPATTN_UNROLL
        for (int p = 0; p < Staged::kParts; ++p)
          staged_chunks_[pass].part[p] = heads.load<Part>(offsets_[pass] + p * sizeof(Part));
      }
    }
  }

  // After the next workgroup_sync, everybody may read the stage.
  HIPATTN_DEVICE void commit([[maybe_unused]] int stage) const {
    if constexpr (kDirect) {
      wait_for_copies();
    } else {
      HIPATTN_UNROLL
      for (int pass = 0; pass < kPasses; ++pass)
        staged_chunks_[pass].convert(format_).store(place(stage, pass));
    }
  }

  HIPATTN_DEVICE auto heads(int stage, int first) const { return tile(stage).rows_from(first); }

 private:
  static HIPATTN_DEVICE unsigned thread() { return static_cast<unsigned>(thread_index()); }
  static HIPATTN_DEVICE int row(int pass) {
    return static_cast<int>(thread() / kChunksInRow) + pass * kPassRows;
  }
  static HIPATTN_DEVICE int column() { return static_cast<int>(thread() % kChunksInRow) * Staged::kLength; }

  HIPATTN_DEVICE Tile tile(int stage) const { return Tile(lds_ + stage * kStageBytes); }
  HIPATTN_DEVICE Element<Traits::kType>* place(int stage, int pass) const {
    return tile(stage).row_major(pass * kPassRows, 0) + place_;
  }

  const Stored* q_;
  int64_t token_stride_;
  uint32_t head_stride_;
  int last_head_;        // the first of a token's last step
  uint32_t last_bytes_;  // of that step
  DType format_;
  char* lds_;
  int place_;  // of the thread's first chunk in a stage, in elements
  const Stored* next_ = nullptr;
  int head_ = 0;
  uint32_t offsets_[kPasses];
  Staged staged_chunks_[kDirect ? 1 : kPasses] = {};
};

}  // namespace hipattn::kernels
