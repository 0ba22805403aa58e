// The tile product and its loaders, on small integers, for which every result is exact.
#include <algorithm>
#include <cmath>

#include "kernels/product_probe_args.h"
#include "support/support.h"

namespace hipattn::test {
namespace {

constexpr int kSize = kernels::kProbeSize;

Values small_integers(int count, uint64_t seed) {
  Values values = random_values(DType::f32, count, seed);
  for (double& value : values) value = std::round(value);
  return values;
}

void check_probe(DType dtype, KernelPath path, kernels::ProbeForm form, int rows, int columns,
                 kernels::Access access) {
  INFO(std::string(name_of(dtype)), " ", rows, "x", columns);
  const Values left = small_integers(rows * columns, 1);
  const Values right = small_integers(rows * columns, 2);
  const auto at = [&](const Values& matrix, int row, int column) {
    return row < rows && column < columns ? matrix[row * columns + column] : 0;
  };
  Values first(size_t{kSize} * kSize);
  Values second(first.size());
  Values row_max(kSize, -HUGE_VAL);
  for (int i = 0; i < kSize; ++i) {
    for (int j = 0; j < kSize; ++j) {
      double& sum = first[i * kSize + j];
      for (int d = 0; d < kSize; ++d)
        sum += (form == kernels::kResidentLeft ? at(left, i, d) : at(left, d, i)) * at(right, j, d);
      for (int d = 0; d < kSize; ++d) second[i * kSize + d] += sum * at(right, j, d);
      row_max[i] = std::max(row_max[i], sum);
    }
  }

  const Buffer left_buffer(dtype, left);
  const Buffer right_buffer(dtype, right);
  const Buffer first_buffer(dtype, int64_t{kSize} * kSize);
  const Buffer second_buffer(DType::f32, int64_t{kSize} * kSize);
  const Buffer max_buffer(DType::f32, kSize);
  const kernels::ProbeArgs args{
      left_buffer.data(),   right_buffer.data(),     rows, columns, access, first_buffer.data(),
      second_buffer.data(), max_buffer.data<float>()};
  Queue& queue = test_queue();
  const kernels::ProductKind kind{queue.device().family, path, dtype};
  queue.launch({{"kernels/product_probe.h", "ProductProbe", dtype, path, 0, form},
                1,
                2 * wave_size(kind.family),
                kind.tile_bytes(kSize, kSize, kernels::Sum::over_either) + kind.padded_bytes(kSize, kSize)},
               &args);
  CHECK_CLOSE(first_buffer.download(), first);
  CHECK_CLOSE(second_buffer.download(), second);
  CHECK_CLOSE(max_buffer.download(), row_max);
}

void check_probes(int rows, int columns, kernels::Access access) {
  check_probe(DType::f16, KernelPath::matrix, kernels::kResidentLeft, rows, columns, access);
  check_probe(DType::bf16, KernelPath::matrix, kernels::kTransposedLeft, rows, columns, access);
  check_probe(DType::f32, KernelPath::scalar, kernels::kResidentLeft, rows, columns, access);
  if (has_matrix_product(test_queue().device().family, DType::f32)) {
    check_probe(DType::f32, KernelPath::matrix, kernels::kResidentLeft, rows, columns, access);
  }
}

TEST_CASE("product: whole tiles") { check_probes(kSize, kSize, kernels::Access::chunks); }
TEST_CASE("product: tails, in chunks") { check_probes(37, 40, kernels::Access::chunks); }
TEST_CASE("product: tails, by elements") {
  check_probes(53, 59, kernels::Access::along_rows);
  check_probes(5, 3, kernels::Access::along_columns);
}

}  // namespace
}  // namespace hipattn::test
