// Fills a WgmmaTile from contiguous lines of any alignment, with copies that stay in flight. It touches
// nothing outside the lines.
#pragma once

#include "hip/arch/async_copy.h"
#include "hopper/common/warpgroup_product.h"

namespace hipattn::kernels {

// Of 16-bit elements. `count` and `length` may be more than a tile holds.
struct Lines {
  const uint16_t* first;
  int64_t stride;
  int count, length;

  // Whether their first `width` elements are whole, aligned vectors of `bytes`.
  HIPATTN_DEVICE bool come_in(unsigned bytes, int width) const {
    const auto address = static_cast<unsigned>(reinterpret_cast<uintptr_t>(first));
    return (address | 2 * static_cast<unsigned>(stride)) % bytes == 0 &&
           (length >= width || 2 * length % bytes == 0);
  }
};

// A thread's share of lines that come in chunks, when a warpgroup copies them: one chunk from each panel
// of every kDown-th line.
template <class Tile>
class ChunkShare {
  static constexpr int kLength = kChunkLength<Tile::kType>;
  static constexpr int kPanel = kPanelColumns<Tile::kType>;
  static constexpr int kPanels = Tile::kColumns / kPanel;
  static constexpr int kAcross = kPanel / kLength;
  static constexpr int kDown = kGroupThreads / kAcross;
  static constexpr int kPasses = Tile::kRows / kDown;

 public:
  static HIPATTN_DEVICE bool takes(const Lines& lines) {
    return lines.come_in(kChunkBytes, Tile::kColumns) && lines.stride <= kMaxWholeRowStride;
  }

  HIPATTN_DEVICE explicit ChunkShare(const Lines& lines) {
    const unsigned thread = static_cast<unsigned>(recomputed(thread_index())) % kGroupThreads;
    const auto line = static_cast<int>(thread / kAcross);
    const auto column = static_cast<int>(thread % kAcross) * kLength;
    const auto stride = static_cast<uint32_t>(lines.stride);
    first_ = reinterpret_cast<const char*>(lines.first + (line * stride + column));
    pass_bytes_ = 2 * kDown * stride;
    const auto passes =
        static_cast<unsigned>(clamp_to(lines.count - line, 0, Tile::kRows) + kDown - 1) / kDown;
    HIPATTN_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      if (column + panel * kPanel < lines.length) present_ |= ((1U << passes) - 1) << panel * kPasses;
    }
  }

  // From lines that lie `skipped` bytes further on.
  HIPATTN_DEVICE void begin(const Tile& tile, uint64_t skipped, ThroughL1 hint) const {
    const unsigned thread = static_cast<unsigned>(thread_index()) % kGroupThreads;
    uint16_t* to = tile.row_major(thread / kAcross, thread % kAcross * kLength);
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* from = first_ + skipped + uint64_t{pass_bytes_} * pass;
      HIPATTN_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_async<kChunkBytes>(to + (pass * kDown + panel * Tile::kRows) * kPanel, from + 2 * panel * kPanel,
                                (present_ >> (panel * kPasses + pass) & 1) != 0, hint);
      }
    }
  }

 private:
  const char* first_ = nullptr;
  uint32_t pass_bytes_ = 0;
  uint32_t present_ = 0;  // a bit for each chunk
};

// One wave's copy of `Count` lines of a tile, from `first_line`, by aligned words:
//
//   begin;  and if it `leaves_ends`:  read_ends;  wait for the copies;  finish
//
// A line that starts inside a word is copied from its second element. `finish` moves it up, and adds the
// elements at the ends that fill no word.
template <class Tile, int Count>
class WordCopy {
  static constexpr int kLength = kChunkLength<Tile::kType>;
  static constexpr int kPanel = kPanelColumns<Tile::kType>;
  static constexpr int kPassLines = min_of(Count, kWaveSize);
  static constexpr int kPasses = Count / kPassLines;
  static_assert(element_bytes(Tile::kType) == 2 && Count % 8 == 0);

