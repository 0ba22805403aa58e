"""Chooses the one path through a loop that the model replays."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from .instructions import Instruction, Kind

LoopPath = list[Instruction]
# A path that shares its start with others: the steps before, the last instruction, and whether it branched.
_Trail: TypeAlias = "tuple[_Trail, Instruction, bool] | None"


class _Merit(NamedTuple):
    """Of two paths, the one with the greater merit is taken.

    Full tiles of random data need every product, load and barrier. What else a scalar branch can skip, such
    as a mask or a rescale, they mostly do skip.
    """

    matrix_cycles: int = 0
    wide_loads: int = 0
    barriers: int = 0
    minus_masked_blocks_skipped: int = 0
    minus_length: int = 0

    def after(self, instruction: Instruction, skips_masked_block: bool) -> "_Merit":
        is_wide_load = (
            instruction.opcode.startswith(("buffer", "global_load")) and instruction.lane_bytes == 16
        )
        return _Merit(
            self.matrix_cycles + instruction.matrix_cycles,
            self.wide_loads + is_wide_load,
            self.barriers + (instruction.kind is Kind.BARRIER),
            self.minus_masked_blocks_skipped - skips_masked_block,
            self.minus_length - 1,
        )


_Frontier = dict[int, tuple[_Merit, _Trail]]  # the best path to each address


def loop_path(
    code: Sequence[Instruction], head: int, forced: Mapping[int, bool] = {}, has_idle_lanes: bool = False
) -> LoopPath:
    """From the address `head` back to it, or empty if no branch leads back. Inner loops run once.

    `forced` says whether some branches are taken. Code under a lane mask runs, unless `has_idle_lanes`.
    """
    jumps_back = _sweep(code, {head: (_Merit(), None)}, forced, has_idle_lanes)
    path = _path_to(head, jumps_back)
    if matrix_cycles_of(path):
        return path
    # A compiler may lay the products out after the loop's end, from where they jump back into it.
    inside = {address: best for address, best in jumps_back.items() if address > head}
    detour = _path_to(head, _sweep(code, inside, forced, has_idle_lanes))
    repeats_nothing = len({each.address for each in detour}) == len(detour)
    return detour if repeats_nothing and matrix_cycles_of(detour) else path


def _sweep(
    code: Sequence[Instruction],
    starts: _Frontier,
    forced: Mapping[int, bool] = {},
    has_idle_lanes: bool = False,
) -> _Frontier:
    """Follows paths forwards, and returns the best that ends with a jump back, for each such target."""
    ahead = dict(starts)
    behind: _Frontier = {}
    for instruction, following in pairwise(code):
        if instruction.address not in ahead:
            continue
        merit, trail = ahead.pop(instruction.address)
        for is_taken, destination in _ways_on(instruction, following).items():
            if forced.get(instruction.address, is_taken) != is_taken:
                continue
            skips = instruction.opcode == ("s_cbranch_execz" if is_taken else "s_cbranch_execnz")
            new_merit = merit.after(instruction, skips and not has_idle_lanes)
            best = ahead if destination > instruction.address else behind
            if destination not in best or new_merit > best[destination][0]:
                best[destination] = new_merit, (trail, instruction, is_taken)
    return behind


def _path_to(address: int, frontier: _Frontier) -> LoopPath:
    trail = frontier[address][1] if address in frontier else None
    path = []
    while trail:
        trail, instruction, is_taken = trail
        path.append(instruction if is_taken else instruction._replace(target=None))
    return path[::-1]


def _ways_on(instruction: Instruction, following: Instruction) -> dict[bool, int]:
    """The next address, if it branches and if it does not."""
    ways = {} if instruction.target is None else {True: instruction.target}
    if instruction.opcode not in ("s_branch", "s_endpgm"):
        ways.setdefault(following.address == instruction.target, following.address)
    return ways


def matrix_cycles_of(path: LoopPath) -> int:
    return sum(instruction.matrix_cycles for instruction in path)


def has_exponentials(path: LoopPath) -> bool:
    return any(each.opcode.startswith("v_exp") for each in path)


def matrix_loops(code: Sequence[Instruction]) -> list[LoopPath]:
    """The innermost loops that multiply, with the main one first.

    That is one with exponentials, if any has them, then with the most products and the fewest instructions.
    """
    # For each loop's head, the index of the last branch back to it.
    latches = {
        each.target: index
        for index, each in enumerate(code)
        if each.target is not None and each.target <= each.address
    }
    straight = (
        _path_to(head, _sweep(code[: latch + 2], {head: (_Merit(), None)}))
        for head, latch in sorted(latches.items())
    )
    loops = list(filter(matrix_cycles_of, straight))
    loops = loops or list(filter(matrix_cycles_of, (loop_path(code, head) for head in sorted(latches))))

    def encloses(outer: LoopPath, inner: LoopPath) -> bool:
        return (
            outer is not inner
            and outer[0].address <= inner[0].address <= inner[-1].address <= outer[-1].address
        )

    def rank(path: LoopPath) -> tuple[bool, int, int]:
        return not has_exponentials(path), -matrix_cycles_of(path), len(path)

    return sorted((loop for loop in loops if not any(encloses(loop, other) for other in loops)), key=rank)
