#include "torch/common/emulator_history.h"

// Private headers: torch shows a node's thread, and the next node's number, nowhere else.
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <deque>

#include "torch/common/thread_state.h"

namespace hipattn::ops {
namespace {

using Target = std::optional<std::string>;

constexpr size_t kMaxChanges = size_t{1} << 16;

struct Change {
  uint64_t thread, first_node;
  Target target;
};

// The latest comes first. Only Python calls the functions below, so the GIL guards it.
std::deque<Change>& changes() {
  static auto& changes = *new std::deque<Change>;  // may be in use at exit
  return changes;
}

Target current_target() {
  const auto& emulator = thread_state().emulator;
  return emulator ? Target(emulator->device().target) : std::nullopt;
}

}  // namespace

void note_emulator(int earlier_nodes) {
  const uint64_t thread = at::RecordFunction::currentThreadId();
  const uint64_t node = at::sequence_number::peek() - earlier_nodes;
  // A change that served no node is replaced, so inference takes no room.
  if (!changes().empty() && changes().front().thread == thread && changes().front().first_node >= node)
    changes().pop_front();
  changes().push_front({thread, node, current_target()});
  if (changes().size() > kMaxChanges) changes().pop_back();
}

Target emulated_target_of_forward() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return current_target();
  for (const Change& change : changes()) {
    if (change.thread == node->thread_id() && change.first_node <= node->sequence_nr()) return change.target;
  }
  return changes().size() < kMaxChanges ? std::nullopt : current_target();
}

}  // namespace hipattn::ops
