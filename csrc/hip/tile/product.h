// The tile product, which is all that a kernel body knows of matrix units. A wavefront owns some rows of the
// result:
//
//   using Product = TileProduct<Type, Path>;
//   Accumulator<Product, Rows, Columns> sums{};
//   Product::multiply(sums, left, right);      // sums[r][c] += the sum over d of left(r, d) * right(c, d)
//
// `right` comes from an LdsTile, by `rows_from` or `columns_from`. So may `left`, or else from
//
//   Product::hold<Rows>(lds_operand)           for one that many products use; its tile must stay as it is
//   Product::as_operand(accumulator, scratch)  rounded to Type, through scratch_bytes of the workgroup's LDS
//   ResidentOperand                            loaded from global memory
//
// Rows, columns and depths come in multiples of 16, and the last two in multiples of 32 for 16-bit MFMA. The
// whole wavefront makes each call.
#pragma once

#include "hip/tile/accumulator.h"
#include "hip/tile/matrix_product.h"
#include "hip/tile/scalar_product.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path>
using TileProduct =
    Choose<ProductKind{kFamily, Path, Type}.is_matrix(), MatrixProduct<Type>, ScalarProduct<Type>>;

}  // namespace hipattn::kernels
