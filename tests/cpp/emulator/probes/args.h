// The arguments of the kernels that probe the emulator. Tests and kernels both include this.
#pragma once

#include <cstdint>

namespace hipattn::probes {

struct MatrixLane {
  unsigned char a[32], b[32];
  float accumulator[16];
};

struct MatrixArgs {
  const char* builtin;
  MatrixLane* lanes;  // a wave for each workgroup
  bool* found;        // set if the target has the builtin
};

// Two loads to LDS, of a wave's 4 words each, and a wait for all but the last `pending`.
struct LdsLoadArgs {
  const uint32_t* source;
  uint32_t source_bytes;
  int pending;
  bool waits_before_ending;
  uint32_t* seen;  // LDS after that wait
};

// Lane l gives l, and 100 + l as a second or old value.
enum class Permute {
  readfirstlane,
  ballot_w32,
  ballot_w64,
  bpermute_reversed,
  bpermute_past_the_wave,
  swizzle_xor_5,
  swizzle_and_or,
  permlanex16_reversed,
  permlane16_swap,
};

struct PermuteArgs {
  Permute permute;
  uint64_t* results;  // one for each thread. A swap's second result is the high word.
};

enum class Math {
  exp2,
  log2,
  rcp,
  dot2,
  perm,
  fused,
  unfused,
  fp8_to_float,
  pack_toward_zero,
  fp8_to_halves,
  fp8_to_bfloats
};

struct MathArgs {
  Math math;
  uint32_t x, y, z;
  uint32_t* result;
};

enum class Scenario {
  report_position,
  pass_between_waves,
  pass_between_waves_without_barrier,
  pass_between_lanes,
  pass_between_lanes_without_barrier,
  record_order,
  read_lds,
  write_lds,
  wave_skips_barrier,
  lane_skips_barrier,
  waves_at_different_barriers,
  lane_skips_permute,
  lanes_at_different_permutes,
  swizzle,
  read_through_null,
  read_misaligned_vector,
  divide_by_zero,
  overflow_stack,
  fail_from_workgroup,
};

inline constexpr int kScenarioThreads = 128;

struct ScenarioArgs {
  Scenario scenario;
  int parameter;
  int* results;  // one for each thread of each workgroup
};

}  // namespace hipattn::probes
