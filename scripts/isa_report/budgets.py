"""What the machine code must keep to."""

from collections.abc import Iterator
from dataclasses import dataclass

from .cycle_budgets import CYCLE_BUDGETS
from .kernels import Kernel, fp8_formats
from .targets import TARGETS


@dataclass(frozen=True)
class Budget:
    """Limits on the main loop."""

    vector: float  # these two are the most instructions for each score
    lds: float
    waves: float  # the fewest on a SIMD
    overlapped: float = 0.9  # the least share of matrix instructions that can run beside a load


def _by_family(cdna: Budget, gfx950: Budget, gfx11: Budget, gfx12: Budget) -> dict[str, Budget]:
    return {
        "gfx90a": cdna,
        "gfx942": cdna,
        "gfx950": gfx950,
        "gfx1100": gfx11,
        "gfx1151": gfx11,
        "gfx1201": gfx12,
    }


def _decode(*figures: tuple[float, float, float]) -> dict[str, Budget]:
    """For gfx90a, gfx942, gfx950, gfx11 and gfx12. Every product must overlap a load."""
    gfx90a, *others = (Budget(*each, overlapped=1) for each in figures)
    return _by_family(*others) | {"gfx90a": gfx90a}


BUDGETS = {
    "AttentionForward<bf16, matrix, 128, 1>": _by_family(
        Budget(6, 1.25, 2), Budget(5.2, 1.6, 2, overlapped=0.85), Budget(8.5, 4.6, 6), Budget(6.2, 2.5, 6)
    ),
    # The rest guard against regressions, a little above what clang 22 gives.
    "AttentionForward<bf16, matrix, 128, 0>": _by_family(
        Budget(13.5, 3.3, 2), Budget(10, 2.9, 2), Budget(16, 5, 6), Budget(14, 2.8, 6)
    ),
    # The paged variants. fp8's counts hold the widening of both formats, of which a call runs one.
    "AttentionForward<bf16, matrix, 128, 4>": _by_family(
        Budget(17.5, 2.2, 2), Budget(11.5, 1.9, 2), Budget(13, 5, 6), Budget(11, 2.8, 6)
    ),
    "AttentionForward<bf16, matrix, 128, 5>": {
        **_by_family(Budget(26, 2.4, 2), Budget(30, 2, 2), Budget(34, 5.2, 6), Budget(30, 3, 6)),
        "gfx90a": Budget(40, 2.4, 2),
    },
    # Decode, from a 16-bit cache, from e4m3fn and from e4m3fnuz.
    "AttentionForward<bf16, matrix, 128, 6>": _decode(
        (60, 1.7, 3), (56, 1.7, 3), (55, 1.7, 3), (96, 3, 8), (66, 2, 8)
    ),
    "AttentionForward<bf16, matrix, 256, 6>": _decode(
        (37, 1.5, 2), (35, 1.5, 2), (34, 1.5, 2), (73, 3, 5), (45, 1.9, 5)
    ),
    "AttentionForward<bf16, matrix, 128, 7>": _decode(
        (135, 1.2, 3), (132, 1.2, 3), (54, 1.2, 3), (166, 1.8, 7), (69, 1.3, 7)
    ),
    "AttentionForward<bf16, matrix, 256, 7>": _decode(
        (121, 1.5, 2), (119, 1.5, 2), (41, 1.5, 2), (155, 3, 5), (58, 1.9, 5)
    ),
    "AttentionForward<bf16, matrix, 128, 8>": _decode(
        (187, 1.2, 3), (64, 1.2, 3), (183, 1.2, 3), (209, 1.8, 7), (189, 1.3, 7)
    ),
    "AttentionForward<bf16, matrix, 256, 8>": _decode(
        (173, 1.5, 2), (50, 1.5, 2), (170, 1.5, 2), (198, 3, 5), (178, 1.9, 5)
    ),
    "AttentionBackward<bf16, matrix, 128, 0>": _by_family(
        Budget(5.7, 2.9, 2), Budget(4.3, 2.9, 2), Budget(7, 6.4, 2), Budget(5.1, 2.6, 4)
    ),
    "AttentionBackward<bf16, matrix, 128, 1>": _by_family(
        Budget(7.3, 3.7, 2), Budget(6, 3.7, 2), Budget(9, 8, 2), Budget(6.3, 4.8, 2)
    ),
    # Their loads cross the loop's end, or are the paired wave's, so only the cycle model sees them overlap.
    "AttentionBackwardPipeline<bf16, matrix, 128, 0>": _by_family(
        Budget(6.6, 1.4, 2, 0), Budget(3, 1.5, 2, 0), Budget(4.3, 5, 6, 0), Budget(3.6, 2.6, 4, 0)
    ),
    "AttentionBackwardPipeline<bf16, matrix, 128, 1>": _by_family(
        Budget(4.2, 1.2, 2, 0), Budget(3.4, 1.6, 2, 0), Budget(8, 5.6, 4, 0), Budget(5.1, 3.3, 8, 0)
    ),
    "PipelinedConv1x1<bf16, matrix, 128, 0>": _by_family(
        Budget(1.5, 1.7, 2), Budget(1.5, 1.7, 3), Budget(4.4, 3.9, 6), Budget(2.3, 2.2, 6)
    ),
    "PipelinedConv1x1<bf16, matrix, 128, 1>": _by_family(
        Budget(3, 2, 2), Budget(3, 2, 3), Budget(6.6, 4.1, 6), Budget(3.8, 2.5, 6)
    ),
    "PipelinedIndexerScores<bf16, matrix, 128, 0>": _by_family(
        Budget(6.3, 1.3, 2), Budget(6.3, 1.3, 3), Budget(6, 2.7, 6), Budget(5.6, 1.6, 8)
    ),
    # With its search for subnormals.
    "PipelinedIndexerScores<f16, matrix, 128, 0>": {"gfx90a": Budget(11, 1.3, 2)},
}


