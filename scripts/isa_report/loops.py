"""Finds a kernel's main loop in its disassembly, and counts the loop's instructions."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

_LABEL = re.compile(r"(?:[0-9a-f]+ )?<(L\d+)>:")
_INSTRUCTION = re.compile(r"\s+([a-z]\w+)\s*(\S*)")
_MATRIX = re.compile(r"v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)")
_MULTIPLY_ADD = re.compile(r"v_(pk_|dual_)?(fma|dot2)")
_MEMORY = ("global_load", "global_store", "global_atomic", "buffer_load", "buffer_store", "flat_", "scratch_")
_WIDE_LOAD = re.compile(r"(global|buffer)_load_(dwordx4|b128)")
_ELEMENT_LOAD = re.compile(r"global_load_(ushort|u16|d16)")
# gfx12's combined wait holds the count of loads in its second byte.
_WAIT_FOR_ALL_LOADS = re.compile(r"\s+s_(waitcnt vmcnt\(0\)|wait_loadcnt 0x0\b|wait_loadcnt_dscnt 0x\w\w?\b)")
_RESTORES_SUBNORMALS = "v_pk_min_u16"  # only csrc/hip/tile/subnormal_products.h has it
_LOADS_ARRIVE = "s_wait_for_all_loads"  # stands for those, among the opcodes


@dataclass(frozen=True)
class Counts:
    matrix: int = 0
    vector: int = 0
    lds: int = 0
    memory: int = 0
    matrix_flop: int = 0
    overlapped: int = 0  # matrix instructions of a loop that can run while a 16-byte load is in flight

    @staticmethod
    def of(opcodes: list[str]) -> "Counts":
        shapes = [match for opcode in opcodes if (match := _MATRIX.match(opcode))]
        return Counts(
            matrix=len(shapes),
            vector=sum(opcode.startswith("v_") for opcode in opcodes) - len(shapes),
            lds=sum(opcode.startswith("ds_") for opcode in opcodes),
            memory=sum(opcode.startswith(_MEMORY) for opcode in opcodes),
            matrix_flop=sum(2 * int(shape[1]) * int(shape[2]) * int(shape[3]) for shape in shapes),
        )


def _innermost(loops: list[set[int]]) -> list[set[int]]:
    return [loop for loop in loops if not any(other < loop for other in loops)]


class Code:
    """One kernel as basic blocks, from `llvm-objdump --disassemble --symbolize-operands`."""

    def __init__(self, disassembly: str) -> None:
        self._blocks: list[list[str]] = [[]]
        labels: dict[str, int] = {}
        jumps: dict[int, str] = {}
        for line in disassembly.splitlines():
            if label := _LABEL.match(line):
                labels[label[1]] = len(self._blocks)
                self._blocks.append([])
            elif _WAIT_FOR_ALL_LOADS.match(line):
                self._blocks[-1].append(_LOADS_ARRIVE)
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
        loops = self._loops()
        restoring = [
            loop for loop in loops if any(_RESTORES_SUBNORMALS in self._blocks[index] for index in loop)
        ]
        skipped = set[int]().union(*_innermost(restoring))
        loops = [loop - skipped for loop in loops if loop - skipped]
        loops = [loop for loop in loops if any(multiplies[index] for index in loop)] or loops

        def rank(loop: set[int]) -> tuple[int, bool]:
            gathers = any(_ELEMENT_LOAD.match(opcode) for index in loop for opcode in self._blocks[index])
            return sum(multiplies[index] for index in loop), not gathers

        main = max(_innermost(loops), key=rank, default=set[int]())
        usual = self._up_to_end(main, [index for index in main if multiplies[index]])
        counts = Counts.of([opcode for index in usual for opcode in self._blocks[index]])
        return replace(counts, overlapped=self._count_overlapped(main))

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
                loading = bool(_WIDE_LOAD.match(opcode)) or (loading and opcode != _LOADS_ARRIVE)
                if loading and _MATRIX.match(opcode):
                    overlapped.add((index, place))
            reached = {(after, loading) for after in self._successors[index] if after in loop} - seen
            seen |= reached
            pending += reached
        return len(overlapped)

    def _loops(self) -> list[set[int]]:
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
        return list(loops.values())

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
