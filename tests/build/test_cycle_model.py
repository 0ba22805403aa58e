"""The cycle model, on instruction streams so short that their cycles can be worked out by hand."""

from dataclasses import replace

import pytest

from scripts.isa_report.cycle_model.estimate import estimate
from scripts.isa_report.cycle_model.instructions import decode
from scripts.isa_report.cycle_model.paths import loop_path, matrix_loops
from scripts.isa_report.cycle_model.timings import TIMINGS

MFMA = "v_mfma_f32_16x16x16_bf16 a[0:3], v[0:1], v[2:3], a[0:3]"
WIDE_MFMA = "v_mfma_f32_32x32x8_bf16 a[0:15], v[0:1], v[2:3], a[0:15]"
ADD = "v_add_f32_e32 v8, v9, v10"
BRANCH_BACK = "s_cbranch_scc1 top"


def wmma(accumulator):
    sums = f"v[{accumulator}:{accumulator + 7}]"
    return f"v_wmma_f32_16x16x16_bf16 {sums}, v[0:7], v[8:15], {sums}"


def code_of(*lines, target="gfx942"):
    return decode("\n".join(line if line[0] == "<" else f"\t{line}" for line in lines), TIMINGS[target])


def path_of(*body, target="gfx942"):
    return loop_path(code_of("<top>:", *body, BRANCH_BACK, "s_endpgm", target=target), 0)


def run(*body, target="gfx942", waves=4, workgroups=1, **timings):
    """By default, one wave on each SIMD."""
    return estimate(replace(TIMINGS[target], **timings), [path_of(*body, target=target)], waves, workgroups)


def opcodes(path):
    return [instruction.opcode for instruction in path]


@pytest.mark.parametrize(
    ("target", "line", "cycles", "flop"),
    [
        ("gfx90a", MFMA, 32, 8192),
        ("gfx942", MFMA, 16, 8192),
        ("gfx942", WIDE_MFMA, 32, 16384),
        ("gfx942", "v_mfma_f32_16x16x4_f32 a[0:3], v0, v1, a[0:3]", 32, 2048),
        ("gfx950", "v_mfma_f32_32x32x16_bf16 a[0:15], v[0:3], v[4:7], a[0:15]", 32, 32768),
        ("gfx1151", wmma(16), 32, 8192),
        ("gfx1201", "v_wmma_f32_16x16x16_bf16 v[8:15], v[0:3], v[4:7], v[8:15]", 16, 8192),
        ("gfx1201", "v_wmma_f32_16x16x16_fp8_fp8 v[8:15], v[0:1], v[4:5], v[8:15]", 8, 8192),
    ],
)
def test_a_products_cycles(target, line, cycles, flop):
    (product,) = code_of(line, target=target)
    assert (product.matrix_cycles, product.flop) == (cycles, flop)


@pytest.mark.parametrize(
    ("opcode", "size"),
    [
        ("ds_read_u16", 4),
        ("ds_read_b64_tr_b16", 8),
        ("ds_read2st64_b64", 16),
        ("ds_load_2addr_b32", 8),
        ("buffer_load_dwordx4", 16),
        ("global_load_lds_dwordx4", 16),
        ("global_load_b128", 16),
    ],
)
def test_the_bytes_that_a_lane_moves(opcode, size):
    assert code_of(f"{opcode} v0, v1")[0].lane_bytes == size


@pytest.mark.parametrize(
    ("line", "waits"),
    [
        ("s_waitcnt vmcnt(2) lgkmcnt(1)", {"load": 2, "ds": 1, "km": 1}),
        ("s_waitcnt_vscnt null, 0x0", {"store": 0}),
        ("s_wait_loadcnt_dscnt 0x301", {"load": 3, "ds": 1}),
    ],
)
def test_what_a_wait_leaves_in_flight(line, waits):
    assert dict(code_of(line)[0].waits) == waits


def test_addresses_come_from_the_disassembly():
    lines = (
        "0000000000001f00 <L0>:",
        "\ts_nop 0     // 000000001F00: BF800000",
        "\ts_branch L0 // 000000001F04: BF82FFFE",
    )
    code = decode("\n".join(lines), TIMINGS["gfx942"])
    assert [(each.address, each.operands, each.target) for each in code] == [
        (0x1F00, "0", None),
        (0x1F04, "L0", 0x1F00),
    ]


@pytest.mark.parametrize(
    ("optional", "runs"),
    [(ADD, False), (MFMA, True), ("s_barrier", True), ("buffer_load_dwordx4 v[4:7], v8, s[0:3], 0", True)],
)
def test_a_scalar_branch_skips_only_what_random_data_can_do_without(optional, runs):
    path = path_of(WIDE_MFMA, "s_cbranch_vccz after", optional, "<after>:")
    assert (optional.split()[0] in opcodes(path)) == runs


def test_code_under_a_lane_mask_runs_unless_told_otherwise():
    code = code_of("<top>:", MFMA, "s_cbranch_execz after", ADD, "<after>:", BRANCH_BACK, "s_endpgm")
    assert len(loop_path(code, 0)) == 4
    assert len(loop_path(code, 0, has_idle_lanes=True)) == len(loop_path(code, 0, {1: True})) == 3


