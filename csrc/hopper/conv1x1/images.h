// Reads and writes small dense images whose channels are not aligned, as at 7 x 7. Any 8 channels of such an
// image make whole chunks, so memory is copied as it lies, and only LDS is addressed by elements.
//
// A consumer warpgroup takes as many whole images as its 64 pixels hold.
//
//   LDS    [images, 64 channels or filters, pixels of an image] for each group, in a slot or a part
#pragma once

#include "hopper/conv1x1/output.h"

namespace hipattn::kernels {

// A matrix's first jump lies between its images.
class ImageLayout {
 public:
  static constexpr int kChunksInThread = kPartBytes / kChunkBytes / kGroupThreads;

  HIPATTN_DEVICE explicit ImageLayout(const StridedMatrix& matrix) : matrix_(matrix) {}

  HIPATTN_DEVICE int pixels() const { return matrix_.jumps[0].period.value; }

  // Of an image's first pixel.
  HIPATTN_DEVICE char* address(int pixel, int channel) const {
    return matrix_.data + int64_t{image_of(pixel)} * image_bytes() + int64_t{channel} * pixels() * 2;
  }

  // Calls `visit(bytes into LDS, bytes into memory, its image's first pixel, its index in that image)` for
  // each of the thread's chunks.
  template <class Visit>
  HIPATTN_DEVICE void for_each_chunk(const Visit& visit) const {
    HIPATTN_UNROLL
    for (int i = 0; i < kChunksInThread; ++i) {
      const int chunk = i * kGroupThreads + thread_in_group();
      const int image = image_of(chunk / 8);
      const int index = chunk - 8 * image * pixels();
      visit(chunk * kChunkBytes, image * image_bytes() + index * kChunkBytes, image * pixels(), index);
    }
  }

  // In LDS, of the first channel that a lane holds of a product's operand or sums. Rows past the group's
  // pixels repeat its last one.
  HIPATTN_DEVICE int lane_offset(int row_slot, int group_pixels) const {
    const int pixel =
        min_of(thread_in_group() / kWaveSize * 16 + lane_index() / 4 + 8 * row_slot, group_pixels - 1);
    return pixel + ((kPartSide - 1) * image_of(pixel) + lane_index() % 4 * 2) * pixels();
  }

 private:
  HIPATTN_DEVICE int image_of(int pixel) const { return matrix_.jumps[0].period.quotient(pixel); }
  HIPATTN_DEVICE uint32_t image_bytes() const {
    return static_cast<uint32_t>(2 * pixels() + matrix_.jumps[0].bytes);
  }

  const StridedMatrix& matrix_;
};

template <DType Type>
class ImagePixels {
 public:
  HIPATTN_DEVICE ImagePixels(const HopperGemmArgs& args, int first_pixel) : args_(args) {
    HIPATTN_UNROLL
    for (int group = 0; group < kConsumerGroups; ++group) {
      const int pixel = first_pixel + group * args.plan.group_pixels;
      first_[group] = ImageLayout(args.left).address(pixel, 0);
      pixels_[group] = min_of(args.plan.group_pixels, args.rows - pixel);
    }
  }

  HIPATTN_DEVICE void load(char* slot, int depth) const {
    const ImageLayout layout(args_.left);
    const CacheHint hint(args_.plan.evicts_pixels_first);
    const int chunks = min_of(args_.depth - depth, kGemmStepDepth) / 8 * layout.pixels();
    HIPATTN_UNROLL
    for (int group = 0; group < kConsumerGroups; ++group) {
      const char* first = add_strides(first_[group], 2 * layout.pixels(), depth);
      layout.for_each_chunk([&](int in_lds, uint32_t in_memory, int pixel, int index) HIPATTN_LAMBDA {
        copy_async<kChunkBytes>(slot + group * kPartBytes + in_lds, first + in_memory,
                                pixel < pixels_[group] && index < chunks, hint);
      });
    }
  }

  template <class Use>
  static HIPATTN_DEVICE void read(const HopperGemmArgs& args, char* slot, int group, const Use& use) {
    const ImageLayout layout(args.left);
    Operand operand;
    HIPATTN_UNROLL
    for (int r = 0; r < 2; ++r) {
      const auto* even = reinterpret_cast<const Element<Type>*>(slot + group * kPartBytes) +
                         layout.lane_offset(r, args.plan.group_pixels);
      const Element<Type>* odd = even + layout.pixels();
      HIPATTN_UNROLL
      for (int channel = 0; channel < kGemmStepDepth; channel += 8) {
        const int offset = channel * layout.pixels();
        operand.fragment[0][channel / 16].word[channel % 16 / 4 + r] = low_halves(even[offset], odd[offset]);
      }
    }
    use(operand);
  }

 private:
  struct Operand {
    static constexpr int kDepth = kGemmStepDepth;
    static constexpr bool kInRegisters = true;
    Chunk<Type> fragment[1][kDepth / 16];
  };

  const HopperGemmArgs& args_;
  const char* first_[kConsumerGroups];
  int pixels_[kConsumerGroups];
};

template <DType Type>
class ImageWriter {
 public:
  HIPATTN_DEVICE ImageWriter(const HopperGemmArgs& args, char* lds, int first_pixel, int first_filter)
      : layout_(args.out),
        lds_(lds),
        first_(layout_.address(first_pixel, first_filter)),
        pixels_(min_of(args.plan.group_pixels, args.rows - first_pixel)),
        staged_{layout_.lane_offset(0, args.plan.group_pixels),
                layout_.lane_offset(1, args.plan.group_pixels)} {}

  template <int Count>
  HIPATTN_DEVICE void stage(const RoundedPart<Count>& part) const {
    // Or the compiler holds every address through the products, whose reads then lack registers.
    const int pitch = recomputed(layout_.pixels());
    HIPATTN_UNROLL
    for (int r = 0; r < 2; ++r) {
      auto* even = reinterpret_cast<Element<Type>*>(lds_) + recomputed(staged_[r]);
      Element<Type>* odd = even + pitch;
      HIPATTN_UNROLL
      for (int filter = 0; filter < Count; filter += 8) {
        const uint32_t pair = part.words[filter / 16][filter % 16 / 4 + r];
        even[filter * pitch] = static_cast<Element<Type>>(pair);
        odd[filter * pitch] = static_cast<Element<Type>>(pair >> 16);
      }
    }
  }

  HIPATTN_DEVICE void copy_out(int done, int filters) const {
    const int chunks = min_of(filters, kPartSide) / 8 * layout_.pixels();
    char* first = add_strides(first_, 2 * layout_.pixels(), done);
    layout_.for_each_chunk([&](int in_lds, uint32_t in_memory, int pixel, int index) HIPATTN_LAMBDA {
      const auto chunk = *reinterpret_cast<const Chunk<Type>*>(lds_ + in_lds);
      if (pixel < pixels_ && index < chunks) *reinterpret_cast<Chunk<Type>*>(first + in_memory) = chunk;
    });
  }

 private:
  ImageLayout layout_;
  char* lds_;
  char* first_;
  int pixels_;
  int staged_[2];
};

}  // namespace hipattn::kernels
