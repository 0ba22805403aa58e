// Where the keys of a cache lie, for main loops that can't wait for the block table. Each key is looked up by
// one thread, a step ahead, so that any page size costs the same:
//
//   LDS    the offset in bytes of each of `Keys` keys in K, and then in V; for two tiles
//
//   offsets.look_up(first);
//   ...
//   offsets.publish(first);     // and then a barrier
//
// The tiles start `Stride` keys apart. Keys past the end stand for the last one.
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/sequence.h"

namespace hipattn::kernels {

template <int Keys, int Stride = Keys>
class KeyOffsets {
 public:
  static constexpr int kBytes = key_offsets_bytes(Keys);

  // `own` is the key of each tile that this thread looks up.
  HIPATTN_DEVICE KeyOffsets(const AttentionArgs& args, const Tokens& tokens, int own, char* lds)
      : table_(args.batch.block_table),
        page_size_(args.batch.page_size),
        pages_(args.batch.key_batches),
        k_(args.k),
        v_(args.v),
        tokens_(tokens),
        own_(own),
        offsets_(reinterpret_cast<int64_t*>(lds)),
        page_(tokens.batch) {}

  HIPATTN_DEVICE void end_at(int end) { tokens_.length = end; }

  HIPATTN_DEVICE void look_up(int first) {
    if (is_paged()) page_ = table_.at(tokens_.batch, page_size_.quotient(position(first)));
  }

  // Says whether the page exists. One that doesn't gives way to one that does.
  HIPATTN_DEVICE bool publish(int first) const {
    const int slot = is_paged() ? page_size_.remainder(position(first)) : position(first);
    const int page = clamp_to(page_, 0, pages_ - 1);
    const int shift = is_fp8(k_.dtype) ? 0 : 1;
    in_tile(of(false), first)[own_] = offset_in(k_, page, slot) << shift;
    in_tile(of(true), first)[own_] = offset_in(v_, page, slot) << shift;
    return page == page_;
  }

  // Of the first tile in LDS. `in_tile` gives those of any.
  HIPATTN_DEVICE int64_t* of(bool values) const { return offsets_ + (values ? Keys : 0); }
  static HIPATTN_DEVICE int64_t* in_tile(int64_t* offsets, int first) {
    return offsets + static_cast<unsigned>(first) / Stride % 2 * (2 * Keys);
  }

 private:
  // gfx11's compiler adds a product's upper word by a 64-bit instruction with half of an operand unset. If a
  // load is on its way to that VGPR, the step waits for all its loads.
  static HIPATTN_DEVICE int64_t offset_in(const HeadsView& view, unsigned page, unsigned slot) {
    if constexpr (kFamily != Family::rdna3) return view.offset(page, slot, 0);
    const auto times = [](unsigned index, uint64_t stride) HIPATTN_LAMBDA {
      const uint32_t upper = recomputed(static_cast<int>(index * static_cast<uint32_t>(stride >> 32)));
      return uint64_t{index} * static_cast<uint32_t>(stride) + (uint64_t{upper} << 32);
    };
    return static_cast<int64_t>(times(page, view.batch_stride) + times(slot, view.position_stride));
  }

  HIPATTN_DEVICE bool is_paged() const { return table_.data != nullptr; }
  HIPATTN_DEVICE int position(int first) const {
    return tokens_.first + min_of(first + own_, tokens_.length - 1);
  }

  HotArgument<TableView<int32_t>> table_;
  HotArgument<Divisor> page_size_;
  HotArgument<int> pages_;
  HotArgument<HeadsView> k_, v_;
  Tokens tokens_;
  int own_;
  int64_t* offsets_;
  int page_;
};

// Where one head starts in a cache of 16-bit or fp8 values.
HIPATTN_DEVICE const char* head_in_cache(const HeadsView& view, int head) {
  return static_cast<const char*>(view.data) + (view.offset(0, 0, head) << (is_fp8(view.dtype) ? 0 : 1));
}

}  // namespace hipattn::kernels
