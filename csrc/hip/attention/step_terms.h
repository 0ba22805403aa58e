// The terms of a step's queries, for backward's pipeline. They load like a stream (stream_source.h).
#pragma once

#include "hip/arch/load_or_zeros.h"
#include "hip/attention/backward_pipeline_tiles.h"
#include "hip/attention/softmax.h"
#include "hip/attention/stream_source.h"

namespace hipattn::kernels {

// A row's scaled probabilities are 2^((score - subtrahend) * unit + offset). A moderate maximum joins the
// offset, which saves the subtraction, and costs a probability under 1 / 50 of fp16's rounding.
struct Exponent {
  float subtrahend, offset;

  template <DType Type>
  static HIPATTN_DEVICE Exponent of(const RowTerms& terms, float unit) {
    constexpr float kModerate = 64;
    const float offset = kLog2WeightScale<Type> - terms.log2_sum;
    if (magnitude(terms.max * unit) <= kModerate) return {0, fused_multiply_add(terms.max, -unit, offset)};
    return {terms.max, offset};
  }
};

// The query side keeps its own rows' terms, so nothing loads.
template <DType Type, class Scores>
class OwnedTerms {
 public:
  struct Offsets {
    float of_row[Scores::kRowSlots];
    HIPATTN_DEVICE float at(int r, int /*c*/) const { return of_row[r]; }
  };

  template <class Side>
  HIPATTN_DEVICE OwnedTerms(const Side& side, const BackwardArgs& args, const Tokens& /*queries*/,
                            int /*head*/, char* /*lds*/)
      : has_saturated_row_(side.has_saturated_row()) {
    bool subtracts = false;
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      terms_[r] = side.terms(r, 0);
      const Exponent exponent = Exponent::of<Type>(terms_[r], args.log2_unit);
      subtrahends_[r] = exponent.subtrahend;
      offsets_.of_row[r] = exponent.offset;
      subtracts |= exponent.subtrahend != 0;
    }
    has_subtrahend_ = any_lane(subtracts);
  }

  HIPATTN_DEVICE void start(int /*first*/) {}
  HIPATTN_DEVICE void begin_step(int /*next*/) {}
  HIPATTN_DEVICE void land() {}
  HIPATTN_DEVICE void end_step(int /*buffer*/) {}

  HIPATTN_DEVICE RowTerms terms(int r, int /*c*/) const { return terms_[r]; }
  HIPATTN_DEVICE float subtrahend(int r, int /*c*/) const { return subtrahends_[r]; }
  HIPATTN_DEVICE Offsets offsets() const { return offsets_; }

  // In the whole wavefront.
  HIPATTN_DEVICE bool has_subtrahend() const { return has_subtrahend_; }
  HIPATTN_DEVICE bool has_saturated_row() const { return has_saturated_row_; }

 private:
  RowTerms terms_[Scores::kRowSlots] = {};
  float subtrahends_[Scores::kRowSlots] = {};
  Offsets offsets_{};
  bool has_saturated_row_, has_subtrahend_ = false;
};

// The key side's take turns in two or three buffers in LDS. The workgroup's first `Scores::kColumns` threads
// load them, and a query that is not there has terms of 0.
template <DType Type, class Scores, int Buffers>
class StreamedTerms {
  static constexpr int kQueries = Scores::kColumns;

  // A lane reads one field of several neighbours at once.
  struct alignas(kChunkBytes) Fields {
    float subtrahend[kQueries], offset[kQueries], log2_sum[kQueries], minus_delta[kQueries],
        unscale[kQueries];
  };
  static_assert(sizeof(Fields) == kQueries * kStreamedTermsBytes);

 public:
  struct Offsets {
    float of_column[Scores::kColumnSlots];
    HIPATTN_DEVICE float at(int /*r*/, int c) const { return of_column[c]; }
  };

  template <class Side>
  HIPATTN_DEVICE StreamedTerms(const Side& /*side*/, const BackwardArgs& args, const Tokens& queries,
                               int head, char* lds)
      : source_(args.row_terms + args.inputs.row_index(queries.batch, queries.first, head)),
        length_(queries.length),
        unit_(args.log2_unit),
        buffers_(reinterpret_cast<Fields*>(lds)) {}

  HIPATTN_DEVICE void start(int first) { begin_step(first, recomputed(thread_index())); }

  HIPATTN_DEVICE void begin_step(int next, int thread = own_thread()) {
    const bool exists = thread < min_of(kQueries, length_ - next);
    staged_ = load_or_zeros<RowTerms>(source_ + next, 0, exists ? thread * sizeof(RowTerms) : kAbsent);
  }
  HIPATTN_DEVICE void land() { write(buffers_[buffer_after<Buffers>(current_)]); }
  HIPATTN_DEVICE void end_step(int buffer) { current_ = buffer; }

  // But for the maximum.
  HIPATTN_DEVICE RowTerms terms(int /*r*/, int c) const {
    return {0, fields().log2_sum[query(c)], -fields().minus_delta[query(c)], fields().unscale[query(c)]};
  }
  HIPATTN_DEVICE float subtrahend(int /*r*/, int c) const { return fields().subtrahend[query(c)]; }
  HIPATTN_DEVICE Offsets offsets() const {
    Offsets offsets;
    HIPATTN_UNROLL
    for (int c = 0; c < Scores::kColumnSlots; ++c) offsets.of_column[c] = fields().offset[query(c)];
    return offsets;
  }

  HIPATTN_DEVICE bool has_subtrahend() const {
    return any_query([&](int query) HIPATTN_LAMBDA { return fields().subtrahend[query] != 0; });
  }
  HIPATTN_DEVICE bool has_saturated_row() const {
    return any_query(
        [&](int query) HIPATTN_LAMBDA { return RowTerms{0, fields().log2_sum[query], 0, 0}.is_saturated(); });
  }

 private:
  // With wide heads, which stream 16 queries, RDNA has no VGPRs for the addresses that follow from it.
  static HIPATTN_DEVICE unsigned own_thread() {
    return is_rdna(kFamily) && kQueries == 16 ? recomputed(thread_index()) : thread_index();
  }
  template <class Holds>
  static HIPATTN_DEVICE bool any_query(const Holds& holds) {
    const unsigned lane = own_thread() % kWaveSize;
    bool found = false;
    HIPATTN_UNROLL
    for (int first = 0; first < kQueries; first += kWaveSize) found |= holds((first + lane) % kQueries);
    return any_lane(found);
  }
  static HIPATTN_DEVICE int query(int c) { return Scores::column(0) + Scores::past_first_column(c); }
  HIPATTN_DEVICE const Fields& fields() const { return buffers_[current_]; }

  HIPATTN_DEVICE void write(Fields& fields) const {
    const int own = own_thread();
    if (own >= kQueries) return;
    const Exponent exponent = Exponent::of<Type>(staged_, unit_);
    fields.subtrahend[own] = exponent.subtrahend;
    fields.offset[own] = exponent.offset;
    fields.log2_sum[own] = staged_.log2_sum;
    fields.minus_delta[own] = -staged_.delta;
    if constexpr (scales_grad_out({kFamily, KernelPath::matrix, Type})) fields.unscale[own] = staged_.unscale;
  }

  const RowTerms* source_;
  int length_;
  float unit_;
  Fields* buffers_;
  int current_ = Buffers - 1;
  RowTerms staged_{};
};

}  // namespace hipattn::kernels
