// The build compiles this for each AMD target, and leaves the rocWMMA path out where it fails.
#include <hip/hip_runtime.h>
#include <rocwmma/rocwmma.hpp>

template <class Element>
__global__ void multiply(const Element* a, const Element* b, float* product) {
  constexpr int kTile = 16;
  rocwmma::fragment<rocwmma::matrix_a, kTile, kTile, kTile, Element, rocwmma::row_major> left;
  rocwmma::fragment<rocwmma::matrix_b, kTile, kTile, kTile, Element, rocwmma::col_major> right;
  rocwmma::fragment<rocwmma::accumulator, kTile, kTile, kTile, float> sum;
  rocwmma::load_matrix_sync(left, a, kTile);
  rocwmma::load_matrix_sync(right, b, kTile);
  rocwmma::fill_fragment(sum, 0.0F);
  rocwmma::mma_sync(sum, left, right, sum);
  rocwmma::store_matrix_sync(product, sum, kTile, rocwmma::mem_row_major);
}

template __global__ void multiply(const rocwmma::float16_t*, const rocwmma::float16_t*, float*);
template __global__ void multiply(const rocwmma::bfloat16_t*, const rocwmma::bfloat16_t*, float*);
