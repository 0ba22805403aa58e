"""Turns a disassembly into instructions, each with the registers, pipes and counters that it uses."""

import re
from enum import Enum
from functools import cache
from typing import NamedTuple

from .timings import Timings


class Kind(Enum):
    """With the pattern of its opcodes. The first match decides."""

    MATRIX = r"v_(mfma|wmma)"
    TRANSCENDENTAL = r"v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos)_"
    PACKED = r"v_pk_\w+_[fb]32|v_dot"
    VECTOR = r"v_"
    LDS = r"ds_"
    HINT = r"s_delay_alu|s_wait_alu|s_waitcnt_depctr"  # takes no time, as the model tracks registers itself
    CONTROL = r"s_nop|s_setprio|s_clause|s_c?branch|buffer_\w*inv|global_inv|global_wb"
    MEMORY = r"buffer_|global_|flat_|scratch_"
    WAIT = r"s_wait"
    BARRIER = r"s_barrier"
    SCALAR = r"s_"


VECTOR_KINDS = (Kind.MATRIX, Kind.TRANSCENDENTAL, Kind.PACKED, Kind.VECTOR)

_LABEL = re.compile(r"(?:[0-9a-f]+ )?<(\w+)>:")
_INSTRUCTION = re.compile(r"\s+([a-z]\w+)([^/]*)(?:// ([0-9A-F]+):)?")
_REGISTERS = re.compile(r"\b([va])(?:(\d+)|\[(\d+):(\d+)\])")
_SIMPLE = re.compile(r"v_(add|sub|mul|fmac?|mov|and|or|xor|lshrrev|ashrrev)_[fbui]32(_e\d+)?$")
_MULTIPLY_ADD = re.compile(r"_fmac?_f32")
_QUARTER_RATE = re.compile(r"v_(mul_(lo|hi)_[iu]32|mad_\w*[iu]64_)")


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str
    kind: Kind
    target: int | None = None  # of a branch; on a path, only of one that is taken
    writes: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    is_simple: bool = False  # see Timings.co_issues
    is_quarter_rate: bool = False
    flop: int = 0  # of a matrix instruction or an FMA
    matrix_cycles: int = 0  # for which it fills the matrix pipe
    hold_cycles: int = 0  # for which a matrix instruction keeps other vector instructions from issuing
    lane_bytes: int = 0  # that LDS or memory moves
    is_store: bool = False
    waits: tuple[tuple[str, int], ...] = ()  # counters, each with the requests that may stay in flight

    def __str__(self) -> str:
        return f"{self.address:x}: {self.opcode} {self.operands}"


def decode(disassembly: str, timings: Timings) -> list[Instruction]:
    """Takes `llvm-objdump --disassemble --symbolize-operands`. A line with no address gets its number."""
    code: list[Instruction] = []
    labels: dict[str, int] = {}
    for line in disassembly.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(code)
        elif parts := _INSTRUCTION.match(line):
            address = int(parts[3], 16) if parts[3] else len(code)
            code.append(_decode_one(address, parts[1], parts[2].strip(), timings))
    return [
        each._replace(target=code[labels[each.operands]].address)
        if each.opcode.startswith(("s_branch", "s_cbranch"))
        else each
        for each in code
    ]


@cache
def _kind_of(opcode: str) -> Kind:
    return next(kind for kind in Kind if re.match(kind.value, opcode))


def _decode_one(address: int, opcode: str, operands: str, timings: Timings) -> Instruction:
    kind = _kind_of(opcode)
    bare = Instruction(address, opcode, operands, kind)
    if kind is Kind.WAIT:
        return bare._replace(waits=_waits_of(opcode, operands))
    if kind in (Kind.LDS, Kind.MEMORY):
        is_store = bool(re.search("write|store|atomic|ds_add", opcode))
        return bare._replace(reads=_registers_in(operands), lane_bytes=_lane_bytes(opcode), is_store=is_store)
    if kind not in VECTOR_KINDS:
        return bare
    # RDNA's dual instructions have two halves, each with its destination first.
    halves = [half.partition(",") for half in operands.split("::")]
    writes = _registers_in(" ".join(destination for destination, _, _ in halves))
    reads = _registers_in(" ".join(sources for _, _, sources in halves))
    if kind is Kind.MATRIX:
        return _with_product(bare._replace(writes=writes, reads=reads), timings)
    return bare._replace(
        writes=writes,
        reads=reads + writes if "mac" in opcode + operands else reads,
        is_simple=bool(_SIMPLE.match(opcode)),
        is_quarter_rate=bool(_QUARTER_RATE.match(opcode)),
        flop=2 * timings.lanes * len(_MULTIPLY_ADD.findall(opcode + operands)),
    )


def _with_product(product: Instruction, timings: Timings) -> Instruction:
    rows, columns, depth = map(int, re.findall(r"(\d+)x(\d+)x(\d+)", product.opcode)[0])
    source_registers = len(_registers_in(product.operands.split(",")[1]))
    is_f32 = bool(re.search(r"x\d+_?f32", product.opcode))
    cycles = timings.matrix_cycles * rows // 16
    if "f8f6f4" in product.opcode or (is_f32 and timings.matrix_cycles == 16):
        cycles *= 2
    if timings.is_cdna:
        hold = cycles + 8 if is_f32 else timings.issue_interval * (1 + source_registers // 4)
        # The pipe forwards an accumulator to the next product.
        reads = tuple(register for register in product.reads if register not in product.writes)
    else:
        hold = cycles = cycles // 2 if source_registers == 2 else cycles  # 8-bit operands
        reads = product.reads
    flop = 2 * rows * columns * depth
    return product._replace(reads=reads, flop=flop, matrix_cycles=cycles, hold_cycles=hold)


@cache
def _registers_in(operands: str) -> tuple[str, ...]:
    return tuple(
        f"{file}{number}"
        for file, single, first, last in _REGISTERS.findall(operands)
        for number in range(int(single or first), int(single or last) + 1)
    )


@cache
def _lane_bytes(opcode: str) -> int:
    in_bits = opcode.replace("dword", "b32").replace("short", "b16").replace("pk_add_", "b32")
    bits = re.search(r"_[biuf](\d+)", in_bits)
    count = re.search(r"(?:dwordx|read|write|_)(\d)(?:$|st64|addr|_b)", opcode)
    return max(4, int(bits[1]) // 8 if bits else 4) * (int(count[1]) if count else 1)


def _waits_of(opcode: str, operands: str) -> tuple[tuple[str, int], ...]:
    """Counters have gfx12's names: load, store, ds and km."""
    if opcode == "s_waitcnt":
        counters_of = {"vm": ["load"], "lgkm": ["ds", "km"]}
        fields = re.findall(r"(vm|lgkm)cnt\((\d+)\)", operands)
        return tuple((counter, int(count)) for name, count in fields for counter in counters_of[name])
    counters = re.findall(r"(load|store|ds|km)cnt", opcode.replace("vscnt", "storecnt"))
    count = int(operands.split()[-1], 0)
    # A wait for two counters holds a count in each byte.
    return tuple(zip(counters, divmod(count, 256) if len(counters) == 2 else [count], strict=False))
