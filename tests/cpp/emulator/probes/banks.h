// Each of two waves reads one operand from LDS, at the offsets that its arguments give.
#pragma once

#include "hip/arch/lanes.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
struct BankProbe {
  struct Args {
    int offsets[64];
    int bytes;
  };
  static constexpr int kThreads = 2 * kWaveSize;
  static constexpr int kWorkgroupsPerCu = 1;

  static void run(const Args& args, unsigned /*workgroup*/, char* lds) {
    note_operand_read(lds + args.offsets[lane_index()], args.bytes);
  }
};

}  // namespace hipattn::kernels
