#include "torch/common/emulator_history.h"

// Private headers: torch shows a node's thread, and the next node's number, nowhere else.
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <map>
#include <mutex>

#include "torch/common/thread_state.h"

namespace hipattn::ops {
namespace {

using Target = std::optional<std::string>;

std::mutex mutex;
std::map<uint64_t, std::map<uint64_t, Target>> changes;  // by thread, and then by the first node's number

Target current_target() {
  const auto& emulator = thread_state().emulator;
  return emulator ? Target(emulator->device().target) : std::nullopt;
}

}  // namespace

void note_emulator(int earlier_nodes) {
  const std::lock_guard lock(mutex);
  changes[at::RecordFunction::currentThreadId()][at::sequence_number::peek() - earlier_nodes] =
      current_target();
}

Target emulated_target_of_forward() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return current_target();
  const std::lock_guard lock(mutex);
  const std::map<uint64_t, Target>& of_thread = changes[node->thread_id()];
  const auto next = of_thread.upper_bound(node->sequence_nr());
  return next == of_thread.begin() ? std::nullopt : std::prev(next)->second;
}

}  // namespace hipattn::ops
