"""The machine-code report: what it counts, and that each of its checks can fail."""

import dataclasses
import re
import subprocess

import pytest

from scripts.isa_report import __main__ as report
from scripts.isa_report import budgets, cycles
from scripts.isa_report.cycle_budgets import CycleBudget, Loop, Roles
from scripts.isa_report.kernels import Kernel, fp8_formats, read_kernels
from scripts.isa_report.loops import Code, Counts

# The inner loop's blocks lie apart, with the outer loop's own between them.
NESTED_LOOPS = """
    s_mov_b32 s0, 0
<L0>:
    s_branch L1
<L2>:
    v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], v[0:3]
    v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], v[0:3]
    v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], v[0:3]
    s_cbranch_scc1 L0
    s_endpgm
<L1>:
    buffer_load_dwordx4 v[8:11], v12, s[0:3], 0 offen
    ds_read_b128 v[4:7], v13
    v_mfma_f32_32x32x8_bf16 v[0:15], v[4:5], v[6:7], v[0:15]
    s_cbranch_vccz L3
    v_pk_mul_f32 v[0:1], v[0:1], v[2:3]
<L3>:
    v_exp_f32_e32 v0, v0
    s_cbranch_scc0 L1
    s_branch L2
"""

# 32 scores a lane, at its budget of 6 vector and 1.25 LDS instructions for each.
AT_BUDGET = Counts(matrix=128, vector=192, lds=40, matrix_flop=128 * 8192, overlapped=128)
FORWARD = Kernel(
    "gfx942", "AttentionForward", "bf16", "matrix", 128, 1, 512, 256, 0, 40000, True, AT_BUDGET, AT_BUDGET
)

FAULTY_BODY = """
#include "hip/arch/lanes.h"
#include "hip/runtime/kernel_set.h"
namespace hipattn::kernels {
template <DType, KernelPath, int, int>
struct Faulty {
  struct Args { int* data; };
  static constexpr int kThreads = 128, kWorkgroupsPerCu = 1, kLdsBytes = 123456;
  static HIPATTN_DEVICE void run(const Args& args, unsigned, char*) {
    volatile int table[100];
    table[args.data[0]] = 1;
    args.data[thread_index()] = table[args.data[1]];
  }
};
const KernelSet<Faulty, DType::bf16, KernelPath::matrix, Ints<96>, Ints<3>> faulty("Faulty");
}
"""


def test_the_main_loop_is_the_innermost_with_all_its_branches():
    assert Code(NESTED_LOOPS).main_loop() == Counts(
        matrix=1, vector=2, lds=1, memory=1, matrix_flop=16384, overlapped=1
    )


@pytest.mark.parametrize(
    ("load", "wait", "overlapped"),
    [
        ("global_load_dwordx4", "s_waitcnt vmcnt(1)", 3),
        ("global_load_dwordx4", "s_waitcnt lgkmcnt(0)", 3),
        ("global_load_dwordx4", "s_waitcnt vmcnt(0) lgkmcnt(0)", 2),
        ("buffer_load_b128", "s_wait_loadcnt 0x0", 2),
        ("buffer_load_b128", "s_wait_loadcnt_dscnt 0x3", 2),
        ("buffer_load_b128", "s_wait_loadcnt_dscnt 0x100", 3),
        ("global_load_ushort", "s_waitcnt vmcnt(1)", 0),
    ],
)
def test_a_wide_load_overlaps_products_until_a_wait_for_all_loads(load, wait, overlapped):
    product = "v_mfma_f32_16x16x16_bf16"
    loop = [product, wait, product, load, product, "s_cbranch_scc0 L0", "s_endpgm"]
    assert Code("\n    ".join(["<L0>:", *loop])).main_loop().overlapped == overlapped


def code_of(lines, **options):
    return Code("\n".join(line if line.startswith("<") else f"    {line}" for line in lines), **options)


