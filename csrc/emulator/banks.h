// A model of LDS bank conflicts in the 8- and 16-byte reads of gfx942 and gfx950, whose lane phases are
// published.
#pragma once

#include <atomic>
#include <cstdint>

#include "hipattn/types.h"

namespace hipattn::emulator {

constexpr bool has_bank_model(Family family) { return family == Family::cdna3 || family == Family::cdna4; }

// The cycles that one wavefront's read loses. The lanes of a phase are served together, unless they want
// different words of one bank. `offsets` holds each of 64 lanes' place in LDS, in bytes. A transposing
// read counts as any other of 8 bytes.
int bank_conflicts(Family family, const uint32_t* offsets, int read_bytes);

// What the threads of one launch add to.
struct BankTally {
  Family family;
  std::atomic<int64_t> reads = 0;
  std::atomic<int64_t> conflicts = 0;
};

}  // namespace hipattn::emulator
