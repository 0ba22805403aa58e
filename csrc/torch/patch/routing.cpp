#include "torch/patch/routing.h"

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "torch/common/thread_state.h"

namespace hipattn::ops {
namespace {

namespace py = pybind11;

constexpr size_t kMaxRecordedCalls = size_t{1} << 18;  // 4 MiB for a thread

struct RecordedCall {
  uint64_t sequence_number;  // of the next autograd node
  uint32_t checkpoint;       // numbers the non-reentrant ones, from 1
  Routing routing;
};

struct History {
  std::deque<RecordedCall> calls;
  size_t dropped = 0;
  uint64_t complete_from = 0;  // a sequence number
  bool dropped_a_routed_call = false;
};

// By the thread's id, since a GPU's backward pass has a thread of its own.
std::mutex histories_mutex;
std::unordered_map<uint64_t, History> histories;

std::atomic<Routing> switches{0};

// A node's run in a backward pass: the pass's id and the node's sequence number.
using NodeRun = std::pair<int, uint64_t>;
// Guards that ask at the same moment ask about one call.
using Moment = std::tuple<NodeRun, uint64_t, uint32_t, uint64_t, bool>;

struct ThreadRouting {
  std::optional<Routing> fixed;
  uint64_t switch_count = 0;
  uint32_t checkpoints = 0;
  py::handle last_hook;  // a weak reference
  std::optional<NodeRun> replaying;
  size_t replayed = 0;  // an index in the history, counting the dropped calls
  std::optional<std::pair<Moment, Routing>> last_guard;
};
thread_local ThreadRouting this_thread;

// A non-reentrant checkpoint shows only by its saved-tensor hooks.
struct Hooks {
  uint32_t checkpoint = 0;  // the innermost
  bool are_recomputing = false;
};

Hooks checkpoint_hooks() {
  const auto& installed = at::SavedTensorDefaultHooks::get_tls_state().stack;
  if (installed.empty()) return {};
  const py::gil_scoped_acquire gil;
  Hooks found;
  for (auto stack = installed; !stack.empty(); stack.pop()) {
    const c10::SafePyObject& pack = stack.top().first;
    const py::handle hook = pack.ptr(&pack.pyinterpreter());
    if (!py::getattr(hook, "__module__", py::none()).equal(py::str("torch.utils.checkpoint"))) continue;
    found.are_recomputing |=
        py::str(py::getattr(hook, "__qualname__", py::none())).contains("_recomputation");
    if (found.checkpoint != 0) continue;
    // The hook's address may be that of an earlier one. The address of a weak reference that we hold is not.
    if (py::weakref reference(hook); !reference.is(this_thread.last_hook)) {
      std::exchange(this_thread.last_hook, reference.release()).dec_ref();
      ++this_thread.checkpoints;
    }
    found.checkpoint = this_thread.checkpoints;
  }
  return found;
}

// As a reentrant checkpoint's forward pass is.
bool is_inside_autograd_function() {
  return !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
}

void record(const RecordedCall& call) {
  const std::lock_guard lock(histories_mutex);
  History& history = histories[at::RecordFunction::currentThreadId()];
  history.calls.push_back(call);
  if (history.calls.size() <= kMaxRecordedCalls) return;
  history.complete_from = history.calls.front().sequence_number + 1;
  history.dropped_a_routed_call |= history.calls.front().routing != 0;
  history.calls.pop_front();
  ++history.dropped;
}

// A reentrant checkpoint's node is made before its calls. Any other is recomputed for its last node.
std::optional<size_t> first_call(const std::deque<RecordedCall>& calls, uint64_t node, bool is_reentrant) {
  auto call = std::partition_point(calls.begin(), calls.end(),
                                   [&](const RecordedCall& each) { return each.sequence_number <= node; });
  if (!is_reentrant && call != calls.begin() && call[-1].checkpoint != 0) {
    const uint32_t checkpoint = call[-1].checkpoint;
    while (call != calls.begin() && call[-1].checkpoint == checkpoint) --call;
  }
  return call == calls.end() ? std::nullopt : std::optional<size_t>(call - calls.begin());
}

// The routing of the forward call that this one repeats, if there is one.
std::optional<Routing> replay(const torch::autograd::Node& node, const NodeRun& run, bool is_reentrant) {
  const std::lock_guard lock(histories_mutex);
  const History& history = histories[node.thread_id()];
  const std::deque<RecordedCall>& calls = history.calls;
  if (node.sequence_nr() < history.complete_from) {
    TORCH_CHECK(!history.dropped_a_routed_call, "a checkpoint is over ", kMaxRecordedCalls,
                " calls old, so it is not known which of its calls hipattn.patch took");
    return 0;
  }
  size_t index = 0;
  if (this_thread.replaying == run) {
    index = std::max(this_thread.replayed, history.dropped) - history.dropped;
    if (index + 1 < calls.size() &&
        (is_reentrant || calls[index + 1].checkpoint == calls[index].checkpoint)) {
      ++index;
    }
  } else if (const std::optional<size_t> first = first_call(calls, node.sequence_nr(), is_reentrant)) {
    index = *first;
  } else {
    return std::nullopt;
  }
  this_thread.replaying = run;
  this_thread.replayed = history.dropped + index;
  return calls[index].routing;
}

Routing with_backends(Routing routing) {
  if ((routing & (kPatched | kAsFlash)) == 0) return routing;
  const at::Context& context = at::globalContext();
  return routing | (context.userEnabledFlashSDP() ? 0 : kFlashOff) |
         (context.userEnabledMemEfficientSDP() ? 0 : kEfficientOff);
}

Routing current_routing() {
  const Routing routing = switches;
  return with_backends(routing != 0 && thread_state().emulator ? routing | kEmulating : routing);
}

Routing next_routing(bool for_guard) {
  const auto node = torch::autograd::get_current_node();
  const Hooks hooks = checkpoint_hooks();
  const bool in_function = is_inside_autograd_function();
  const bool may_be_repeated = in_function || hooks.checkpoint != 0;
  if (!node && !may_be_repeated) return current_routing();

  const NodeRun run{torch::autograd::get_current_graph_task_id(), node ? node->sequence_nr() : 0};
  const uint64_t next_node = at::sequence_number::peek();
  const Moment now{run, in_function ? next_node : 0, hooks.checkpoint, this_thread.switch_count,
                   thread_state().emulator != nullptr};
  auto& last_guard = this_thread.last_guard;
  if (for_guard && last_guard && last_guard->first == now) return last_guard->second;

  const Routing routing =
      (node ? replay(*node, run, !hooks.are_recomputing) : std::nullopt).value_or(current_routing());
  if (may_be_repeated) record({next_node, hooks.checkpoint, routing});
  last_guard = for_guard ? std::optional(std::pair(now, routing)) : std::nullopt;
  return routing;
}

}  // namespace

void switch_routing(Routing routing) {
  switches = routing;
  ++this_thread.switch_count;
}

bool is_patched() { return (switches & kPatched) != 0; }

std::optional<Routing>& fixed_routing() { return this_thread.fixed; }

Routing routing_of_call() {
  return this_thread.fixed ? with_backends(*this_thread.fixed) : next_routing(false);
}

bool is_in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

Routing routing_of_compiled_call() { return next_routing(true) & ~(kFlashOff | kEfficientOff); }

void begin_history() {
  const std::lock_guard lock(histories_mutex);
  histories[at::RecordFunction::currentThreadId()].complete_from = at::sequence_number::peek();
}

}  // namespace hipattn::ops