def streaming_loop(load, wait, *others):
    """Two groups of two loads, of which one is awaited and loaded again while the other is in flight."""
    half = [wait, "v_mfma_f32_16x16x16_bf16", load, load]
    return ["<L0>:", *half, *others, *half, "s_cbranch_scc0 L0", "s_endpgm"]


@pytest.mark.parametrize(
    ("load", "wait", "reads_fp8", "in_flight"),
    [
        ("global_load_dwordx4", "s_waitcnt vmcnt(2)", False, 32),
        ("global_load_dwordx4", "s_waitcnt vmcnt(1) lgkmcnt(0)", False, 16),
        ("global_load_dwordx4", "s_waitcnt vmcnt(0)", False, 0),
        ("global_load_b128", "s_wait_loadcnt 0x2", False, 32),
        ("global_load_b128", "s_wait_loadcnt_dscnt 0x201", False, 32),
        ("global_load_b128", "s_wait_loadcnt_dscnt 0x2", False, 0),
        ("global_load_dwordx2", "s_waitcnt vmcnt(2)", False, 0),
        ("global_load_dwordx2", "s_waitcnt vmcnt(2)", True, 16),
        ("global_load_b32", "s_waitcnt vmcnt(2)", True, 0),
    ],
)
def test_the_wide_loads_that_a_wait_leaves_are_in_flight(load, wait, reads_fp8, in_flight):
    assert code_of(streaming_loop(load, wait), reads_fp8=reads_fp8).main_loop().in_flight == in_flight


@pytest.mark.parametrize(
    ("branch", "in_flight"), [("v_mul_f32", 32), ("global_load_dword", 16), ("s_waitcnt vmcnt(0)", 0)]
)
def test_the_worst_path_says_what_is_in_flight(branch, in_flight):
    lines = streaming_loop("global_load_dwordx4", "s_waitcnt vmcnt(2)", "s_cbranch_scc0 L2", "<L1>:")
    assert code_of([*lines, "<L2>:", branch, "s_branch L1"]).main_loop().in_flight == in_flight


@pytest.mark.parametrize(
    ("instruction", "widenings"),
    [("v_cvt_pk_f32_fp8_sdwa", 1), ("v_cvt_scalef32_pk_bf16_fp8", 1), ("v_cvt_pk_fp8_f32", 0)],
)
def test_only_the_streaming_loop_counts_for_native_fp8(instruction, widenings):
    product, widen = "v_mfma_f32_16x16x16_bf16", "v_cvt_pk_f32_fp8_e32"
    gathering = ["<L1>:", "global_load_ubyte", widen, widen, product, product, "s_cbranch_scc0 L1"]
    streaming = streaming_loop("global_load_dwordx2", "s_waitcnt vmcnt(2)", instruction)
    for lines in ([*gathering, *streaming], [*streaming[:-1], *gathering, "s_endpgm"]):
        assert code_of(lines, reads_fp8=True).main_loop().widenings == widenings


def test_the_loop_that_restores_subnormals_is_left_out():
    product = "v_mfma_f32_16x16x16f16"
    restoring = ["<L1>:", "v_pk_min_u16", product, product, "s_cbranch_scc0 L1"]
    lines = ["<L0>:", product, "v_pk_max_u16", *restoring, "s_cbranch_scc0 L0", "s_endpgm"]
    assert code_of(lines).main_loop() == Counts(matrix=1, vector=1, matrix_flop=8192)


def test_a_rare_branch_after_the_loop_is_left_out():
    loop = ["<L0>:", "v_mfma_f32_16x16x16f16", "s_cbranch_scc0 L2", "<L1>:", "v_exp_f32", "s_cbranch_scc0 L0"]
    lines = [*loop, "s_endpgm", "<L2>:", "v_mul_f32", "v_mul_f32", "s_branch L1"]
    assert code_of(lines).main_loop() == Counts(matrix=1, vector=1, matrix_flop=8192)


