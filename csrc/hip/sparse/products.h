// Sparse attention's two products, for the kernel's path.
#pragma once

#include "hip/sparse/matrix_products.h"
#include "hip/sparse/scalar_products.h"

namespace hipattn::kernels {

template <class Shape>
using HeldRows = Choose<Shape::kIsMatrix, MatrixHeldRows<Shape>, ScalarHeldRows<Shape>>;
template <class Shape>
using ColumnSums = Choose<Shape::kIsMatrix, MatrixColumnSums<Shape>, ScalarColumnSums<Shape>>;

}  // namespace hipattn::kernels
