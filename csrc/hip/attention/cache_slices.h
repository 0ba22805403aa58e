// K and V from a cache straight into a wavefront's fragments, with no LDS between. A slice is `Keys` keys by
// `Width` columns. The lanes form a grid, as in an accumulator: those `across` have its rows, and those
// `down` share a row.
//
//   K    A lane has one or two keys of each span. The lanes down take a key's pieces of 16 bytes in turn, so
//        the depth comes in another order: see `depth_of`.
//   V    A lane has the keys whose weights it holds. The lanes across take a key's pieces in turn, and
//        transpose them in their registers. So the columns come in another order too: see `column_of`.
#pragma once

#include "hip/arch/hints.h"
#include "hip/arch/streaming_load.h"
#include "hip/tile/fp8.h"
#include "hip/tile/product.h"

namespace hipattn::kernels {

// The rows of K or V for one step, from a slice's first column.
struct CacheRows {
  const char* head;
  const int64_t* offsets;  // in bytes: see key_offsets.h
  int keys;                // these two may be more than a slice holds
  int first_column, columns;
};

// `Layout` gives each of a lane's `kRows` rows, and its place among the `kPeers` lanes that share one.
template <DType Type, DType Stored, class Layout, int Width>
class CacheSlice {
 public:
  static constexpr int kColumns = Width / Layout::kPeers;                             // of a lane
  static constexpr int kLength = min_of(kChunkLength<Stored>, kColumns & -kColumns);  // of a piece
  static constexpr int kPiecesInRow = Width / (Layout::kPeers * kLength);

  // For rows of whole, aligned chunks. A piece past the last column repeats the first piece of its row.
  HIPATTN_DEVICE void fetch(const CacheRows& rows) {
    const int first = recomputed(rows.first_column + Layout::peer() * kLength);
    uint32_t starts[kPiecesInRow];
    HIPATTN_UNROLL
    for (int p = 0; p < kPiecesInRow; ++p)
      starts[p] = first + p * kStep < rows.columns ? (first + p * kStep) * element_bytes(Stored) : 0;
    HIPATTN_UNROLL
    for (int index = 0; index < kPieces; ++index) {
      const char* row = rows.head + rows.offsets[Layout::row(index / kPiecesInRow)];
      pieces_[index] = Words::load(row + starts[index % kPiecesInRow]);
    }
  }

  // From a row-major LdsTile.
  template <class Tile>
  HIPATTN_DEVICE void read(const Tile& tile, int first_column) {
    const Element<Stored>* first = tile.row_major(Layout::row(0), first_column + Layout::peer() * kLength);
    HIPATTN_UNROLL
    for (int index = 0; index < kPieces; ++index) {
      const auto rows =
          tile.row_major(Layout::past_first_row(index / kPiecesInRow), 0) - tile.row_major(0, 0);
      pieces_[index] =
          bit_cast<Words>(Run<Stored, kLength>::load(first + rows + index % kPiecesInRow * kStep));
    }
  }

  // After `fetch`: zeroes what it repeated, which may hold an infinity that no weight of 0 would cancel.
  HIPATTN_DEVICE void trim(const CacheRows& rows) {
    const int first = recomputed(rows.first_column + Layout::peer() * kLength);
    HIPATTN_UNROLL
    for (int index = 0; index < kPieces; ++index) {
      const bool exists =
          recomputed(Layout::row(0)) + Layout::past_first_row(index / kPiecesInRow) < rows.keys &&
          first + index % kPiecesInRow * kStep < rows.columns;
      HIPATTN_UNROLL
      for (int w = 0; w < kWords; ++w) pieces_[index].word[w] = exists ? pieces_[index].word[w] : 0;
    }
  }

