"""Issues the instructions of every resident wavefront, slot by slot, on four SIMDs.

A wave issues in order, and sleeps until what it needs is ready. Priority, then age, wins a slot.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..targets import SIMDS
from .instructions import VECTOR_KINDS, Instruction, Kind
from .paths import LoopPath
from .timings import Timings

_NEVER = 1 << 60
_LONG_AGO = -99
_HISTORY = 64  # the most requests that a counter or a queue can tell apart
_BARRIER = Instruction(0, "s_barrier", "", Kind.BARRIER)


class Stall(NamedTuple):
    cause: str
    address: int = 0  # of the instruction that waits, or 0


@dataclass
class Pipe:
    """Serves requests in order."""

    busy_cycles: int = 0
    ends: deque[int] = field(default_factory=lambda: deque([0] * _HISTORY, _HISTORY))

    @property
    def free_at(self) -> int:
        return self.ends[-1]

    def serve(self, start: int, cycles: int) -> int:
        self.busy_cycles += cycles
        self.ends.append(max(self.free_at, start) + cycles)
        return self.free_at


@dataclass
class _Simd:
    """Its times say when it can next issue each kind of instruction."""

    lds_bus: Pipe
    cache: Pipe
    matrix: Pipe = field(default_factory=Pipe)
    vector: Pipe = field(default_factory=Pipe)
    waves: list["_Wave"] = field(default_factory=list)  # the oldest first
    by_priority: list["_Wave"] = field(default_factory=list)
    transcendental_at: int = 0
    packed_at: int = 0
    transfer_at: int = 0
    scalar_at: int = 0
    half_used_slot: tuple[int, bool] | None = None  # its time, and whether its instruction was simple


@dataclass
class _Workgroup:
    lds_banks: Pipe
    waves: list["_Wave"] = field(default_factory=list)
    arrivals: defaultdict[int, list[int]] = field(
        default_factory=lambda: defaultdict(list)
    )  # at each barrier


@dataclass
class _Wave:
    code: list[Instruction]
    loop_start: int  # in `code`
    workgroup: _Workgroup
    simd: _Simd
    wakes_at: int
    stall: Stall = field(default=Stall("issue"))
    position: int = 0
    iterations: int = 0
    priority: int = 0
    barriers_signalled: int = 0
    ready_at: dict[str, int] = field(default_factory=dict)  # for each register
    # For each counter, when its latest requests end.
    requests: defaultdict[str, deque[int]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_HISTORY))
    )

    def sleep(self, until: int, cause: str, instruction: Instruction) -> None:
        self.wakes_at, self.stall = until, Stall(cause, instruction.address)


class ComputeUnit:
    """On RDNA, the pair of them that a workgroup runs on."""

    def __init__(self, timings: Timings, paths: Sequence[LoopPath], workgroups: int, lag: int = 0) -> None:
        """`paths` has one for each wavefront of a workgroup. The later half lag by `lag` barriers."""
        self._timings = timings
        self._now = 0
        buses = [Pipe() for _ in range(SIMDS // 2)]
        caches = [Pipe() for _ in range(timings.compute_units)]
        banks = [Pipe() for _ in range(timings.compute_units)]
        self._simds = [_Simd(buses[index // 2], caches[index // 2 % len(caches)]) for index in range(SIMDS)]
        self._waves: list[_Wave] = []
        for number in range(workgroups):
            workgroup = _Workgroup(banks[number % len(banks)])
            for index, path in enumerate(paths):
                lead_in = [_BARRIER] * (lag if 2 * index >= len(paths) else 0)
                simd = self._simds[len(self._waves) % SIMDS]
                # Workgroups do not start together.
                start = number * timings.issue_interval * len(path)
                wave = _Wave(lead_in + path, len(lead_in), workgroup, simd, start)
                for waves in (self._waves, workgroup.waves, simd.waves, simd.by_priority):
                    waves.append(wave)
        self.pipes = {
            "matrix": [simd.matrix for simd in self._simds],
            "vector": [simd.vector for simd in self._simds],
            "LDS": banks,
            "LDS bus": buses,
            "cache": caches,
        }
        self.flop = 0
        self.matrix_idle_cycles: defaultdict[Stall, float] = defaultdict(float)

    def run(self, iterations: int) -> int:
        """Counts afresh while the first wavefront goes round so many times, and returns the cycles."""
        self.flop = 0
        self.matrix_idle_cycles.clear()
        for pipes in self.pipes.values():
            for pipe in pipes:
                pipe.busy_cycles = 0
        start, last_iteration = self._now, self._waves[0].iterations + iterations
        while self._waves[0].iterations < last_iteration:
            if all(wave.wakes_at == _NEVER for wave in self._waves):
                raise ValueError("the waves' barriers do not match")
            for simd in self._simds:
                for wave in simd.by_priority:
                    if wave.wakes_at <= self._now:
                        self._try_to_issue(wave)
                if simd.waves and simd.matrix.free_at <= self._now:
                    self._blame_idle_slot(simd)
            self._now += self._timings.issue_interval
        return self._now - start

    def _blame_idle_slot(self, simd: _Simd) -> None:
        is_busy = simd.vector.free_at > self._now
        stalls = [Stall("vector ALU")] if is_busy else [wave.stall for wave in simd.waves]
        for stall in stalls:
            self.matrix_idle_cycles[stall] += self._timings.issue_interval / len(stalls)

    def _try_to_issue(self, wave: _Wave) -> None:
        timings, instruction = self._timings, wave.code[wave.position]
        earliest, cause = self._earliest_issue(wave, instruction)
        if earliest > self._now:
            wave.sleep(earliest, cause, instruction)
            return
        delay = timings.issue_interval if instruction.target is None else timings.branch_latency
        wave.sleep(self._now + delay, "issue", instruction)
        if instruction.kind in VECTOR_KINDS:
            self._issue_vector(wave, instruction)
        elif instruction.kind is Kind.LDS:
            self._issue_lds(wave, instruction)
        elif instruction.kind is Kind.MEMORY:
            self._issue_memory(wave, instruction)
        elif instruction.kind is Kind.BARRIER:
            self._issue_barrier(wave, instruction)
        else:
            self._issue_scalar(wave, instruction)
        wave.position += 1
        if wave.position == len(wave.code):
            wave.position = wave.loop_start
            wave.iterations += 1

    def _earliest_issue(self, wave: _Wave, instruction: Instruction) -> tuple[int, str]:
        """With what it waits for."""
        timings, simd, kind = self._timings, wave.simd, instruction.kind
        if kind is Kind.WAIT:
            ends = [
                (wave.requests[counter][-1 - in_flight], counter)
                for counter, in_flight in instruction.waits
                if len(wave.requests[counter]) > in_flight
            ]
            end, counter = max(ends, default=(0, "ds"))
            return end, "LDS wait" if counter == "ds" else "memory wait"
        operands_at = max(
            (wave.ready_at.get(each, _LONG_AGO) for each in instruction.reads), default=_LONG_AGO
        )
        if kind in VECTOR_KINDS:
            return max((operands_at, "dependence"), (self._vector_slot_at(simd, instruction), "issue"))
        if kind is Kind.LDS:
            room = simd.lds_bus.ends[-timings.lds_queue_depth], "queue of LDS"
        elif kind is Kind.MEMORY:
            room = simd.cache.ends[-2 * timings.lds_queue_depth], "queue of memory"
        else:
            return simd.scalar_at if kind is Kind.SCALAR else 0, "issue"
        return max((operands_at + timings.operand_latency, "dependence"), (simd.transfer_at, "issue"), room)

    def _vector_slot_at(self, simd: _Simd, instruction: Instruction) -> int:
        if instruction.kind is Kind.MATRIX:
            return max(simd.vector.free_at, simd.matrix.free_at)
        if instruction.kind is Kind.TRANSCENDENTAL:
            return max(simd.vector.free_at, simd.transcendental_at)
        if instruction.kind is Kind.PACKED:
            return max(simd.vector.free_at, simd.packed_at)
        first = simd.half_used_slot
        co_issues = first is not None and first[0] == self._now and (first[1] or instruction.is_simple)
        return 0 if co_issues else simd.vector.free_at

    def _issue_vector(self, wave: _Wave, instruction: Instruction) -> None:
        timings, now, simd = self._timings, self._now, wave.simd
        cycles, latency = timings.issue_interval, timings.vector_latency
        if instruction.kind is Kind.MATRIX:
            cycles = instruction.hold_cycles
            latency = instruction.matrix_cycles + (12 if timings.is_cdna else 4)
            end = simd.matrix.serve(now, instruction.matrix_cycles)
            if timings.is_cdna:
                simd.packed_at = end + min(cycles, 8) + 4
                simd.transfer_at = max(simd.transfer_at, now + 8 if cycles > 4 else now)
        elif instruction.kind is Kind.TRANSCENDENTAL:
            simd.transcendental_at = now + timings.transcendental_cycles
            # RDNA runs it beside the other vector instructions.
            cycles, latency = (timings.transcendental_cycles,) * 2 if timings.is_cdna else (1, 10)
        elif instruction.is_quarter_rate:
            cycles, latency = 4 * cycles, latency + 3 * cycles
        is_first = simd.vector.free_at <= now
        leaves_room = (
            timings.co_issues and is_first and instruction.kind is Kind.VECTOR and simd.packed_at <= now
        )
        simd.half_used_slot = (now, instruction.is_simple) if leaves_room else None
        simd.vector.serve(now, cycles if is_first else 0)
        wave.ready_at.update(dict.fromkeys(instruction.writes, now + latency))
        self.flop += instruction.flop

    def _issue_lds(self, wave: _Wave, instruction: Instruction) -> None:
        timings, now = self._timings, self._now
        size = instruction.lane_bytes * timings.lanes
        wave.simd.transfer_at = now + timings.issue_interval
        addresses = 4 * timings.lanes if instruction.is_store else 0
        sent = wave.simd.lds_bus.serve(now, (size + addresses) // timings.lds_bus_rate)
        if instruction.is_store and timings.is_cdna:  # the wavefront stays until its registers are sent
            wave.sleep(max(wave.wakes_at, sent), "LDS store", instruction)
        served = wave.workgroup.lds_banks.serve(now, size // timings.lds_rate)
        wave.requests["ds"].append(max(sent, served) + timings.lds_latency)

    def _issue_memory(self, wave: _Wave, instruction: Instruction) -> None:
        timings, now = self._timings, self._now
        size = instruction.lane_bytes * timings.lanes
        wave.simd.transfer_at = now + timings.issue_interval
        served = wave.simd.cache.serve(now, size // timings.cache_rate)
        counter = "store" if instruction.is_store and not timings.is_cdna else "load"
        wave.requests[counter].append(served + timings.memory_latency)
        if "lds" in instruction.opcode + instruction.operands:
            wave.workgroup.lds_banks.serve(now, size // timings.lds_rate)

    def _issue_barrier(self, wave: _Wave, instruction: Instruction) -> None:
        """gfx12 splits a barrier into its signal and its wait."""
        workgroup = wave.workgroup
        if instruction.opcode != "s_barrier_wait":
            wave.barriers_signalled += 1
            workgroup.arrivals[wave.barriers_signalled].append(self._now)
        if instruction.opcode != "s_barrier_signal":
            wave.sleep(_NEVER, "barrier", instruction)
        arrivals = workgroup.arrivals[wave.barriers_signalled]
        if len(arrivals) < len(workgroup.waves):
            return
        release = max(arrivals[-1] + self._timings.barrier_latency, self._now + self._timings.issue_interval)
        for other in workgroup.waves:
            if other.barriers_signalled == wave.barriers_signalled and other.wakes_at == _NEVER:
                other.wakes_at = release

    def _issue_scalar(self, wave: _Wave, instruction: Instruction) -> None:
        timings, simd = self._timings, wave.simd
        if instruction.kind is Kind.SCALAR:
            simd.scalar_at = self._now + timings.issue_interval
            if instruction.opcode.startswith("s_load"):
                wave.requests["km"].append(self._now + timings.lds_latency)
        elif instruction.opcode == "s_nop":
            more = timings.issue_interval * int(instruction.operands, 0)
            wave.sleep(wave.wakes_at + more, "s_nop", instruction)
        elif instruction.opcode == "s_setprio":
            wave.priority = int(instruction.operands, 0)
            simd.by_priority = sorted(simd.waves, key=lambda each: -each.priority)
