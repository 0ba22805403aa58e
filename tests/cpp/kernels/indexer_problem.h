// Random inputs for the indexer, and its result in double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <numeric>

#include "hipattn/indexer.h"
#include "support/support.h"

namespace hipattn::test {

// Tests change the fields, and then call `run_scores` or `run_topk`. An empty vector is an absent tensor.
struct IndexerProblem {
  DType q_type, k_type;
  int64_t batch, tokens, keys, heads, head_size;
  DType weights_type = DType::f32;
  Values q = random_values(q_type, batch * tokens * heads * head_size, 1);
  Values k = random_values(k_type, batch * keys * head_size, 2);
  Values weights = random_values(weights_type, batch * tokens * heads, 3);
  Values k_scale{}, k_start{}, k_end{};
  IndexerInputs options{};
  int64_t page_size = 0;  // if it is not 0, it divides `keys`, and the pages lie in reverse order
  std::map<int, int> table_changes{};  // pages, by their place in the whole table
  int64_t row_gap = 0;                 // elements after each row of k

  Values expected_scores() const {
    Values scores;
    for (int64_t row = 0; row < batch * tokens; ++row) {
      for (int64_t key = 0; key < keys; ++key) scores.push_back(sees(row, key) ? score(row, key) : -INFINITY);
    }
    return scores;
  }

  // The lists that these scores give.
  Values expected_topk(const Values& scores, int64_t topk, bool sorted = true) const {
    Values lists;
    for (int64_t row = 0; row < batch * tokens; ++row) {
      Values list;
      for (int64_t key = 0; key < keys; ++key) {
        if (sees(row, key)) list.push_back(static_cast<double>(key));
      }
      const auto score_of = [&](double key) { return scores[row * keys + static_cast<int64_t>(key)]; };
      std::stable_sort(list.begin(), list.end(),
                       [&](double a, double b) { return score_of(a) > score_of(b); });
      if (!sorted) std::sort(list.begin(), list.begin() + std::min(topk, static_cast<int64_t>(list.size())));
      list.resize(topk, -1);
      lists.insert(lists.end(), list.begin(), list.end());
    }
    return lists;
  }

  // `adjust` may change the plan.
  template <class Adjust>
  Values run_scores(KernelPath path, const Adjust& adjust) const {
    std::vector<Buffer> buffers;
    const Buffer out(DType::f32, batch * tokens * keys);
    const IndexerScoresParams params{upload(buffers), out.view<3>({batch, tokens, keys})};
    IndexerPlan plan = plan_indexer_scores(params, test_queue().device(), path);
    adjust(plan);
    launch_indexer_scores(params, plan, nullptr, test_queue());
    return out.download();
  }

  Values run_scores(KernelPath path = KernelPath::automatic) const {
    return run_scores(path, [](IndexerPlan& /*plan*/) {});
  }

  Values run_topk(int64_t topk, int64_t workspace_limit, bool sorted = true, size_t selects = 1) const {
    std::vector<Buffer> buffers;
    const Buffer out(DType::i32, Values(batch * tokens * topk, -2));
    const IndexerTopkParams params{upload(buffers), out.view<3>({batch, tokens, topk}), workspace_limit,
                                   sorted};
    const IndexerPlan plan = plan_indexer_topk(params, test_queue().device());
    CHECK(plan.selects.size() == selects);
    launch_indexer_topk(params, plan, Buffer::workspace(plan.workspace_bytes).data(), test_queue());
    return out.download();
  }

 private:
  bool sees(int64_t row, int64_t key) const {
    const auto place = static_cast<double>(key);
    if (options.causal && (key + 1) * options.ratio > options.pos0 + row % tokens + 1) return false;
    return (k_start.empty() || place >= k_start[row]) && (k_end.empty() || place < k_end[row]);
  }