  // For any layout. Registers can't be indexed, so each piece enters at the end and moves down to its place.
  HIPATTN_DEVICE void gather(const CacheRows& rows, int64_t column_stride) {
    for (Words& piece : pieces_) piece = Words{};
    HIPATTN_NO_UNROLL
    for (int index = 0; index < kPieces; ++index) {
      const int key = Layout::row(index / kPiecesInRow);
      const int column = rows.first_column + Layout::peer() * kLength + index % kPiecesInRow * kStep;
      Run<Stored, kLength> run{};
      if (key < rows.keys && column < rows.columns) {
        const auto* address =
            reinterpret_cast<const Element<Stored>*>(rows.head + rows.offsets[key]) + column * column_stride;
        HIPATTN_UNROLL
        for (int e = 0; e < kLength; ++e) {
          const Element<Stored> element = *address;
          run.insert(e, column + e < rows.columns ? element : 0);
          address += column + e + 1 < rows.columns ? column_stride : 0;
        }
      }
      HIPATTN_UNROLL
      for (int to = 0; to + 1 < kPieces; ++to) pieces_[to] = pieces_[to + 1];
      pieces_[kPieces - 1] = bit_cast<Words>(run);
    }
  }

  // Two neighbours among all that the lane has of a row, as `Type`.
  HIPATTN_DEVICE uint32_t pair(int row, int index) const {
    const Words& piece = pieces_[row * kPiecesInRow + index / (kLength / 2)];
    const int own = index % (kLength / 2);
    if constexpr (is_fp8(Stored)) {
      return widen_pair<Type, Stored>(piece.word[own / 2], own % 2 == 1);
    } else {
      return piece.word[own];
    }
  }

  // Which lane of a row has a column, and where among its own.
  struct Holder {
    int peer, index;
  };
  static HIPATTN_DEVICE Holder holder_of(unsigned column) {
    return {static_cast<int>(column % kStep / kLength),
            static_cast<int>(column / kStep * kLength + column % kLength)};
  }

 private:
  static constexpr int kStep = Layout::kPeers * kLength;
  static constexpr int kPieces = Layout::kRows * kPiecesInRow;
  static constexpr int kWords = Run<Stored, kLength>::kWords;
  using Words = StreamedWords<kWords>;

  Words pieces_[kPieces];
};

template <DType Type>
struct FragmentShape {
  using Product = MatrixProduct<Type>;
  using Atom = typename Product::Atom;
  static constexpr int kSpan = Product::kSpan;
  static constexpr int kDown = Product::kLanesPerRow;
  static constexpr int kAcross = kWaveSize / kDown;
  // A lane has this many lines of a right fragment, each of this many depths.
  static constexpr int kLines = kSpan / kAcross;
  static constexpr int kDepths = kSpan / kDown;
};

template <DType Type, DType Stored, int Keys, int Width>
class KeySlice : FragmentShape<Type> {
  using Shape = FragmentShape<Type>;
  using Shape::kDepths, Shape::kLines, Shape::kSpan;
  using typename Shape::Atom, typename Shape::Product;

  struct Layout {
    static constexpr int kRows = Keys / Shape::kAcross;
    static constexpr int kPeers = Shape::kDown;
    static HIPATTN_DEVICE int peer() { return lane_index() / Product::kFirstRowPeer % kPeers; }
    static HIPATTN_DEVICE int past_first_row(int index) {
      return index / kLines * kSpan + Atom::right_index(0, index % kLines);
    }
    static HIPATTN_DEVICE int row(int index) {
      return Atom::right_index(Product::row(0), 0) + past_first_row(index);
    }
  };

 public:
  using Pieces = CacheSlice<Type, Stored, Layout, Width>;
  Pieces pieces;

  // Where Q must have a column, to meet K's.
  static HIPATTN_DEVICE int depth_of(int column) {
    const auto [peer, index] = Pieces::holder_of(column);
    return Product::column(index, peer * Product::kFirstRowPeer);
  }

  // `queries` is an operand in LDS, from this slice's first depth.
  template <class Scores, class Queries>
  HIPATTN_DEVICE void multiply(Scores& scores, const Queries& queries) const {
    HIPATTN_UNROLL
    for (int step = 0; step < Width / kSpan; ++step) {
      const typename Atom::Left left = Atom::read_left(queries, 0, step * kSpan);
      HIPATTN_UNROLL
      for (int span = 0; span < Keys / kSpan; ++span) {
        Run<Type, kDepths> lines[kLines];
        HIPATTN_UNROLL
        for (int w = 0; w < kLines * kDepths / 2; ++w) {
          const int line = w / (kDepths / 2), own = w % (kDepths / 2);
          lines[line].word[own] = pieces.pair(span * kLines + line, step * kDepths / 2 + own);
        }
        Product::template multiply_span<true>(scores, 0, span, left, Atom::right_from(lines));
      }
      // Or every fragment would be made before the first is used. gfx11's take twice the VGPRs.
      if (step % 2 == 1 || kFamily == Family::rdna3) end_batch_of_loads();
    }
    Atom::complete(scores);
  }
};

template <DType Type, DType Stored, int Keys, int Width>
class ValueSlice : FragmentShape<Type> {
  using Shape = FragmentShape<Type>;
  using Shape::kDepths, Shape::kLines, Shape::kSpan;
  using typename Shape::Atom, typename Shape::Product;

