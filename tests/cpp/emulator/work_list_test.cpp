// The host reserves a work list's room from shapes alone. Whatever the lengths, the kernel must keep within
// it.
#include "host/attention/work_list.h"

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <tuple>

#include "emulator/probe.h"
#include "host/attention/forward_choice.h"
#include "host/attention/inputs.h"
#include "support/buffer.h"

namespace hipattn::test {
namespace {

using kernels::Piece;
using kernels::SequenceWork;

struct Step {
  std::vector<int32_t> offsets, lengths;  // with no offsets, each sequence has `queries`
  int queries = 1, capacity = 1 << 16;
  int group = 4, key_heads = 2, head_size = 128, key_splits = 0, window = -1, compute_units = 40;
  DType dtype = DType::bf16;
};

// Runs the list's kernel alone, in a buffer that ends where the list's room does.
class ListedStep {
 public:
  ListedStep(Step step, Queue& queue)
      : step_(std::move(step)),
        device_(describe_device(queue.device().target, step_.compute_units)),
        plan_(plan_attention(params_, device_)),
        layout_(params_, device_, plan_.forward.kernel,
                plan_.decode.workgroups > 0 ? &plan_.decode.kernel : nullptr),
        room_(Buffer::workspace(layout_.bytes())),
        list_(layout_.enqueue(host::attention_args(params_), room_.data(), queue)) {}

  bool is_planned() const { return plan_.work_list.workgroups > 0; }

  int splits_of(int sequence) const {
    return list_.sequences[sequence + (step_.offsets.empty() ? 0 : 1)].splits.value;
  }

  void check() {
    read_launch(plan_.decode, true);
    read_launch(plan_.forward, false);
    std::vector<Span> queries, partials;
    for (const auto& [index, listed] : listed_) {
      const SequenceWork& work = list_.sequences[index];
      const kernels::Tokens& tokens = work.sequence.queries;
      const int splits = work.splits.value;
      REQUIRE(splits <= plan_.key_splits);
      REQUIRE(listed == work.pieces);
      queries.emplace_back(int64_t{tokens.batch} * step_.queries + tokens.first, tokens.span);
      if (splits > 1) partials.emplace_back(work.first_partial, int64_t{splits} * tokens.span * heads());
    }
    const int64_t all_queries = params_.q.size[0] * step_.queries;
    REQUIRE(total_within(queries, all_queries) == all_queries);
    total_within(partials, layout_.partial_rows());
  }

 private:
  using Span = std::pair<int64_t, int64_t>;  // the first and the count

  // Requires that they lie apart, and before `end`.
  static int64_t total_within(std::vector<Span> spans, int64_t end) {
    std::sort(spans.begin(), spans.end());
    int64_t reached = 0, total = 0;
    for (const auto& [first, count] : spans) {
      REQUIRE(first >= reached);
      reached = first + count;
      total += count;
    }
    REQUIRE(reached <= end);
    return total;
  }

  // A launch must find each tile and split of its sequences once, and know that its other pieces are empty.
  void read_launch(const Launch& launch, bool is_decode) {
    if (launch.workgroups == 0) return;
    const int tile_rows = host::tiles_of(device_, launch.kernel).rows();
    const Piece* pieces = layout_.part_of(list_, is_decode).pieces;
    std::set<std::tuple<int, int, int>> seen;
    for (const Piece* piece = pieces; piece != pieces + layout_.pieces(is_decode); ++piece) {
      if (piece->sequence < 0) {
        REQUIRE(piece->tile == 0);  // the buffer starts as -1
        continue;
      }
      const SequenceWork& work = list_.sequences[piece->sequence];
      const int tiles = kernels::ceil_div(work.sequence.queries.span * step_.group, tile_rows);
      const int64_t place = piece - list_.pieces - work.first_piece;
      REQUIRE((work.pieces == tiles * work.splits.value && place >= 0 && place < work.pieces &&
               piece->tile >= 0 && piece->tile < tiles && piece->split >= 0 &&
               piece->split < work.splits.value &&
               seen.emplace(piece->sequence, piece->tile, piece->split).second));
      ++listed_[piece->sequence];
    }
  }

  int64_t heads() const { return int64_t{step_.group} * step_.key_heads; }

