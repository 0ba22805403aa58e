// Replaces the emulator on systems other than Linux, whose signals, mappings and loader it relies on.
#include "emulator/options.h"
#include "hipattn/emulator.h"
#include "hipattn/error.h"

namespace hipattn {
namespace {

[[noreturn]] void refuse() { throw DeviceError("this build of hipattn has no emulator: it needs Linux"); }

}  // namespace

EmulatorQueue::EmulatorQueue(std::string_view /*target*/, EmulatorOptions /*options*/) { refuse(); }

void EmulatorQueue::prepare(const Launch& /*launch*/) { refuse(); }

void EmulatorQueue::launch(const Launch& /*launch*/, const void* /*args*/) { refuse(); }

std::vector<std::string> emulated_targets() { return {}; }

EmulatorOptions emulator::with_defaults(EmulatorOptions /*options*/) { refuse(); }

}  // namespace hipattn
