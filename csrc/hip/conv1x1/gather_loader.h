// The pipelined main loop's loader for pixels that lie anywhere, as in a crop or at a stride. It has
// AlignedLoader's interface, and needs a depth that is a multiple of 8.
//
// Neighbouring lanes take neighbouring pixels. A thread loads its pixel's channels one by one, and packs each
// 8 into a chunk.
#pragma once

#include "hip/arch/hints.h"
#include "hip/conv1x1/gemm_workgroup.h"
#include "hip/conv1x1/stage_layouts.h"

namespace hipattn::kernels {

template <class Config>
class GatherLoader {
  static constexpr DType kType = Config::kType;
  static constexpr int kPixels = Config::kTiles.columns;
  static constexpr int kChunks = kPixels * Config::kDepth / Config::kThreads / 8;

 public:
  HIPATTN_DEVICE GatherLoader(const StridedMatrix& matrix, int pixels) : matrix_(matrix), pixels_(pixels) {}

  static HIPATTN_DEVICE auto tile(char* lds) { return StageTile<kType, kPixels, Config::kDepth>{lds}; }

  // Pixels past the last repeat it.
  HIPATTN_DEVICE int locate(int first_pixel, int first_depth, int depth_left) {
    const int pixel = min_of(first_pixel + recomputed(own_pixel()), pixels_ - 1);
    offset_ = static_cast<uint32_t>(reread(matrix_).offset(pixel, 0));
    moved_ = (first_depth + own_depth_) * channel_bytes_;
    next_chunks_ = (depth_left - own_depth_) / 8;
    return depth_left;
  }

  HIPATTN_DEVICE void stop() { next_chunks_ = 0; }

  // Chunks that do not exist repeat the pixel's first, and are cleared on their way to LDS.
  HIPATTN_DEVICE void fetch(char* /*lds*/) {
    chunks_ = next_chunks_;
    HIPATTN_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      const char* address = data_ + (offset_ + (c < chunks_ ? moved_ + 8 * c * channel_bytes_ : 0));
      HIPATTN_UNROLL
      for (uint32_t& element : elements_[c]) {
        element = *reinterpret_cast<const Element<kType>*>(address);
        address += channel_bytes_;
      }
    }
    moved_ += Config::kDepth * channel_bytes_;
  }

  HIPATTN_DEVICE void deliver(char* lds) {
    HIPATTN_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      HIPATTN_UNROLL
      for (uint32_t& element : elements_[c]) await_load(element);
      Chunk<kType> chunk;
      HIPATTN_UNROLL
      for (int w = 0; w < 4; ++w) chunk.word[w] = low_halves(elements_[c][2 * w], elements_[c][2 * w + 1]);
      chunk.store(tile(lds).address(own_pixel(), own_depth_ + 8 * c));
    }
    if (!HIPATTN_RARELY(chunks_ < kChunks)) return;
    HIPATTN_NO_UNROLL
    for (int c = max_of(chunks_, 0); c < kChunks; ++c)
      Chunk<kType>{}.store(tile(lds).address(recomputed(own_pixel()), own_depth_ + 8 * c));
  }

 private:
  static HIPATTN_DEVICE int own_pixel() {
    return static_cast<int>(static_cast<unsigned>(thread_index()) % kPixels);
  }

  const StridedMatrix& matrix_;
  int pixels_;
  const char* data_ = matrix_.data;
  uint32_t channel_bytes_ = static_cast<uint32_t>(matrix_.inner_stride);
  // The wavefront's first channel in a step.
  int own_depth_ = Config::kThreads == kPixels ? 0 : wave_index() * kWaveSize / kPixels * kChunks * 8;
  uint32_t offset_ = 0;               // of the thread's pixel
  uint32_t moved_ = 0;                // of the wavefront's first channel in the next step
  int next_chunks_ = 0, chunks_ = 0;  // how many exist, in the next step and in the last one fetched
  uint32_t elements_[kChunks][8];
};

}  // namespace hipattn::kernels