  double score(int64_t row, int64_t key) const {
    const int64_t k_row = row / tokens * keys + key;
    double sum = 0;
    for (int64_t q_row = row * heads; q_row < (row + 1) * heads; ++q_row) {
      const auto first = q.begin() + q_row * head_size;
      const double dot = std::inner_product(first, first + head_size, k.begin() + k_row * head_size, 0.0);
      sum += weights[q_row] * (dot < 0 ? 0 : dot);
    }
    return options.scale * (k_scale.empty() ? 1 : k_scale[k_row]) * sum;
  }

  Values paged(const Values& values, int64_t width) const {
    if (page_size == 0) return values;
    Values pages;
    for (auto end = values.end(); end != values.begin(); end -= page_size * width) {
      pages.insert(pages.end(), end - page_size * width, end);
    }
    return pages;
  }

  Values shuffled(const Values& keys_in_order) const {
    Values tiles;
    for (auto keys_of_tiles = keys_in_order.begin(); keys_of_tiles != keys_in_order.end();
         keys_of_tiles += 16 * head_size) {
      for (int64_t column = 0; column < head_size; column += 16) {
        for (int64_t key = 0; key < 16; ++key)
          std::copy_n(keys_of_tiles + key * head_size + column, 16, std::back_inserter(tiles));
      }
    }
    return tiles;
  }

  // The gaps have every bit set. A packed page ends with its scales.
  TensorView<3> upload_keys(std::vector<Buffer>& buffers, int64_t pages, int64_t slots) const {
    const Values key_values = options.is_shuffled ? shuffled(paged(k, head_size)) : paged(k, head_size);
    const Values scales = options.is_packed ? paged(k_scale, 1) : Values{};
    const int64_t row = head_size + (options.is_packed ? 4 : 0), width = element_bytes(k_type);
    std::vector<uint8_t> bytes;
    const auto append = [&](DType dtype, double value) {
      for (int byte = 0; byte < element_bytes(dtype); ++byte) {
        bytes.push_back(static_cast<uint8_t>(encode(dtype, value) >> (8 * byte)));
        if (static_cast<int64_t>(bytes.size()) % ((row + row_gap) * width) == row * width)
          bytes.resize(bytes.size() + row_gap * width, 0xFF);
      }
    };
    for (int64_t first = 0; first < pages * slots; first += slots) {
      for (int64_t index = first * head_size; index < (first + slots) * head_size; ++index)
        append(k_type, key_values[index]);
      for (int64_t key = first; options.is_packed && key < first + slots; ++key)
        append(DType::f32, scales[key]);
    }
    const Buffer& buffer = buffers.emplace_back(k_type, pages * slots * (row + row_gap));
    copy_to_device(buffer.data(), bytes.data(), bytes.size());
    TensorView<3> view = buffer.view<3>({pages, slots, row + row_gap});
    view.size[2] = row;
    return view;
  }

  IndexerInputs upload(std::vector<Buffer>& buffers) const {
    const auto add = [&](DType dtype, const Values& values) -> const Buffer& {
      return buffers.emplace_back(dtype, values);
    };
    const int64_t slots = page_size > 0 ? page_size : keys;
    const int64_t pages = batch * keys / slots;
    IndexerInputs inputs = options;
    inputs.q = add(q_type, q).view<4>({batch, tokens, heads, head_size});
    inputs.k = upload_keys(buffers, pages, slots);
    inputs.weights = add(weights_type, weights).view<3>({batch, tokens, heads});
    if (!k_scale.empty() && !options.is_packed)
      inputs.k_scale = add(DType::f32, paged(k_scale, 1)).view<2>({pages, slots});
    if (!k_start.empty()) inputs.k_start = add(DType::i32, k_start).view<2>({batch, tokens});
    if (!k_end.empty()) inputs.k_end = add(DType::i32, k_end).view<2>({batch, tokens});
    if (page_size > 0) {
      Values table(pages);
      std::iota(table.rbegin(), table.rend(), 0);
      for (const auto& [place, page] : table_changes) table[place] = page;
      inputs.block_table = add(DType::i32, table).view<2>({batch, keys / slots});
      inputs.paged_keys = keys;
    }
    return inputs;
  }
};

}  // namespace hipattn::test
