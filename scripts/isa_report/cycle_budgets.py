"""The least matrix use that the cycle model must give the main loops. See docs/internals/cycle-model.md."""

from dataclasses import dataclass
from enum import Enum, auto


class Roles(Enum):
    """What the two halves of a workgroup's waves do."""

    SAME = auto()
    HALF_LOAD = auto()  # the later half skips what is under a lane mask
    PAIRED = auto()  # each has a loop of its own, and the first half's takes the exponentials


@dataclass(frozen=True)
class Loop:
    kernel: str
    products: int = 1  # that it computes, where a pass has several loops
    roles: Roles = Roles.SAME
    # Of a kernel's loops for each form of step. The shortest is the unmasked one.
    is_longest: bool = False


@dataclass(frozen=True)
class CycleBudget:
    """A pass, and the least share of its loops' cycles that the products it needs must fill."""

    name: str
    least_percent: dict[str, int]  # for each target
    loops: tuple[Loop, ...]
    needed_products: int = 1


_FORMS = ("unmasked tiles", "the longest loop")


def _one_loop(name: str, kernel: str, **least_percent: int) -> CycleBudget:
    return CycleBudget(name, least_percent, (Loop(kernel),))


def _forward(size: int, **least_percent: int) -> CycleBudget:
    return _one_loop(
        f"forward, head size {size}", f"AttentionForward<bf16, matrix, {size}, 1>", **least_percent
    )


def _backward(query_roles: Roles, **least_percent: int) -> CycleBudget:
    queries = Loop("AttentionBackwardPipeline<bf16, matrix, 128, 0>", 3, query_roles)
    keys = Loop("AttentionBackwardPipeline<bf16, matrix, 128, 1>", 4, Roles.PAIRED)
    return CycleBudget("backward, head size 128", least_percent, (queries, keys), needed_products=5)


def _score_mod_forward(is_longest: bool, **least_percent: int) -> CycleBudget:
    loop = Loop("AttentionForward<bf16, matrix, 128, 3>", is_longest=is_longest)
    return CycleBudget(f"score-mod forward, {_FORMS[is_longest]}", least_percent, (loop,))


def _score_mod_backward(is_longest: bool, **least_percent: int) -> CycleBudget:
    queries = Loop("AttentionBackwardPipeline<bf16, matrix, 128, 2>", 3, Roles.PAIRED, is_longest)
    keys = Loop("AttentionBackwardPipeline<bf16, matrix, 128, 3>", 4, Roles.PAIRED, is_longest)
    return CycleBudget(f"score-mod backward, {_FORMS[is_longest]}", least_percent, (queries, keys), 5)


def _convolution(variant: int, **least_percent: int) -> CycleBudget:
    kernel = f"PipelinedConv1x1<bf16, matrix, 128, {variant}>"
    return _one_loop(f"convolution, layout {variant}", kernel, **least_percent)


def _indexer(**least_percent: int) -> CycleBudget:
    return _one_loop("indexer", "PipelinedIndexerScores<bf16, matrix, 128, 0>", **least_percent)


def _sparse(roles: Roles, **least_percent: int) -> CycleBudget:
    loop = Loop("SparseForward<bf16, matrix, 576, 1>", roles=roles)
    return CycleBudget("sparse forward, 64 heads", least_percent, (loop,))


# Up to 5 points below what clang 22 gives.
CYCLE_BUDGETS = [
    _forward(64, gfx90a=88, gfx942=64, gfx950=54, gfx1100=76, gfx1151=78, gfx1201=70),
    _forward(128, gfx90a=94, gfx942=83, gfx950=77, gfx1100=85, gfx1151=86, gfx1201=82),
    _forward(256, gfx90a=88, gfx942=72, gfx950=74, gfx1100=77, gfx1151=77, gfx1201=85),
    _backward(Roles.HALF_LOAD, gfx90a=66, gfx942=59),
    _backward(Roles.SAME, gfx950=55, gfx1201=58),
    _backward(Roles.PAIRED, gfx1100=61, gfx1151=61),
    _score_mod_forward(False, gfx90a=93, gfx942=82, gfx950=77, gfx1100=83, gfx1151=86, gfx1201=80),
    _score_mod_forward(True, gfx1100=73, gfx1151=76, gfx1201=66),
    _score_mod_backward(False, gfx90a=65, gfx942=51, gfx950=42, gfx1100=60, gfx1151=60, gfx1201=53),
    _score_mod_backward(True, gfx90a=50, gfx942=33, gfx950=25, gfx1100=50, gfx1151=50, gfx1201=42),
    _convolution(0, gfx90a=96, gfx942=91, gfx950=78, gfx1100=92, gfx1151=92, gfx1201=90),
    _convolution(1, gfx90a=89, gfx942=82, gfx950=69, gfx1100=88, gfx1151=88, gfx1201=86),
    _convolution(2, gfx90a=92, gfx942=85, gfx950=72, gfx1100=88, gfx1151=88, gfx1201=87),
    _convolution(3, gfx90a=87, gfx942=78, gfx950=67, gfx1100=86, gfx1151=86, gfx1201=85),
    _indexer(gfx90a=92, gfx942=80, gfx950=84, gfx1100=91, gfx1151=91, gfx1201=86),
    _sparse(Roles.SAME, gfx90a=70, gfx942=55, gfx1100=58, gfx1151=59, gfx1201=68),
    _sparse(Roles.PAIRED, gfx950=55),
]
