// The target's `MatrixAtom<Type>`, from which tile/matrix_product.h builds the tile product. An atom covers a
// block of 16 rows, and a span of kSpan columns or of kSpan in depth. It gives:
//
//   row, column                         where a lane's accumulator slots lie
//   kLanesPerRow, kFirstRowPeer         how many lanes share a row, and how far apart they are
//   Left, Right                         one block's and one span's share of each operand
//   read_left, read_right               from LDS
//   gather_left                         from anywhere, in runs of kGatheredLength
//   left_from                           from an accumulator
//   right_from, right_index             from a lane's registers. They hold one or two lines, each of
//                                       one index, at the depths that `column` gives for a span's slots.
//   multiply                            adds one Left times one Right to a workgroup's sums in one span
//   kReadsAhead, keep_order, complete   how the reads from LDS and the matrix instructions are placed
//   emit                                see tile/accumulator.h
#pragma once

#include "hip/arch/target.h"

#if HIPATTN_NVIDIA
#include "hip/arch/nvidia_mma.h"
#elif defined(HIPATTN_MFMA)
#include "hip/arch/mfma.h"
#include "hip/arch/mfma_f32.h"
#elif defined(HIPATTN_WMMA)
#include "hip/arch/wmma.h"
#else
namespace hipattn::kernels {
template <DType Type>
struct MatrixAtom;  // never used: has_matrix_product is false, so every product is the scalar one
}  // namespace hipattn::kernels
#endif
