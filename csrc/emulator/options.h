#pragma once

#include "hipattn/emulator.h"

namespace hipattn::emulator {

// Fills in what `options` leaves to the environment. Throws InvalidArgument.
EmulatorOptions with_defaults(EmulatorOptions options);

}  // namespace hipattn::emulator
