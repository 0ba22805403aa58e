// What product_test.cpp passes to product_probe.h.
#pragma once

#include "hip/tile/layout.h"

namespace hipattn::kernels {

inline constexpr int kProbeSize = 64;

enum ProbeForm : int { kResidentLeft, kTransposedLeft };

struct ProbeArgs {
  const void *left, *right;  // dense [rows, columns], which the kernel extends with zeros
  int rows, columns;
  Access access;
  void *first, *second;  // [kProbeSize, kProbeSize]
  float* row_max;
};

}  // namespace hipattn::kernels