  // The kernel reads only the offsets and the lengths.
  AttentionParams make_params() {
    const auto sequences = static_cast<int64_t>(step_.lengths.size());
    const int64_t batch = step_.offsets.empty() ? sequences : 1;
    AttentionParams params;
    params.q = params.out =
        dense_view<4>(nullptr, step_.dtype, {batch, step_.queries, heads(), step_.head_size});
    params.k = params.v = dense_view<4>(nullptr, step_.dtype, {99, 1, step_.key_heads, step_.head_size});
    params.lse = dense_view<3>(nullptr, DType::f32, {batch, heads(), step_.queries});
    params.block_table = dense_view<2>(nullptr, DType::i32, {sequences, step_.capacity});
    params.seqlens_k = dense_view<1>(step_.lengths.data(), DType::i32, {sequences});
    if (!step_.offsets.empty())
      params.offsets_q = dense_view<1>(step_.offsets.data(), DType::i32, {sequences + 1});
    params.window_left = step_.window;
    params.window_right = 0;
    params.key_splits = step_.key_splits;
    return params;
  }

  Step step_;
  AttentionParams params_ = make_params();
  Device device_;
  AttentionPlan plan_;
  host::WorkListLayout layout_;
  Buffer room_;
  kernels::WorkList list_;
  std::map<int, int> listed_;  // each sequence's pieces
};

class RandomSteps {
 public:
  Step next() {
    Step step;
    step.capacity = one_of({100, 700, 5000, 1 << 17, 1 << 30});
    step.group = one_of({1, 3, 4, 8, 16, 17, 40});
    step.key_heads = one_of({1, 1, 2, 8});
    step.head_size = one_of({64, 128, 256, 512});
    step.window = one_of({-1, -1, -1, 500});
    step.compute_units = one_of({1, 6, 40, 304});
    step.dtype = below(6) == 0 ? DType::f32 : DType::bf16;
    const int sequences = one_of({1, 2, 3, 9, 60, 300});
    // Equal lengths, of which all may be split, ask for the most room.
    const int usual = below(2) == 0 ? step.capacity : below(step.capacity), unusual_in = one_of({1, 4, 1000});
    for (int index = 0; index < sequences; ++index)
      step.lengths.push_back(below(unusual_in) == 0 ? below(step.capacity) >> below(12) : usual);
    if (below(4) == 0) step.lengths[below(sequences)] = wild(step.capacity);
    if (below(4) == 0) {
      step.queries = one_of({1, 2, 5, 70});
    } else {
      pack(step);
    }
    return step;
  }

 private:
  void pack(Step& step) {
    const int usual = one_of({1, host::kFewRows / step.group, host::kFewRows / step.group + 1, 129});
    step.offsets = {one_of({0, 0, 0, 5})};
    while (step.offsets.size() <= step.lengths.size())
      step.offsets.push_back(step.offsets.back() + (below(5) == 0 ? one_of({0, 1, 33}) : usual));
    step.queries = std::max(1, step.offsets.back() + one_of({0, 0, 0, 40, -3}));
    step.key_splits = one_of({0, 0, 0, 0, 1, 3});
    if (below(4) > 0) return;
    // A bad offset at an end need not make them fall.
    const int last = static_cast<int>(step.lengths.size());
    step.offsets[one_of({0, last, below(last + 1)})] = wild(step.queries);
  }

  int wild(int limit) { return one_of({-1, INT32_MIN, INT32_MAX, limit + 1, below(limit)}); }
  int below(int end) { return static_cast<int>(generator_() % end); }
  int one_of(std::initializer_list<int> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }

  std::mt19937 generator_{1};
};

TEST_CASE("work list: any lengths and offsets, bad ones too, fit its room and give each query one place") {
  RandomSteps steps;
  for (const char* target : {"gfx942", "gfx1151"}) {
    EmulatorQueue queue(target, emulator_options());
    int planned = 0;
    for (int round = 0; round < 400; ++round) {
      INFO(target, ", round ", round);
      ListedStep step(steps.next(), queue);
      if (!step.is_planned()) continue;
      ++planned;
      step.check();
    }
    CHECK(planned > 300);
  }
}

TEST_CASE("work list: a long sequence is split, and the short ones beside it are not") {
  EmulatorQueue queue("gfx942", emulator_options());
  Step step{{0, 1, 2, 3}, {200, 60000, 900}, 3};
  ListedStep chosen(step, queue);
  chosen.check();
  CHECK(chosen.splits_of(0) == 1);
  CHECK(chosen.splits_of(1) * step.key_heads >= step.compute_units);
  CHECK(chosen.splits_of(2) == 1);

  step.key_splits = 1;
  CHECK(ListedStep(step, queue).splits_of(1) == 1);
}

}  // namespace
}  // namespace hipattn::test
