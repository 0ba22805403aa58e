// Quantises keys into fp8 records (records.h). Its template arguments mean nothing to it.
//
// A workgroup takes one token, and a thread 8 of its codes. It uses no LDS.
#pragma once

#include "hip/sparse/records.h"
#include "hip/sparse/strided_row.h"
#include "hip/tile/fp8.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
class RecordAppend {
  using Values = Chunk<DType::bf16>;

 public:
  using Args = RecordAppendArgs;
  static constexpr int kThreads = kRecordAppendThreads;
  static constexpr int kWorkgroupsPerCu = 16;

  static HIPATTN_DEVICE void run(const Args& args, unsigned token, char* /*lds*/) {
    const int64_t at = token * args.slot_stride;
    const int64_t slot = args.has_long_slots ? static_cast<const int64_t*>(args.slots)[at]
                                             : static_cast<const int32_t*>(args.slots)[at];
    if (slot < 0 || slot >= args.capacity) return;
    const RecordAppend append(args, token, static_cast<int>(slot));
    append.write_codes();
    append.write_rotary();
  }

 private:
  HIPATTN_DEVICE RecordAppend(const Args& args, unsigned token, int slot)
      : args_(args),
        layout_(record_layout(args.head_size)),
        key_(StridedRow<DType::bf16>::of(args.keys, args.keys.offset(0, token, 0), args.head_size)),
        slot_(args.page_size.remainder(slot)),
        row_(static_cast<uint8_t*>(args.cache.data) +
             args.cache.offset(args.page_size.quotient(slot), slot_, 0)) {}

  HIPATTN_DEVICE Values read(int column) const {
    return args_.keys.access == Access::chunks ? key_.read<true>(column) : key_.read<false>(column);
  }

  template <int Count>
  HIPATTN_DEVICE void write(int first, const Fp8Run<Count>& bytes) const {
    if (args_.has_whole_chunks) return bytes.store(row_ + first);
    HIPATTN_UNROLL
    for (int byte = 0; byte < Count; ++byte)
      row_[layout_.strided(first + byte, args_.cache.position_stride, args_.cache.column_stride)] =
          bytes[byte];
  }

  // The least power of two, from 2^-13 up, under which the values fit. vLLM stops e4m3fnuz at 224.
  HIPATTN_DEVICE uint32_t scale_exponent(const Values& values) const {
    float largest = 0;
    HIPATTN_UNROLL
    for (int e = 0; e < Values::kLength; ++e)
      largest = larger(largest, magnitude(to_float<DType::bf16>(values[e])));
    largest = reduce_lanes<1, 8>(largest, Larger{});
    const float of_128 = reduce_lanes<8, 2>(largest, Larger{});
    const float least =
        (layout_.is_v4() ? largest : of_128) / (args_.cache.dtype == DType::e4m3fnuz ? 224.0F : 448.0F);
    return clamp_to((bit_cast<uint32_t>(least) + 0x7fffff) >> 23, 127U - 13, 254U);
  }

  HIPATTN_DEVICE void write_codes() const {
    const int column = thread_index() * Values::kLength;
    const Values values = read(column);
    const uint32_t exponent = scale_exponent(values);
    Fp8Run<Values::kLength> codes{};
    HIPATTN_UNROLL
    for (int e = 0; e < Values::kLength; ++e)
      codes.insert(e, float_to_fp8(to_float<DType::bf16>(values[e]) / bit_cast<float>(exponent << 23),
                                   args_.cache.dtype));
    if (column < layout_.codes) write(layout_.first_code(slot_) + column, codes);
    const int scale = column >> layout_.log2_codes_in_scale;
    if (column != scale << layout_.log2_codes_in_scale) return;
    const int first_scale = layout_.first_scale(slot_, args_.page_size.value);
    if (layout_.is_v4()) {
      write(first_scale + scale, Fp8Run<1>{column < layout_.codes ? exponent : 0});
    } else {
      write(first_scale + 4 * scale, Fp8Run<4>{exponent << 23});
    }
  }

  HIPATTN_DEVICE void write_rotary() const {
    const int column = thread_index() * Values::kLength;
    if (column < RecordLayout::kRotaryColumns)
      write(layout_.first_rotary(slot_) + 2 * column,
            bit_cast<Fp8Run<kChunkBytes>>(read(layout_.codes + column)));
  }

  const Args& args_;
  RecordLayout layout_;
  StridedRow<DType::bf16> key_;
  int slot_;
  uint8_t* row_;
};

}  // namespace hipattn::kernels
