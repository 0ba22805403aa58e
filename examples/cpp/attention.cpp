// Causal attention through the C++ API, on an emulated gfx942. For a GPU, pass device memory and a GpuQueue.
#include <hipattn/attention.h>
#include <hipattn/emulator.h>

#include <cmath>
#include <cstdio>
#include <exception>
#include <vector>

int main() try {
  constexpr int kTokens = 40, kSize = 32;
  // With equal scores, each token's output is the mean of the values up to it.
  std::vector<float> q(kTokens * kSize, 1), k = q, v = q, out = q, lse(kTokens);
  for (int i = 0; i < kTokens * kSize; ++i) v[i] = static_cast<float>(i / kSize);

  const auto view = [&](std::vector<float>& data) {
    return hipattn::dense_view<4>(data.data(), hipattn::DType::f32, {1, kTokens, 1, kSize});
  };
  hipattn::AttentionParams params;
  params.q = view(q);
  params.k = view(k);
  params.v = view(v);
  params.out = view(out);
  params.lse = hipattn::dense_view<3>(lse.data(), hipattn::DType::f32, {1, 1, kTokens});
  params.window_right = 0;  // causal

  hipattn::EmulatorOptions options;
  options.source_roots = {EMULATOR_SOURCES};
  hipattn::EmulatorQueue queue("gfx942", options);

  const hipattn::AttentionPlan plan = hipattn::plan_attention(params, queue.device());
  std::vector<char> workspace(plan.workspace_bytes);
  hipattn::launch_attention(params, plan, workspace.data(), queue);

  int right = 0;
  for (int i = 0; i < kTokens * kSize; ++i) right += std::abs(out[i] - v[i] / 2) < 1e-4f;
  std::printf("%d of %d outputs are right\n", right, kTokens * kSize);
  return right == kTokens * kSize ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
