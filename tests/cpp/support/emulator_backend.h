// For tests that make emulator queues of their own.
#pragma once

#include "hipattn/emulator.h"

namespace hipattn::test {

// Finds kernel headers under csrc and tests/cpp.
EmulatorOptions emulator_options();

}  // namespace hipattn::test
