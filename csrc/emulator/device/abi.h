// What a compiled kernel and the emulator's runtime know of each other. They share no symbols.
#pragma once

#include <cstdint>

namespace hipattn::emulator {

// Raise this with any change to the file: a built runtime may meet newer headers.
inline constexpr int kAbiVersion = 3;

// Where the kernel's source calls a builtin.
struct Site {
  const char* file;
  int line;

  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

enum class Element : uint8_t { f32, f16, bf16, e4m3fn, e4m3fnuz };

// How the rows of a result are dealt to the groups of `tile` lanes: 1, 4 or 8 rows to each in turn.
enum class RowRun : uint8_t { one = 1, four = 4, eight = 8 };

// D = A x B + C for a square D. Lane l holds row l % tile of A, and column l % tile of B, C and D.
struct MatrixInstruction {
  int tile;
  int depth;
  int lane_depth;  // elements of A or B in a lane. If this is `depth`, the half-waves hold copies.
  Element element;
  RowRun row_run;
  bool flushes_subnormals;
};

struct MatrixOperands {
  const MatrixInstruction* instruction;
  const void* a;
  const void* b;
  float* accumulator;  // C, then D
};

// The same for the whole life of a lane.
struct Position {
  unsigned thread, threads;
  unsigned workgroup, workgroups;
  void* lds;
  bool counts_banks;
};

// A function that takes a Site returns once the whole wavefront, or for sync_workgroup the whole workgroup,
// has called it.
struct Runtime {
  const Position* (*position)();
  void (*sync_workgroup)(Site site);
  void (*sync_wave)(Site site);
  // Returns the `value` of the lane `source`.
  uint32_t (*exchange)(Site site, uint32_t value, unsigned source);
  uint64_t (*ballot)(Site site, bool vote);
  void (*multiply)(Site site, const MatrixOperands* operands);
  // Tells of the 8 or 16 bytes of LDS that the lane reads for a product. Only if `counts_banks`.
  void (*read_operand)(Site site, const void* address, int bytes);
  // Offers four 16-bit elements, and returns those that a transposing read deals to the lane.
  uint64_t (*transpose)(Site site, uint64_t elements);
  // Starts a load of 16 bytes to LDS, which holds NaN there until the load lands.
  void (*load_to_lds)(Site site, void* lds, const void* bytes);
  // Lands all but the wavefront's latest `pending` loads to LDS.
  void (*await_loads)(Site site, unsigned pending);
  // Ends the launch with a DeviceError.
  void (*fail)(Site site, const char* problem);
};

// Each compiled kernel exports one, as `hipattn_emulated_kernel`.
struct KernelExport {
  int abi_version;
  int threads;
  const Runtime** runtime;  // the loader sets *runtime
  void (*run_lane)(const void* args);
};

}  // namespace hipattn::emulator