# A lane's bytes, in decode from head size 128 up. It loads 256 ahead, and uses half before it loads more.
_LEAST_IN_FLIGHT = 96
_DECODE_ROWS = 16


def _most_vector_in_attention(kernel: Kernel) -> int:
    """For each 512 FLOP of a 16-bit main loop. It is 25, but for the loops that fall short of that."""
    finds_subnormals = kernel.target == "gfx90a" and kernel.dtype == "f16"
    is_rdna = kernel.target.startswith(("gfx11", "gfx12"))
    reads_fp8 = bool(fp8_formats(kernel.body, kernel.variant))
    if kernel.is_decode:
        return 255 if reads_fp8 else 130  # it waits on memory, and 16 rows share the work on each key
    if kernel.is_paged:
        if reads_fp8 and kernel.size == 256 and kernel.target.startswith("gfx11"):
            return 66  # the wide loop, which widens in software
        return 53 if reads_fp8 else 32 if finds_subnormals else 25
    if kernel.body == "AttentionBackward" and kernel.size == 512 and (is_rdna or finds_subnormals):
        return 160  # with no VGPRs for a second loop, one loop holds the loads of every layout
    if finds_subnormals:
        return 65 if kernel.size == 32 else 60  # each product looks for subnormals
    if kernel.body == "AttentionForward":
        # 512 FLOP are four scores at size 32, and gfx11 takes 6.5 instructions to make each an operand.
        return 30 if kernel.size == 32 and kernel.target.startswith("gfx11") else 25
    return 45 if kernel.size == 32 else 25  # 512 FLOP are then four scores


def faults_of(kernel: Kernel) -> Iterator[str]:
    if kernel.scratch_bytes > 0:
        yield f"uses {kernel.scratch_bytes} bytes of scratch"
    if "s_swappc" in kernel.disassembly:
        yield "calls a function, whose result the compiler then takes to differ between lanes"
    if kernel.addresses_lds and kernel.lds_bytes == 0:
        yield "reads LDS, but its body has no kLdsBytes"
    has_units = kernel.dtype in TARGETS[kernel.target].matrix_types
    if kernel.path != "scalar" and has_units and kernel.whole.matrix == 0:
        yield "has no matrix instruction"
    is_attention = kernel.body.startswith(("AttentionForward", "AttentionBackward"))
    if is_attention and kernel.dtype != "f32" and kernel.loop.matrix > 0:
        yield from _excess(kernel, "vector", kernel.loop.vector, _most_vector_in_attention(kernel))
    if has_units:
        yield from _faults_with_caches(kernel)
    budget = BUDGETS.get(kernel.name, {}).get(kernel.target)
    if budget is None:
        return
    if kernel.waves_per_simd < budget.waves:
        yield f"fits {kernel.waves_per_simd:g} waves on a SIMD, but must fit {budget.waves:g}"
    if kernel.loop.matrix == 0:
        yield "has no loop with a matrix instruction"
        return
    if (share := kernel.loop.overlapped / kernel.loop.matrix) < budget.overlapped:
        yield f"overlaps {share:.0%} of its products with loads, but must overlap {budget.overlapped:.0%}"
    yield from _excess(kernel, "vector", kernel.loop.vector, budget.vector)
    yield from _excess(kernel, "LDS", kernel.loop.lds, budget.lds)


def _faults_with_caches(kernel: Kernel) -> Iterator[str]:
    loop, target = kernel.loop, TARGETS[kernel.target]
    if kernel.is_decode and kernel.size >= 128 and loop.in_flight < _LEAST_IN_FLIGHT:
        yield f"has only {loop.in_flight} bytes a lane in flight at times, but must keep {_LEAST_IN_FLIGHT}"
    # A target widens the format that its matrix units take.
    if set(fp8_formats(kernel.body, kernel.variant)) & set(target.matrix_types):
        # In decode, each code of a lane takes a multiply and an add for each row.
        pairs = loop.matrix_flop // (2 * _DECODE_ROWS * target.lanes) // 2 if kernel.is_decode else 1
        if loop.widenings < pairs:
            yield f"widens {loop.widenings} pairs of fp8 natively, but must widen {pairs}"


def _excess(kernel: Kernel, unit: str, count: int, most: float) -> Iterator[str]:
    if kernel.per_score(count) > most:
        yield f"takes {kernel.per_score(count):.2f} {unit} instructions a score, but may take {most:g}"


def missing_kernels(kernels: list[Kernel], target: str) -> list[str]:
    """Those that have a budget, which a new name would otherwise escape."""
    counted = {name for name, budgets in BUDGETS.items() if target in budgets}
    modelled = {loop.kernel for each in CYCLE_BUDGETS if target in each.least_percent for loop in each.loops}
    return sorted((counted | modelled) - {kernel.name for kernel in kernels})