def test_a_kernel_at_its_budget_passes():
    assert FORWARD.per_score(FORWARD.loop.vector) == 6
    assert list(budgets.faults_of(FORWARD)) == []


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"scratch_bytes": 4}, "uses 4 bytes of scratch"),
        ({"disassembly": "s_swappc_b64 s[30:31], s[4:5]"}, "calls a function"),
        ({"whole": Counts()}, "has no matrix instruction"),
        ({"loop": Counts()}, "has no loop with a matrix instruction"),
        ({"loop": dataclasses.replace(AT_BUDGET, vector=193)}, "takes 6.03 vector instructions"),
        ({"loop": dataclasses.replace(AT_BUDGET, lds=41)}, "takes 1.28 LDS instructions"),
        ({"loop": dataclasses.replace(AT_BUDGET, overlapped=96)}, "overlaps 75% of its products"),
        ({"threads": 256, "vgprs": 257, "lds_bytes": 100}, "fits 1 waves"),
        ({"threads": 256}, "fits 1 waves"),
        ({"lds_bytes": 0}, "has no kLdsBytes"),
    ],
)
def test_each_fault_is_named(change, fault):
    (found,) = budgets.faults_of(dataclasses.replace(FORWARD, **change))
    assert fault in found


# From e4m3fnuz, with 256 codes a lane in each round.
STREAMING = Counts(64, 934, 17, 25, 64 * 8192, overlapped=64, in_flight=96, widenings=128)
DECODE = dataclasses.replace(FORWARD, variant=8, threads=256, vgprs=160, lds_bytes=17152, loop=STREAMING)


@pytest.mark.parametrize(
    ("kernel", "loop", "fault"),
    [
        ({}, {}, None),
        ({}, {"in_flight": 88}, "has only 88 bytes a lane in flight"),
        ({"dtype": "f16", "size": 256}, {"in_flight": 0}, "has only 0 bytes a lane in flight"),
        ({"size": 64}, {"in_flight": 0}, None),
        ({}, {"overlapped": 63}, "overlaps 98% of its products"),
        ({}, {"widenings": 127}, "widens 127 pairs of fp8 natively, but must widen 128"),
        ({"target": "gfx950"}, {"widenings": 0}, None),
        ({"variant": 7}, {"widenings": 0}, None),
        ({"variant": 7, "target": "gfx950", "dtype": "f16"}, {"widenings": 0}, "widens 0 pairs"),
        ({"variant": 7, "target": "gfx1201", "dtype": "f16"}, {}, "but must widen 256"),
        ({"variant": 5}, {"vector": 381, "widenings": 0}, "widens 0 pairs"),
        ({}, {"vector": 1040}, "takes 65.00 vector instructions a score, but may take 64"),
        ({"size": 64}, {"vector": 4096}, "but may take 255"),
        ({"size": 64, "variant": 5}, {}, "but may take 53"),
        ({"vgprs": 169}, {}, "fits 2 waves"),
    ],
)
def test_each_fault_with_a_cache_is_named(kernel, loop, fault):
    changed = dataclasses.replace(DECODE, **kernel, loop=dataclasses.replace(STREAMING, **loop))
    assert [fault in found for found in budgets.faults_of(changed)] == ([True] if fault else [])


def test_the_report_numbers_the_variants_as_the_kernels_do():
    header = (report.CSRC / "hip/attention/forward_tiles.h").read_text()
    names = re.findall(
        r"k(\w+)Forward", re.findall(r"enum ForwardVariant : int {(.*?)}", header, re.DOTALL)[0]
    )
    for variant, name in enumerate(names):
        kernel = dataclasses.replace(FORWARD, variant=variant)
        assert (kernel.is_paged, kernel.is_decode) == (name.endswith("Paged"), name.endswith("Decode"))
        formats = tuple(
            each for each in ("e4m3fn", "e4m3fnuz") if name.lower() in (f"{each}decode", "fp8paged")
        )
        assert fp8_formats(kernel.body, variant) == formats
    assert "E4m3fnDecode" in names


