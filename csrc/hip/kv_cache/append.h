// Writes new keys and values into a cache, and rotated queries into a temporary. Path, size and variant mean
// nothing to it.
//
// A workgroup takes whole rows of one of the three tensors, and a thread 16 bytes of a row. It uses no LDS.
#pragma once

#include "hip/attention/sequence.h"
#include "hip/kv_cache/rotary.h"
#include "hip/tile/fp8.h"

namespace hipattn::kernels {

template <DType Type, KernelPath, int, int>
class CacheAppend {
  static constexpr int kLength = kChunkLength<Type>;

 public:
  using Args = AppendArgs;
  static constexpr int kThreads = kAppendThreads;
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    const RowCopy& copy = args.copies[(workgroup >= args.copies[1].first_workgroup) +
                                      (workgroup >= args.copies[2].first_workgroup)];
    int index = static_cast<int>(workgroup - copy.first_workgroup) * copy.rows_per_workgroup() +
                (thread_index() >> copy.row_shift);
    const int column = (thread_index() & ((1 << copy.row_shift) - 1)) * kLength;
    if (index >= copy.rows || column >= copy.columns) return;
    const int head = copy.heads.take_from(index);
    const int token = copy.tokens.take_from(index);
    const int sequence = index;

    const auto* row =
        static_cast<const Element<Type>*>(copy.from.data) + copy.from.offset(sequence, token, head);
    Chunk<Type> chunk = load(copy, row, column);
    const bool has_slots = args.slots.data != nullptr;
    const int length = has_slots ? 0 : args.batch.seqlens_k.at(sequence);
    const int64_t position = int64_t{max_of(0, length)} + token * copy.position_step;
    CacheSlot slot{sequence, token};
    if (has_slots) {
      if (!find_named(args.batch, args.slots.at(sequence), slot)) return;
    } else if (copy.writes_cache && (length < 0 || !find_in_cache(args.batch, sequence, position, slot))) {
      return;
    }

    if (column < copy.rotated_columns && position < args.rotary.positions) {
      chunk = ChunkRotation<Type>(args.rotary, copy, row, column, static_cast<int>(position)).of(chunk);
    } else if (column < copy.rotated_columns) {
      // A query whose position is past the tables has no right value. These bits are NaN in both 16-bit
      // types.
      for (uint32_t& word : chunk.word) word = Type == DType::f32 ? 0x7fc00000U : 0x7fc07fc0U;
    }
    const int64_t offset = copy.to.offset(slot.batch, slot.position, head);
    if constexpr (Type != DType::f32) {
      if (is_fp8(copy.to.dtype))
        return store(copy, offset, column,
                     quantize(chunk, descale_of(copy.descale, sequence, head), copy.to.dtype));
    }
    store(copy, offset, column, chunk);
  }

 private:
  struct CacheSlot {
    int batch, position;
  };

  static HIPATTN_DEVICE bool find_named(const BatchArgs& batch, int64_t number, CacheSlot& slot) {
    if (number < 0 || number >= batch.key_capacity) return false;
    slot.batch = static_cast<int>(number);
    slot.position = batch.page_size.take_from(slot.batch);
    return true;
  }

  // A token that has no slot is dropped. Attention then finds the same fault, and gives NaN.
  static HIPATTN_DEVICE bool find_in_cache(const BatchArgs& batch, int sequence, int64_t position,
                                           CacheSlot& slot) {
    if (position >= batch.key_capacity) return false;
    slot = {sequence, static_cast<int>(position)};
    if (batch.block_table.data != nullptr) {
      int entry = slot.position;
      slot.position = batch.page_size.take_from(entry);
      slot.batch = batch.block_table.at(sequence, entry);
    } else if (batch.cache_index.data != nullptr) {
      slot.batch = batch.cache_index.at(sequence);
    }
    return Range{0, batch.key_batches}.contains(slot.batch);
  }

  static HIPATTN_DEVICE Chunk<Type> load(const RowCopy& copy, const Element<Type>* row, int column) {
    if (copy.from.access == Access::chunks && column + kLength <= copy.columns) {
      return Chunk<Type>::load(row + column);
    }
    Chunk<Type> chunk{};
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) {
      chunk.insert(e, row[min_of(column + e, copy.columns - 1) * copy.from.column_stride]);
    }
    return chunk;
  }

  static HIPATTN_DEVICE Fp8Run<kLength> quantize(const Chunk<Type>& chunk, float descale, DType format) {
    Fp8Run<kLength> codes{};
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e)
      codes.insert(e, float_to_fp8(to_float<Type>(chunk[e]) / descale, format));
    return codes;
  }

  template <DType Stored>
  static HIPATTN_DEVICE void store(const RowCopy& copy, int64_t offset, int column,
                                   const Run<Stored, kLength>& chunk) {
    auto* row = static_cast<Element<Stored>*>(copy.to.data) + offset;
    if (copy.to.access == Access::chunks && column + kLength <= copy.columns)
      return chunk.store(row + column);
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) {
      if (column + e < copy.columns) row[(column + e) * copy.to.column_stride] = chunk[e];
    }
  }
};

}  // namespace hipattn::kernels