def test_products_that_lie_after_the_loops_end_are_on_its_path():
    loop = "<top>:", "s_cbranch_vccz products", "<latch>:", "s_cbranch_scc0 end", "s_branch top"
    code = code_of(*loop, "<products>:", MFMA, "s_branch latch", "<end>:", "s_endpgm")
    assert [[each.address for each in path] for path in matrix_loops(code)] == [[0, 3, 4, 1, 2]]


def test_the_main_loop_is_innermost_and_multiplies_most_in_the_fewest_instructions():
    def loop(name, *body):
        return f"<{name}>:", *body, f"s_cbranch_scc1 {name}"

    loops = loop("few", MFMA), loop("masked", MFMA, MFMA, ADD), loop("main", MFMA, MFMA), loop("none", ADD)
    code = code_of(*loop("outer", ADD, *(line for each in loops for line in each)), "s_endpgm")
    assert [(path[0].address, len(path)) for path in matrix_loops(code)] == [(7, 3), (3, 4), (1, 2)]


def test_vector_instructions_hide_behind_an_mfma_until_they_outlast_it():
    # A step is the product, the additions at 4 cycles each, and 16 cycles for the branch.
    assert run(WIDE_MFMA, *[ADD] * 3).cycles == pytest.approx(32)
    slow = run(WIDE_MFMA, *[ADD] * 11)
    assert (slow.cycles, slow.matrix_use) == pytest.approx((4 + 44 + 16, 0.5))


def test_a_second_wave_fills_the_gaps_of_the_first():
    body = WIDE_MFMA, "s_nop 10"
    assert run(*body).matrix_use == pytest.approx(0.5)
    assert run(*body, workgroups=2).matrix_use == pytest.approx(1)


def test_packed_arithmetic_and_the_next_mfma_take_turns():
    packed = "v_pk_mul_f32 v[8:9], v[10:11], v[12:13]"
    assert run(WIDE_MFMA, packed).cycles == pytest.approx(32 + 8 + 4 + 16)


@pytest.mark.parametrize(("target", "each"), [("gfx942", 16), ("gfx950", 8)])
def test_an_exponential_blocks_cdnas_vector_alu(target, each):
    assert run(MFMA, *["v_exp_f32_e32 v8, v9"] * 4, ADD, target=target).cycles == pytest.approx(
        4 + 4 * each + 4 + 16
    )


def test_gfx950_issues_two_waves_simple_instructions_together():
    def cycles(line):
        return run(MFMA, *[line] * 200, target="gfx950", workgroups=2).cycles

    assert 800 <= cycles(ADD) < 1200 < 1600 <= cycles("v_max_f32_e32 v8, v9, v10")


def test_a_wmma_blocks_the_vector_alu():
    assert run(
        wmma(16), *[ADD.replace("v8", "v40")] * 32, target="gfx1151", workgroups=4
    ).matrix_use == pytest.approx(0.5, abs=0.03)


def test_a_wait_for_a_load_costs_its_latency_and_is_named():
    load = "global_load_dword v4, v[6:7], off"
    waiting = run(load, "s_waitcnt vmcnt(0)", WIDE_MFMA)
    assert waiting.cycles == pytest.approx(4 + 500 + 4 + 4 + 16, abs=4)
    assert next(iter(waiting.stalls)) == ("memory wait", 1)
    assert "memory wait at 1: s_waitcnt vmcnt(0)" in waiting.stall_profile()
    assert waiting.matrix_use + sum(waiting.stalls.values()) == pytest.approx(1, abs=0.01)
    assert run(load, "s_waitcnt vmcnt(1)", WIDE_MFMA).cycles < 0.55 * waiting.cycles


@pytest.mark.parametrize(("target", "rate"), [("gfx942", 128), ("gfx950", 256)])
def test_lds_limits_a_loop_that_reads_too_much(target, rate):
    result = run(MFMA, *["ds_read_b128 v[4:7], v8"] * 16, "s_waitcnt lgkmcnt(12)", target=target)
    assert result.cycles == pytest.approx(4 * 16 * 1024 / rate, rel=0.05)
    assert result.use["LDS"] == pytest.approx(1, abs=0.05)


def test_staggered_waves_multiply_while_the_others_add_if_products_have_priority():
    def matrix_use(lag, priority):
        products = f"s_setprio {priority}", *[WIDE_MFMA] * 16, "s_setprio 0"
        path = path_of(*products, "s_barrier", *[ADD] * 100, "s_barrier")
        return estimate(TIMINGS["gfx942"], [path], 8, 1, lag).matrix_use

    assert matrix_use(lag=0, priority=1) == pytest.approx(512 / (512 + 400), abs=0.03)
    # The older waves' additions would take every slot.
    assert matrix_use(lag=1, priority=0) < 0.75
    assert matrix_use(lag=1, priority=1) > 0.9


def test_barriers_that_never_meet_are_an_error():
    waits_only = path_of(wmma(16), "s_barrier_wait -1", target="gfx1201")
    with pytest.raises(ValueError, match="barriers do not match"):
        estimate(TIMINGS["gfx1201"], [waits_only], 4, 1)
