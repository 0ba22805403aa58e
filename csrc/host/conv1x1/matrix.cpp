#include "host/conv1x1/matrix.h"

#include <limits>

#include "hip/tile/layout.h"

namespace hipattn::host {
namespace {

using kernels::Index;
using kernels::kChunkBytes;

bool strides_are_multiples(const Axis& axis, int first_dim, int64_t length) {
  for (int dim = first_dim; dim < axis.rank(); ++dim) {
    if (axis[dim].stride % length != 0) return false;
  }
  return true;
}

// Whether the index `minor` runs in aligned vectors of `bytes`, each whole.
bool has_vectors_along(const Matrix& matrix, Index minor, int bytes) {
  const Axis& along = minor == Index::inner ? matrix.inner : matrix.outer;
  const Axis& across = minor == Index::inner ? matrix.outer : matrix.inner;
  const int length = bytes / element_bytes(matrix.dtype);
  return reinterpret_cast<uintptr_t>(matrix.data) % bytes == 0 && along[0].stride == 1 &&
         along[0].size % length == 0 && strides_are_multiples(along, 1, length) &&
         strides_are_multiples(across, 0, length);
}

int64_t step_of(const Axis& axis) {
  return axis.rank() == 0 ? std::numeric_limits<int64_t>::max() : axis[0].stride;
}

}  // namespace

void Axis::append(int64_t size, int64_t stride) {
  count_ *= size;
  if (size <= 1) return;
  if (rank_ > 0 && stride == dims_[rank_ - 1].size * dims_[rank_ - 1].stride) {
    dims_[rank_ - 1].size *= size;
  } else {
    dims_.at(rank_++) = {size, stride};
  }
}

Index Matrix::minor() const {
  for (const Index index : {Index::inner, Index::outer}) {
    if (has_vectors_along(*this, index, kChunkBytes / 2)) return index;
  }
  return step_of(inner) <= step_of(outer) ? Index::inner : Index::outer;
}

int Matrix::vector_bytes() const {
  if (outer.count() == 0 || inner.count() == 0) return kChunkBytes;
  for (const int bytes : {kChunkBytes, kChunkBytes / 2}) {
    if (has_vectors_along(*this, minor(), bytes)) return bytes;
  }
  return element_bytes(dtype);
}

bool Matrix::has_even_lines() const {
  const Axis& axis = lines();
  return axis.rank() <= 1 && axis[0].stride * element_bytes(dtype) <= std::numeric_limits<uint32_t>::max();
}

bool Matrix::lies_within(int64_t bytes) const {
  int64_t last = 0;
  for (const Axis* axis : {&outer, &inner}) {
    for (int index = 0; index < axis->rank(); ++index) {
      const Axis::Dim& dim = (*axis)[index];
      if (dim.stride >= bytes || last >= bytes) return false;
      last += (dim.size - 1) * dim.stride;
    }
  }
  return last < bytes / element_bytes(dtype);
}

bool Matrix::has_dense_images() const {
  const Axis::Dim pixels = outer[0], images = outer[1], channels = inner[0];
  return outer.rank() <= 2 && pixels.stride == 1 && channels.stride == pixels.size &&
         reinterpret_cast<uintptr_t>(data) % kChunkBytes == 0 && channels.size % 8 == 0 &&
         images.stride % 8 == 0;
}

kernels::StridedMatrix Matrix::for_kernel() const {
  const int bytes = element_bytes(dtype);
  kernels::StridedMatrix matrix{};
  matrix.data = static_cast<char*>(data);
  matrix.outer_stride = outer[0].stride * bytes;
  matrix.inner_stride = inner[0].stride * bytes;
  matrix.minor = minor();
  matrix.vector_bytes = vector_bytes();
  matrix.jumping = outer.rank() > 1 ? Index::outer : inner.rank() > 1 ? Index::inner : Index::neither;

  if (!has_even_lines()) {
    matrix.walk = kernels::Walk::uneven_lines;
  } else {
    matrix.walk = matrix.jumping == Index::inner ? kernels::Walk::uneven_tiles : kernels::Walk::even;
    matrix.line_stride =
        static_cast<uint32_t>(matrix.minor == Index::inner ? matrix.outer_stride : matrix.inner_stride);
  }

  const Axis& axis = matrix.jumping == Index::outer ? outer : inner;
  int64_t period = 1;
  for (int dim = 1; dim < axis.rank() && axis.count() > 0; ++dim) {
    const Axis::Dim& faster = axis[dim - 1];
    period *= faster.size;
    matrix.jumps[dim - 1] = {kernels::Divisor::of(static_cast<int>(period)),
                             (axis[dim].stride - faster.size * faster.stride) * bytes};
  }
  return matrix;
}

Matrix pixel_matrix(const TensorView<4>& image, int64_t strip) {
  Axis pixels(strip == 1 ? image.size[3] : strip, image.stride[3]);
  pixels.append(image.size[2], image.stride[2]);
  if (strip != 1) pixels.append(image.size[3] / strip, strip * image.stride[3]);
  pixels.append(image.size[0], image.stride[0]);
  return {image.data, image.dtype, pixels, Axis(image.size[1], image.stride[1])};
}

Matrix weight_matrix(const TensorView<2>& weight) {
  return {weight.data, weight.dtype, Axis(weight.size[0], weight.stride[0]),
          Axis(weight.size[1], weight.stride[1])};
}

}  // namespace hipattn::host
