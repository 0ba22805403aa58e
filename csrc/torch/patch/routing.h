// Where one call of torch's attention or convolution should go.
//
// A checkpoint must recompute each call as it first ran: torch and hipattn save different tensors, and draw
// different dropout masks. So each thread records the routing of the calls that a checkpoint may repeat,
// beside autograd's sequence number. In backward, the number of the node that is running finds them again.
#pragma once

#include <cstdint>
#include <optional>

namespace hipattn::ops {

// A set of the flags below. With none, torch runs everything.
using Routing = uint32_t;

inline constexpr Routing kPatched = 1;        // by hipattn.patch
inline constexpr Routing kAsFlash = 2;        // by torch's activate_flash_attention_impl
inline constexpr Routing kEmulating = 4;      // so CPU tensors count as a GPU's
inline constexpr Routing kFlashOff = 8;       // by sdpa_kernel or torch.backends.cuda
inline constexpr Routing kEfficientOff = 16;  // the same
inline constexpr Routing kUncounted = 32;     // the report has this call already

// Sets kPatched and kAsFlash, for all threads.
void switch_routing(Routing routing);
bool is_patched();

// While this thread has a fixed routing, its calls take that one.
std::optional<Routing>& fixed_routing();

// Ask once for each call, since a recomputation moves on to the next.
Routing routing_of_call();
bool is_in_backward();

// For torch.compile's guards, which may ask several times for one call. torch's back ends are left out: as in
// torch, they count when a graph is traced.
Routing routing_of_compiled_call();

// Tells this thread's older autograd nodes apart: they were made before hipattn was imported.
void begin_history();

}  // namespace hipattn::ops