@pytest.mark.parametrize(("target", "most"), [("gfx942", 21504), ("gfx950", 53760), ("gfx1100", 43008)])
def test_lds_is_taken_in_whole_steps(target, most):
    three_workgroups = dataclasses.replace(FORWARD, target=target, threads=256, vgprs=32, lds_bytes=most)
    assert (
        dataclasses.replace(three_workgroups, lds_bytes=most + 1).waves_per_simd
        == three_workgroups.waves_per_simd * 2 / 3
    )


def test_a_target_without_matrix_units_needs_no_matrix_instruction():
    assert list(budgets.faults_of(dataclasses.replace(FORWARD, target="gfx1030", whole=Counts()))) == []


@pytest.mark.parametrize(
    ("vector", "faults"), [(800, []), (801, ["takes 25.03 vector instructions a score, but may take 25"])]
)
def test_no_attention_loop_may_take_more_than_25_vector_instructions_a_score(vector, faults):
    unbudgeted = dataclasses.replace(FORWARD, size=96, loop=dataclasses.replace(AT_BUDGET, vector=vector))
    assert list(budgets.faults_of(unbudgeted)) == faults


def kernel_with_loops(variant, *loops):
    """Each loop is a product of 32 cycles, the given lines, and a branch of 16. A SIMD holds one wave."""
    product = "v_mfma_f32_32x32x8_bf16 a[0:15], v[0:1], v[2:3], a[0:15]"
    lines = [
        line for n, body in enumerate(loops) for line in (f"<L{n}>:", product, *body, f"s_cbranch_scc0 L{n}")
    ]
    text = "\n".join(line if line.startswith("<") else f"\t{line}" for line in [*lines, "s_endpgm"])
    return dataclasses.replace(FORWARD, variant=variant, threads=256, disassembly=text)


@pytest.mark.parametrize(
    ("least", "fault"), [(45, ""), (46, "backward has a modelled matrix use of 45.5%, but must reach 46%")]
)
def test_a_pass_counts_only_the_products_that_it_needs(monkeypatch, least, fault):
    full, half_idle = kernel_with_loops(0, []), kernel_with_loops(1, ["s_nop 10"])
    budget = CycleBudget("backward", {"gfx942": least}, (Loop(full.name, 3), Loop(half_idle.name, 4)), 5)
    monkeypatch.setattr(cycles, "CYCLE_BUDGETS", [budget])
    (modelled,) = cycles.model_passes([full, half_idle], "gfx942")
    assert (modelled.percent, modelled.fault) == (pytest.approx(100 * 5 / (3 + 4 * 2), abs=0.1), fault)
    assert list(cycles.model_passes([full], "gfx942")) == []


@pytest.mark.parametrize(
    ("roles", "loops", "lengths"),
    [
        (Roles.SAME, [[], ["v_exp_f32_e32 v8, v9"]], [3]),
        (Roles.PAIRED, [[], ["v_exp_f32_e32 v8, v9"]], [3, 2]),
        (Roles.HALF_LOAD, [["s_cbranch_execz L9", "ds_write_b32 v8, v9", "<L9>:"]], [4, 3]),
    ],
)
def test_each_half_of_the_waves_replays_its_own_path(monkeypatch, roles, loops, lengths):
    kernel = kernel_with_loops(0, *loops)
    monkeypatch.setattr(
        cycles, "CYCLE_BUDGETS", [CycleBudget("pass", {"gfx942": 1}, (Loop(kernel.name, 1, roles),))]
    )
    (modelled,) = cycles.model_passes([kernel], "gfx942")
    assert list(map(len, modelled.estimates[kernel.name].paths)) == lengths


@pytest.mark.parametrize(("is_longest", "lengths"), [(False, [3, 2]), (True, [4, 3])])
def test_a_pair_replays_one_form_of_each_role(monkeypatch, is_longest, lengths):
    exponential = "v_exp_f32_e32 v8, v9"
    kernel = kernel_with_loops(0, [exponential, "s_nop 0"], ["s_nop 0"], [exponential], [])
    loop = Loop(kernel.name, 1, Roles.PAIRED, is_longest)
    monkeypatch.setattr(cycles, "CYCLE_BUDGETS", [CycleBudget("pass", {"gfx942": 1}, (loop,))])
    (modelled,) = cycles.model_passes([kernel], "gfx942")
    assert list(map(len, modelled.estimates[kernel.name].paths)) == lengths


