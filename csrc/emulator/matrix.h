// The arithmetic of the matrix instructions.
#pragma once

#include "emulator/device/abi.h"

namespace hipattn::emulator {

// The first lane whose A or B should be a copy of the other half-wave's and is not, or -1.
int first_lane_with_bad_copy(const MatrixOperands* const* lanes, int wave_size);

// Carries out the instruction for a whole wavefront.
void multiply_across_wave(const MatrixOperands* const* lanes, int wave_size);

}  // namespace hipattn::emulator
