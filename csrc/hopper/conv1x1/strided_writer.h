// Writes a consumer warpgroup's parts at any strides. A part is turned in LDS if need be, so that
// neighbouring lanes store neighbouring bytes. The output's lines follow memory, and a thread stores at one
// column of several.
#pragma once

#include "hopper/conv1x1/output.h"

namespace hipattn::kernels {

template <DType Type>
class StridedWriter {
  using Part = WgmmaTile<Type, kPartSide, kPartSide>;
  static constexpr int kChunk = kChunkLength<Type>;

 public:
  HIPATTN_DEVICE StridedWriter(const HopperGemmArgs& args, char* lds, int first_pixel, int first_filter)
      : args_(args), part_(lds), first_filter_(first_filter) {
    const auto thread = static_cast<unsigned>(recomputed(thread_index())) % kGroupThreads;
    const unsigned along = thread * (static_cast<unsigned>(args.out.vector_bytes) / element_bytes(Type));
    column_ = static_cast<int>(along % kPartSide);
    first_line_ = static_cast<int>(along / kPartSide) * (by_elements() ? kPartSide / 2 : 1);
    pixel_ = first_pixel + (filters_are_minor() ? first_line_ : column_);
    filter_ = filters_are_minor() ? column_ : first_line_;
    first_ = args.out.data + args.out.offset(pixel_, first_filter + filter_);

    const auto pixel = static_cast<int>(thread / kWaveSize * 16 + (thread & 8));
    const auto filter = static_cast<int>((thread & 16) / 2);
    const auto line = static_cast<int>(thread % 8);
    staged_ = lds_address(transposes() ? part_.row_major(filter + line, pixel)
                                       : part_.row_major(pixel + line, filter));
  }

  template <int Count>
  HIPATTN_DEVICE void stage(const RoundedPart<Count>& part) const {
    HIPATTN_UNROLL
    for (int i = 0; i < Count / 16; ++i) {
      if (transposes()) {
        store_matrices<true>(staged_ + i * 16 * 128, part.words[i]);
      } else {
        store_matrices<false>(staged_ ^ i * 32, part.words[i]);
      }
    }
  }

  // The part starts at the tile's filter `done`, and `filters` are left from there.
  HIPATTN_DEVICE void copy_out(int done, int filters) const {
    const int pixels_left = args_.rows - pixel_;
    const int filters_left = filters - filter_;
    const int lines = min_of(pixels_left, filters_left) <= 0 ? 0
                      : filters_are_minor()                  ? pixels_left
                                                             : filters_left;
    char* to = first_ + static_cast<uint32_t>(done) * args_.out.inner_stride;
    const Element<Type>* from = part_.row_major(first_line_, column_);
    if (by_elements()) {
      copy_elements(to, lines);
    } else if (args_.out.vector_bytes != kChunkBytes) {
      copy_vectors<kChunk / 2>(from, to, lines);
    } else if (HIPATTN_RARELY(args_.out.walk == Walk::uneven_lines)) {
      copy_uneven_lines(from, first_filter_ + done + filter_, lines);
    } else {
      copy_vectors<kChunk>(from, to, lines);
    }
  }

 private:
  HIPATTN_DEVICE bool by_elements() const { return args_.out.vector_bytes < kChunkBytes / 2; }
  HIPATTN_DEVICE bool filters_are_minor() const { return args_.out.minor == Index::inner; }
  // Single elements come from chunks that cross the output's lines.
  HIPATTN_DEVICE bool transposes() const { return filters_are_minor() == by_elements(); }

  template <int Length>
  HIPATTN_DEVICE void copy_vectors(const Element<Type>* from, char* to, int lines) const {
    constexpr int kPassLines = kGroupThreads * Length / kPartSide;
    Run<Type, Length> pieces[kPartSide / kPassLines];
    HIPATTN_UNROLL
    for (int line = 0; line < kPartSide; line += kPassLines) {
      pieces[line / kPassLines] = Run<Type, Length>::load(from + line * kPartSide);
    }
    const uint32_t stride = line_stride_of(args_.out);
    HIPATTN_UNROLL
    for (int line = 0; line < kPartSide; line += kPassLines) {
      if (line < lines)
        pieces[line / kPassLines].store(reinterpret_cast<Element<Type>*>(add_strides(to, stride, line)));
    }
  }

  HIPATTN_DEVICE void copy_uneven_lines(const Element<Type>* from, int filter, int lines) const {
    HIPATTN_NO_UNROLL
    for (int line = 0; line < min_of(lines, kPartSide); line += kGroupThreads * kChunk / kPartSide) {
      const int down = filters_are_minor() ? line : 0;
      char* to = args_.out.data + args_.out.offset(pixel_ + down, filter + line - down);
      Chunk<Type>::load(from + line * kPartSide).store(reinterpret_cast<Element<Type>*>(to));
    }
  }

  HIPATTN_DEVICE void copy_elements(char* to, int lines) const {
    const uint32_t stride = line_stride_of(args_.out);
    HIPATTN_NO_UNROLL
    for (int line = 0; line < min_of(lines, kPartSide / 2); line += 2 * kChunk) {
      const Chunk<Type> chunks[2] = {
          Chunk<Type>::load(part_.row_major(column_, first_line_ + line)),
          Chunk<Type>::load(part_.row_major(column_, first_line_ + line + kChunk))};
      const int left = lines - line;
      HIPATTN_UNROLL
      for (int e = 0; e < 2 * kChunk; ++e) {
        if (e < left)
          *reinterpret_cast<Element<Type>*>(add_strides(to, stride, e)) = chunks[e / kChunk][e % kChunk];
      }
      to = add_strides(to, stride, 2 * kChunk);
    }
  }

  const HopperGemmArgs& args_;
  Part part_;
  int first_filter_;
  uint32_t staged_;  // the thread's address for store_matrices
  // These place the thread's first vector of the first part.
  int first_line_, column_, pixel_, filter_;
  char* first_;
};

}  // namespace hipattn::kernels