def test_a_missed_cycle_budget_fails_the_command(hipcc, tmp_path, monkeypatch, capsys):
    kernel = kernel_with_loops(2, ["s_nop 10"])
    monkeypatch.setattr(report.recipe, "probe_rocwmma", lambda *_: [])
    monkeypatch.setattr(report, "compile_unit", lambda *_: None)
    monkeypatch.setattr(report, "read_kernels", lambda *_: [kernel])
    arguments = [
        "--hipcc",
        hipcc,
        "--targets",
        "gfx942",
        "--only",
        "forward_plain_bf16",
        "--out",
        str(tmp_path),
    ]
    for least, status in ((49, 0), (51, 1)):
        monkeypatch.setattr(
            cycles, "CYCLE_BUDGETS", [CycleBudget("forward", {"gfx942": least}, (Loop(kernel.name),))]
        )
        assert report.main([*arguments, "--stalls"]) == status
    printed = capsys.readouterr().out
    assert "gfx942: forward has a modelled matrix use of 50.0%, but must reach 51%" in printed
    assert "s_nop at 1: s_nop 10" in printed

    kernel = kernel_with_loops(2)
    assert report.main(arguments) == 1
    assert "has too few loops" in capsys.readouterr().out


def test_a_budget_needs_its_kernel():
    assert "AttentionForward<bf16, matrix, 64, 1>" in budgets.missing_kernels([], "gfx942")
    assert FORWARD.name in budgets.missing_kernels([], "gfx942")
    assert FORWARD.name not in budgets.missing_kernels([FORWARD], "gfx942")


def test_faults_are_read_from_real_machine_code(hipcc, tmp_path):
    (tmp_path / "faulty.hip").write_text(FAULTY_BODY)
    flags = ["-std=c++17", "-DHIPATTN_ISA_REPORT", f"-I{report.CSRC}", f"-I{report.CSRC}/include"]
    flags += ["--offload-arch=gfx1201", "--cuda-device-only", "--no-gpu-bundle-output"]
    subprocess.run([hipcc, *flags, "-c", "faulty.hip", "-o", "faulty.co"], cwd=tmp_path, check=True)
    (kernel,) = read_kernels(tmp_path / "faulty.co", "gfx1201", report.llvm_bin_of(hipcc))
    assert (kernel.name, kernel.threads, kernel.lds_bytes) == ("Faulty<bf16, matrix, 96, 3>", 128, 123456)
    assert kernel.scratch_bytes >= 400
    assert len(list(budgets.faults_of(kernel))) == 2


def test_a_fault_fails_the_command(hipcc, tmp_path, monkeypatch, capsys):
    arguments = ["--hipcc", hipcc, "--targets", "gfx942", "--only", "backward_rows", "--out", str(tmp_path)]
    assert report.main(arguments) == 0
    assert (tmp_path / "gfx942/attention_backward_rows.co").is_file()
    impossible = {"gfx942": budgets.Budget(vector=1, lds=1, waves=9)}
    monkeypatch.setitem(budgets.BUDGETS, "AttentionSinkGradient<f32, scalar, 0, 0>", impossible)
    assert report.main(arguments) == 1
    assert "but must fit 9" in capsys.readouterr().out


@pytest.mark.parametrize("files", [[], ["--budgeted"]], ids=["all", "budgeted"])
def test_a_run_that_compiles_nothing_fails(hipcc, tmp_path, monkeypatch, capsys, files):
    monkeypatch.setattr(report.recipe, "probe_rocwmma", lambda *_: [])
    monkeypatch.setattr(report, "CSRC", tmp_path)
    assert report.main(["--hipcc", hipcc, "--targets", "gfx942", "--out", str(tmp_path), *files]) == 1
    printed = capsys.readouterr().out
    assert "no kernel was compiled" in printed
    assert f"{FORWARD.name} has a budget, but was not compiled" in printed
