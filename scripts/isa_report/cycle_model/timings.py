"""The model's constants. docs/internals/cycle-model.md gives the source of each."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Timings:
    """Times are in cycles, and rates in bytes a cycle. The defaults are gfx942's."""

    lanes: int = 64
    issue_interval: int = 4  # between two instructions of a wavefront
    matrix_cycles: int = 16  # of a 16 x 16 product of 16-bit elements
    transcendental_cycles: int = 16
    vector_latency: int = 4
    operand_latency: int = 0  # more, when LDS or memory reads a vector result
    co_issues: bool = False  # two wavefronts' vector instructions, if one is simple and no product runs
    branch_latency: int = 16
    barrier_latency: int = 16
    lds_rate: int = 128  # of one array of banks
    lds_bus_rate: int = 64  # each way, between LDS and a pair of SIMDs
    lds_latency: int = 52
    lds_queue_depth: int = 8  # requests of a pair of SIMDs; the cache takes twice as many
    cache_rate: int = 64
    memory_latency: int = 500
    compute_units: int = 1  # under the four SIMDs, each with an LDS array and a first-level cache

    @property
    def is_cdna(self) -> bool:
        return self.lanes == 64


_RDNA3 = Timings(
    lanes=32,
    issue_interval=1,
    matrix_cycles=32,
    transcendental_cycles=4,
    vector_latency=5,
    operand_latency=13,
    branch_latency=9,
    barrier_latency=14,
    lds_bus_rate=128,
    lds_latency=32,
    compute_units=2,
)
TIMINGS = {
    "gfx90a": Timings(matrix_cycles=32),
    "gfx942": Timings(),
    "gfx950": Timings(transcendental_cycles=8, co_issues=True, lds_rate=256, lds_bus_rate=128),
    "gfx1100": _RDNA3,
    "gfx1151": _RDNA3,
    "gfx1201": replace(_RDNA3, matrix_cycles=16),
}