 public:
  static HIPATTN_DEVICE bool leaves_ends(const Lines& lines) { return !lines.come_in(4, Tile::kColumns); }

  // Lines that lie two apart are aligned alike.
  static HIPATTN_DEVICE void begin(const Tile& tile, const Lines& lines, int first_line) {
    HIPATTN_NO_UNROLL
    for (unsigned pass = 0; pass < 2 * Tile::kColumns / kPanel; ++pass) {
      int line = first_line + static_cast<int>(pass % 2);
      const int column = static_cast<int>(pass / 2) * kPanel + 2 * recomputed(lane_index());
      const uint16_t* from = lines.first + line * lines.stride;
      const int own = column + (is_inside_word(from) ? 1 : 0);
      int lines_left = own + 2 <= lines.length ? lines.count - line : 0;
      from += own;
      uint16_t* to[4];  // the swizzle repeats every 8 lines
      HIPATTN_UNROLL
      for (int i = 0; i < 4; ++i) to[i] = tile.row_major(line + 2 * i, column);
      HIPATTN_NO_UNROLL
      for (int done = 0; done < Count; done += kPassLines, lines_left -= kPassLines) {
        HIPATTN_UNROLL
        for (int i = 0; i < kPassLines / 2; ++i, from += 2 * lines.stride)
          copy_async<4>(to[i % 4] + (done + i / 4 * 8) * kPanel, from, 2 * i < lines_left);
      }
    }
  }

  // Of the lines that a lane finishes.
  struct Ends {
    uint32_t first[kPasses], last[kPasses];
  };

  // Lanes past the last line repeat its loads.
  static HIPATTN_DEVICE Ends read_ends(const Lines& lines, int first_line) {
    Ends ends{};
    if (lines.count <= 0 || lines.length <= 0) return ends;
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint16_t* start =
          lines.first + min_of(own_line(first_line, pass), lines.count - 1) * lines.stride;
      ends.first[pass] = start[0];
      ends.last[pass] = start[min_of(lines.length, Tile::kColumns) - 1];
    }
    return ends;
  }

  static HIPATTN_DEVICE void finish(const Tile& tile, const Lines& lines, int first_line, const Ends& ends) {
    wave_sync();
    const bool moves = is_inside_word(lines.first + own_line(first_line, 0) * lines.stride);
    const int count = lane_index() < kPassLines && lines.length > 0 ? lines.count : 0;
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int line = own_line(first_line, pass);
      if (line >= count) continue;
      if (moves) move_up(tile, line);
      *tile.row_major(line, 0) = static_cast<uint16_t>(ends.first[pass]);
      *tile.row_major(line, min_of(lines.length, Tile::kColumns) - 1) =
          static_cast<uint16_t>(ends.last[pass]);
    }
    wave_sync();
  }

 private:
  static HIPATTN_DEVICE int own_line(int first_line, int pass) {
    return first_line + pass * kPassLines + recomputed(lane_index()) % kPassLines;
  }
  static HIPATTN_DEVICE bool is_inside_word(const uint16_t* start) {
    return reinterpret_cast<uintptr_t>(start) % 4 != 0;
  }

  static HIPATTN_DEVICE void move_up(const Tile& tile, int line) {
    constexpr int kInFlight = 4;
    uint32_t before = 0;
    HIPATTN_NO_UNROLL
    for (int first = 0; first < Tile::kColumns; first += kInFlight * kLength) {
      Chunk<Tile::kType> chunks[kInFlight];
      HIPATTN_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        chunks[i] = chunks[i].load(tile.row_major(line, first + i * kLength));
      HIPATTN_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        HIPATTN_UNROLL
        for (uint32_t& word : chunks[i].word) {
          const uint32_t moved = before >> 16 | word << 16;
          before = word;
          word = moved;
        }
        chunks[i].store(tile.row_major(line, first + i * kLength));
      }
    }
  }
};

}  // namespace hipattn::kernels
