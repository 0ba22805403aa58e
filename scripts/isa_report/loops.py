"""Finds a kernel's main loop in its disassembly, and counts the loop's instructions."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

_LABEL = re.compile(r"(?:[0-9a-f]+ )?<(L\d+)>:")
_INSTRUCTION = re.compile(r"\s+([a-z]\w+)\s*(\S*)")
_MATRIX = re.compile(r"v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)")
_MULTIPLY_ADD = re.compile(r"v_(pk_|dual_)?(fma|dot2)")
_MEMORY = ("global_load", "global_store", "global_atomic", "buffer_load", "buffer_store", "flat_", "scratch_")
_LOAD = re.compile(r"(?:global|buffer)_load_([a-z0-9]+)")
_WIDE_BYTES = {"dwordx4": 16, "b128": 16, "dwordx2": 8, "b64": 8}
_ELEMENT_LOAD = re.compile(r"global_load_(ushort|u16|d16)")
_FP8_ELEMENT_LOAD = re.compile(r"global_load_(ubyte|u8|d16)")
_WIDENS_FP8 = re.compile(r"v_cvt_(pk_f32|scalef32_pk_b?f16)_fp8")
_WAIT_FOR_LOADS = re.compile(r"\s+s_(waitcnt vmcnt\(|wait_loadcnt |wait_loadcnt_dscnt )(\w+)")
_MOST_PENDING_LOADS = 64  # that a wait can count
_RESTORES_SUBNORMALS = "v_pk_min_u16"  # only csrc/hip/tile/subnormal_products.h has it
# Among the opcodes, this and the number of loads that may stay pending stand for any target's wait.
_LOADS_ARRIVE = "s_wait_for_loads_"


@dataclass(frozen=True)
class Counts:
    matrix: int = 0
    vector: int = 0
    lds: int = 0
    memory: int = 0
    matrix_flop: int = 0
    overlapped: int = 0  # matrix instructions of a loop that can run while a wide load is in flight
    in_flight: int = 0  # the fewest bytes that a lane's wide loads have in flight, anywhere in a loop
    widenings: int = 0  # instructions that each widen two fp8 codes

    @staticmethod
    def of(opcodes: list[str]) -> "Counts":
        shapes = [match for opcode in opcodes if (match := _MATRIX.match(opcode))]
        return Counts(
            matrix=len(shapes),
            vector=sum(opcode.startswith("v_") for opcode in opcodes) - len(shapes),
            lds=sum(opcode.startswith("ds_") for opcode in opcodes),
            memory=sum(opcode.startswith(_MEMORY) for opcode in opcodes),
            matrix_flop=sum(2 * int(shape[1]) * int(shape[2]) * int(shape[3]) for shape in shapes),
            widenings=sum(1 for _ in filter(_WIDENS_FP8.match, opcodes)),
        )


def _innermost(loops: list[set[int]]) -> list[set[int]]:
    return [loop for loop in loops if not any(other < loop for other in loops)]


class Code:
    """One kernel as basic blocks, from `llvm-objdump --disassemble --symbolize-operands`.

    A wide load has 16 bytes, or at least 8 in a kernel that reads fp8.
    """

    def __init__(self, disassembly: str, reads_fp8: bool = False) -> None:
        self._least_wide_bytes = 8 if reads_fp8 else 16
        self._element_load = _FP8_ELEMENT_LOAD if reads_fp8 else _ELEMENT_LOAD
        self._blocks: list[list[str]] = [[]]
        labels: dict[str, int] = {}
        jumps: dict[int, str] = {}
        for line in disassembly.splitlines():
            if label := _LABEL.match(line):
                labels[label[1]] = len(self._blocks)
                self._blocks.append([])
            elif wait := _WAIT_FOR_LOADS.match(line):
                # gfx12's combined wait holds the count of loads in its second byte.
                left = int(wait[2], 0) >> (8 if "dscnt" in wait[1] else 0)
                self._blocks[-1].append(f"{_LOADS_ARRIVE}{left}")
            elif instruction := _INSTRUCTION.match(line):
                self._blocks[-1].append(instruction[1])
                if instruction[1].startswith(("s_branch", "s_cbranch")):
                    jumps[len(self._blocks) - 1] = instruction[2]
                if instruction[1].startswith(("s_branch", "s_cbranch", "s_endpgm")):
                    self._blocks.append([])
        self._successors: dict[int, list[int]] = defaultdict(list)
        for index, block in enumerate(self._blocks[:-1]):
            if index in jumps:
                self._successors[index].append(labels[jumps[index]])
            if not block or block[-1] not in ("s_branch", "s_endpgm"):
                self._successors[index].append(index + 1)

    def opcodes(self) -> list[str]:
        return [opcode for block in self._blocks for opcode in block]

    def main_loop(self) -> Counts:
        """The innermost loop that multiplies most, with every branch inside it. All 0 if there is no loop.

        Of two that multiply alike, one that loads single elements is the fallback for unaligned tensors.
        The loops that restore subnormals on gfx90a are left out, since tensors without any skip them.
        So are the branches that the compiler lays out after the loop's end, as it does for HIPATTN_RARELY.
        """
        has_matrix = any(map(_MATRIX.match, self.opcodes()))
        multiplies = [
            sum(1 for _ in filter((_MATRIX if has_matrix else _MULTIPLY_ADD).match, block))
            for block in self._blocks
        ]
        loops = list(self._loops().values())
        restoring = [
            loop for loop in loops if any(_RESTORES_SUBNORMALS in self._blocks[index] for index in loop)
        ]
        skipped = set[int]().union(*_innermost(restoring))
        loops = [loop - skipped for loop in loops if loop - skipped]
        loops = [loop for loop in loops if any(multiplies[index] for index in loop)] or loops

        def rank(loop: set[int]) -> tuple[int, bool]:
            gathers = any(any(map(self._element_load.match, self._blocks[index])) for index in loop)
            return sum(multiplies[index] for index in loop), not gathers

        main = max(_innermost(loops), key=rank, default=set[int]())
        usual = self._up_to_end(main, [index for index in main if multiplies[index]])
        counts = Counts.of([opcode for index in usual for opcode in self._blocks[index]])
        return replace(counts, overlapped=self._count_overlapped(main), in_flight=self._least_in_flight(main))

    def _up_to_end(self, loop: set[int], multiplying: list[int]) -> set[int]:
        """Its blocks up to the first that follows all the products, and jumps back to before them."""
        if not multiplying:
            return loop
        starts = {index for index in loop if index <= min(multiplying)}
        ends = [
            index for index in loop if index >= max(multiplying) and starts & set(self._successors[index])
        ]
        return {index for index in loop if index <= min(ends, default=index)}

    def _count_overlapped(self, loop: set[int]) -> int:
        overlapped = set()
        pending = [(index, False) for index in loop]
        seen = set(pending)
        while pending:
            index, loading = pending.pop()
            for place, opcode in enumerate(self._blocks[index]):
                loading = self._wide_bytes(opcode) > 0 or (loading and opcode != f"{_LOADS_ARRIVE}0")
                if loading and _MATRIX.match(opcode):
                    overlapped.add((index, place))
            reached = {(after, loading) for after in self._successors[index] if after in loop} - seen
            seen |= reached
            pending += reached
        return len(overlapped)

    def _wide_bytes(self, opcode: str) -> int:
        width = _WIDE_BYTES.get(load[1], 0) if (load := _LOAD.match(opcode)) else 0
        return width if width >= self._least_wide_bytes else 0

    def _least_in_flight(self, loop: set[int]) -> int:
        """On any path, once the loop has gone round. Loads arrive in order, and a wait counts them all."""
        loops = self._loops()
        header = max(loop.intersection(loops), key=lambda index: len(loops[index]), default=None)
        if header is None:
            return 0
        amounts = set()
        pending: list[tuple[int, tuple[int, ...], bool]] = [(header, (), False)]
        seen = set(pending)
        while pending:
            index, loads, is_steady = pending.pop()
            for opcode in self._blocks[index]:
                if _LOAD.match(opcode):
                    loads = (self._wide_bytes(opcode), *loads)[:_MOST_PENDING_LOADS]
                elif opcode.startswith(_LOADS_ARRIVE):
                    loads = loads[: int(opcode.removeprefix(_LOADS_ARRIVE))]
                    if is_steady:
                        amounts.add(sum(loads))
            if 0 in amounts:
                return 0
            inside = loop.intersection(self._successors[index])
            reached = {(after, loads, is_steady or after == header) for after in inside} - seen
            seen |= reached
            pending += reached
        return min(amounts, default=0)

    def _loops(self) -> dict[int, set[int]]:
        """The blocks of each, by its header."""
        predecessors = defaultdict(list)
        for source, targets in self._successors.items():
            for target in targets:
                predecessors[target].append(source)
        loops: dict[int, set[int]] = {}
        for latch, header in self._back_edges():
            loop = loops.setdefault(header, {header})
            pending = [latch]
            while pending:
                if (index := pending.pop()) not in loop:
                    loop.add(index)
                    pending += predecessors[index]
        return loops

    def _back_edges(self) -> list[tuple[int, int]]:
        edges = []
        seen = {0}
        path = {0: iter(self._successors[0])}
        while path:
            source = next(reversed(path))
            target = next(path[source], None)
            if target is None:
                del path[source]
            elif target in path:
                edges.append((source, target))
            elif target not in seen:
                seen.add(target)
                path[target] = iter(self._successors[target])
        return edges
