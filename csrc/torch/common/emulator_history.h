// Lets a backward pass on CPU tensors run on the emulated target of its forward pass, without the ops
// knowing. An autograd node has its thread and a sequence number, so it is enough to note when a thread
// changed targets.
#pragma once

#include <optional>
#include <string>

namespace hipattn::ops {

// Notes that the calling thread's emulator serves its later nodes, and the last `earlier_nodes` too.
void note_emulator(int earlier_nodes);

// What was emulated when the running node was made. Where no node is running, or its change has been
// forgotten, it is what is emulated now. Any target gives the right gradients.
std::optional<std::string> emulated_target_of_forward();

}  // namespace hipattn::ops
