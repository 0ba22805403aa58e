// Streams q through two stages of LDS, with no branch, where its heads are rows of aligned chunks. A stage
// holds kStepHeads heads of one token. Heads and columns past the end are zeros.
#pragma once

#include "hip/arch/bounded_buffer.h"
#include "hip/indexer/shape.h"

namespace hipattn::kernels {

template <class Shape>
class AlignedQueries {
  using Tile = typename Shape::QueryTile;
  using Stored = Element<Shape::kStored>;
  using Piece = StoredChunk<Shape::kType, Shape::kStored>;
  using Part = typename Piece::Part;
  static constexpr int kStageBytes = Shape::kTiles.stage_bytes();
  static constexpr int kPiecesInRow = Tile::kColumns / Piece::kLength;
  static constexpr int kPassRows = Shape::kThreads / kPiecesInRow;
  static constexpr int kPasses = kStepHeads / kPassRows;
  static_assert(kPasses * kPassRows == kStepHeads &&
                kStepHeads * kMaxWholeRowStride * sizeof(Stored) < kAbsent);

 public:
  static constexpr bool kDirect = kCopiesDirectly && Shape::kStored == Shape::kType;

  HIPATTN_DEVICE AlignedQueries(const IndexerScoresArgs& args, int batch, int first_token, char* lds)
      : q_(args.q.address<Stored>(batch, first_token)),
        token_stride_(args.q.stride[1]),
        head_stride_(static_cast<uint32_t>(args.q.stride[2])),
        format_(args.q.dtype),
        lds_(lds) {
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      offsets_[pass] =
          column() < args.head_size ? (row(pass) * head_stride_ + column()) * sizeof(Stored) : kAbsent;
    }
  }

  // Starts to read `count` heads, from none to a step's. Nobody may still be reading `stage` if the copy is
  // direct.
  HIPATTN_DEVICE void fetch([[maybe_unused]] int stage, int token, int first_head, int count) {
    const BoundedBuffer heads{q_ + static_cast<uint32_t>(token) * token_stride_ +
                                  uint64_t{head_stride_} * static_cast<uint32_t>(first_head),
                              count * head_stride_ * uint32_t{sizeof(Stored)}};
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if constexpr (kDirect) {
        copy_async<kChunkBytes>(place(stage, pass),
                                add_bytes(static_cast<const char*>(heads.base), offsets_[pass]),
                                offsets_[pass] < heads.bytes);
      } else {
        HIPATTN_UNROLL
        for (int p = 0; p < Piece::kParts; ++p)
          pieces_[pass].part[p] = heads.load<Part>(offsets_[pass] + p * sizeof(Part));
      }
    }
  }

  // After the next workgroup_sync, everybody may read the stage.
  HIPATTN_DEVICE void deliver([[maybe_unused]] int stage) const {
    if constexpr (kDirect) {
      wait_for_copies();
    } else {
      HIPATTN_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) pieces_[pass].convert(format_).store(place(stage, pass));
    }
  }

  HIPATTN_DEVICE auto heads(int stage) const { return tile(stage).rows_from(); }

 private:
  static HIPATTN_DEVICE unsigned thread() { return static_cast<unsigned>(thread_index()); }
  static HIPATTN_DEVICE int row(int pass) {
    return static_cast<int>(thread() / kPiecesInRow) + pass * kPassRows;
  }
  static HIPATTN_DEVICE int column() { return static_cast<int>(thread() % kPiecesInRow) * Piece::kLength; }

  HIPATTN_DEVICE Tile tile(int stage) const { return Tile(lds_ + stage * kStageBytes); }
  HIPATTN_DEVICE Element<Shape::kType>* place(int stage, int pass) const {
    return tile(stage).row_major(row(pass), column());
  }

  const Stored* q_;
  int64_t token_stride_;
  uint32_t head_stride_;
  DType format_;
  char* lds_;
  uint32_t offsets_[kPasses];
  Piece pieces_[kDirect ? 1 : kPasses] = {};
};

}  // namespace hipattn::kernels
