// Runs all the workgroups of a launch.
#pragma once

#include <cstdint>

#include "emulator/banks.h"
#include "emulator/device/abi.h"

namespace hipattn::emulator {

struct Grid {
  const KernelExport* kernel = nullptr;
  const void* args = nullptr;
  unsigned workgroups = 0;
  int wave_size = 0;
  int lds_bytes = 0;
  uint64_t seed = 0;  // of the order in which wavefronts and lanes run
  BankTally* banks = nullptr;
};

// Uses up to `max_threads` threads, the caller's among them. Throws the DeviceError of the first workgroup to
// have one, by index.
void run_grid(const Grid& grid, int max_threads);

}  // namespace hipattn::emulator
