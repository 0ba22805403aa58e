// gfx950's LDS read that transposes 16-bit elements, so that a product can sum over a tile's rows.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

inline constexpr bool kReadsTransposed = kFamily == Family::cdna4;

// Each 16 lanes read a block of 4 rows x 16 columns. Lane 4 r + p names the 4 aligned elements that are
// columns 4 p to 4 p + 3 of row r, and lane c receives column c. The whole wavefront must call it.
template <DType Type>
HIPATTN_DEVICE Run<Type, 4> read_transposed(const Element<Type>* lds);

#if HIPATTN_MFMA == 4
template <DType Type>
HIPATTN_DEVICE Run<Type, 4> read_transposed(const Element<Type>* lds) {
  note_operand_read(lds, 8);
#if defined(__HIPCC__)
  using Address = __attribute__((address_space(3))) Vector<short, 4>*;
#else
  using Address = Vector<short, 4>*;
#endif
  return bit_cast<Run<Type, 4>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((Address)lds));
}
#endif

// Two such reads, as one operand of 8 rows.
template <DType Type>
HIPATTN_DEVICE Chunk<Type> read_transposed(const Element<Type>* first_rows, const Element<Type>* last_rows) {
  const Run<Type, 4> first = read_transposed<Type>(first_rows);
  const Run<Type, 4> last = read_transposed<Type>(last_rows);
  return {{first.word[0], first.word[1], last.word[0], last.word[1]}};
}

}  // namespace hipattn::kernels
