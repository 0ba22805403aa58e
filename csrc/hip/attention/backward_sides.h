// What differs between a backward workgroup that owns queries and one that owns keys. With
//
//                  first owned   second owned   first streamed   second streamed
//   query side         Q             dO              K                 V
//   key side           K             V               Q                 dO
//
// both sides get scores from the two firsts, and dP from the two seconds.
#pragma once

#include "hip/attention/backward_tiles.h"
#include "hip/attention/key_tile.h"
#include "hip/attention/masking.h"

namespace hipattn::kernels {

// For a query that is not there: all its probabilities are 0.
HIPATTN_DEVICE RowTerms no_row_terms() { return {0, kInfinity, 0, 0}; }

template <class Scores, int Rows>
class QuerySide {
 public:
  using Owned = QueryTile<Rows>;

  // `streamed_head` is the head of K and V.
  HIPATTN_DEVICE QuerySide(const BackwardArgs& args, const Owned& owned, int first_row, int /*streamed_head*/,
                           char* /*terms_lds*/)
      : args_(args), owned_(owned), first_row_(first_row) {
    const Tokens& tokens = owned.sequence().queries;
    bool is_saturated = false;
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      const int row = recomputed(first_row_ + Scores::row(r));
      const QueryRow query = owned.at(row);
      terms_[r] = no_row_terms();
      if (row < owned.real_rows()) {
        terms_[r] =
            args.row_terms[args.inputs.row_index(tokens.batch, tokens.first + query.position, query.head)];
      }
      is_saturated |= terms_[r].is_saturated();
    }
    has_saturated_row_ = any_lane(is_saturated);
  }

  static HIPATTN_DEVICE const HeadsView& owned_view(const BackwardArgs& args, bool second) {
    return second ? args.operand_grad_out : args.inputs.q;
  }
  static HIPATTN_DEVICE const HeadsView& streamed_view(const BackwardArgs& args, bool second) {
    return second ? args.inputs.v : args.inputs.k;
  }
  static HIPATTN_DEVICE const Tokens& streamed_tokens(const Sequence& sequence) { return sequence.keys; }

  HIPATTN_DEVICE void begin_terms(int /*first*/) {}
  HIPATTN_DEVICE void finish_terms() {}
  HIPATTN_DEVICE RowTerms terms(int r, int /*c*/) const { return terms_[r]; }
  // In the whole wavefront.
  HIPATTN_DEVICE bool has_saturated_row() const { return has_saturated_row_; }

  HIPATTN_DEVICE auto place(int first) const {
    return QueriesByKeys<Scores>(args_.inputs, owned_, first_row_, first);
  }

 private:
  const BackwardArgs& args_;
  const Owned& owned_;
  int first_row_;
  RowTerms terms_[Scores::kRowSlots];
  bool has_saturated_row_;
};

template <class Scores, int Rows, int Threads>
class KeySide {
  static_assert(Scores::kColumns <= Threads);

 public:
  using Owned = KeyTile<Rows>;

  // `streamed_head` is the head of Q and dO.
  HIPATTN_DEVICE KeySide(const BackwardArgs& args, const Owned& owned, int first_row, int streamed_head,
                         char* terms_lds)
      : args_(args),
        owned_(owned),
        first_row_(first_row),
        head_(streamed_head),
        lds_(reinterpret_cast<RowTerms*>(terms_lds)) {}

  static HIPATTN_DEVICE const HeadsView& owned_view(const BackwardArgs& args, bool second) {
    return second ? args.inputs.v : args.inputs.k;
  }
  static HIPATTN_DEVICE const HeadsView& streamed_view(const BackwardArgs& args, bool second) {
    return second ? args.operand_grad_out : args.inputs.q;
  }
  static HIPATTN_DEVICE const Tokens& streamed_tokens(const Sequence& sequence) { return sequence.queries; }

  // The streamed queries' terms go to LDS beside Q, like a TileLoader's tile.
  HIPATTN_DEVICE void begin_terms(int first) {
    const Tokens& tokens = owned_.sequence().queries;
    const int query = first + thread_index();
    staged_ = no_row_terms();
    if (thread_index() < Scores::kColumns && query < tokens.length) {
      staged_ = args_.row_terms[args_.inputs.row_index(tokens.batch, tokens.first + query, head_)];
    }
  }
  HIPATTN_DEVICE void finish_terms() {
    if (thread_index() < Scores::kColumns) lds_[thread_index()] = staged_;
  }
  // For a kernel that brings them to LDS itself.
  HIPATTN_DEVICE void read_terms_from(char* lds) { lds_ = reinterpret_cast<RowTerms*>(lds); }
  HIPATTN_DEVICE RowTerms terms(int /*r*/, int c) const { return lds_[Scores::column(c)]; }
  HIPATTN_DEVICE bool has_saturated_row() const {
    bool is_saturated = false;
    HIPATTN_UNROLL
    for (int first = 0; first < Scores::kColumns; first += kWaveSize)
      is_saturated |= lds_[(first + lane_index()) % Scores::kColumns].is_saturated();
    return any_lane(is_saturated);
  }

  HIPATTN_DEVICE auto place(int first) const {
    return KeysByQueries<Scores>(args_.inputs, owned_, first_row_, first, head_);
  }

 private:
  const BackwardArgs& args_;
  const Owned& owned_;
  int first_row_, head_;
  RowTerms* lds_;
  RowTerms staged_{};
};

}  // namespace hipattn::kernels