  struct Layout {
    static constexpr int kRows = Keys / Shape::kDown;
    static constexpr int kPeers = Shape::kAcross;
    static HIPATTN_DEVICE int peer() { return Product::row(0); }
    static HIPATTN_DEVICE int past_first_row(int index) { return Product::column(index, 0); }
    static HIPATTN_DEVICE int row(int index) { return Product::column(index); }
  };

 public:
  using Pieces = CacheSlice<Type, Stored, Layout, Width>;
  Pieces pieces;

  // Where the output has a column of V.
  static HIPATTN_DEVICE int column_of(int column) {
    const auto [peer, index] = Pieces::holder_of(column);
    return index / kLines * kSpan + Atom::right_index(peer, index % kLines);
  }

  // Calls `visit(column of V, sums)` for each run of 4 to `Longest` that the lane has in one of its rows of
  // the output.
  template <int Longest, class Out, class Visit>
  static HIPATTN_DEVICE void for_each_run(const Out& out, int r, const Visit& visit) {
    constexpr int kHolders = kDepths / kLines;  // the lanes across whose columns this one has summed
    constexpr int kLength = Pieces::kLength;
    constexpr bool kAreNeighbours = kFamily != Family::rdna3;
    constexpr int kRun = kAreNeighbours ? Longest : min_of(Longest, kLength);
    static_assert(kLength % 4 == 0 && kHolders * kLength % kRun == 0);
    HIPATTN_UNROLL
    for (int piece = 0; piece < Pieces::kPiecesInRow; ++piece) {
      HIPATTN_UNROLL
      for (int first = 0; first < kHolders * kLength; first += kRun) {
        float run[kRun];
        HIPATTN_UNROLL
        for (int e = 0; e < kRun; ++e) {
          const int own = piece * kLength + (first + e) % kLength;
          run[e] = out.at[r][own / kLines * kDepths + own % kLines * kHolders + (first + e) / kLength];
        }
        const int holder = first / kLength;
        const int peer =
            kAreNeighbours ? Out::lane_in_row() * kHolders + holder : 2 * holder + Out::lane_in_row();
        visit((piece * Shape::kAcross + peer) * kLength + first % kLength, run);
      }
    }
  }

  // Calls `visit(step of keys, span of the output, right fragment)`.
  template <class Visit>
  HIPATTN_DEVICE void for_each_fragment(const Visit& visit) const {
    HIPATTN_UNROLL
    for (int step = 0; step < Keys / kSpan; ++step) {
      HIPATTN_UNROLL
      for (int index = 0; index < Width / Shape::kAcross / 2; ++index) {
        Run<Type, 2> pairs[kDepths];
        HIPATTN_UNROLL
        for (int key = 0; key < kDepths; ++key) pairs[key] = {pieces.pair(step * kDepths + key, index)};
        HIPATTN_UNROLL
        for (int first = 0; first < 2; first += kLines) {
          Run<Type, kDepths> lines[kLines];
          HIPATTN_UNROLL
          for (int line = 0; line < kLines; ++line) lines[line] = kernels::column_of(pairs, first + line);
          visit(step, (2 * index + first) / kLines, Atom::right_from(lines));
        }
        end_batch_of_loads();
      }
    }
  }

  template <bool SearchesWeights = false, class Out, class Weights>
  HIPATTN_DEVICE void multiply(Out& out, const Weights& weights) const {
    for_each_fragment([&](int step, int span, const typename Atom::Right& right) HIPATTN_LAMBDA {
      HIPATTN_UNROLL
      for (int block = 0; block < Out::kRows / 16; ++block)
        Product::template multiply_span<SearchesWeights>(out, block, span, weights.fragment[block][step],
                                                         right);
    });
    Atom::complete(out);
  }
};

}  // namespace hipattn::kernels
