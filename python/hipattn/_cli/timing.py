"""Times GPU work by replaying a captured graph, so that the host's speed plays no part."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from hipattn._cli.calls import Outputs

_BUDGET_MICROSECONDS = 100_000
_FEWEST_REPLAYS, _MOST_REPLAYS = 3, 50
# Covers AMD's Infinity Cache, which no device property reports.
_LEAST_FLUSH_BYTES = 256 << 20


class Replay:
    """A captured call. `outputs` holds the result of its latest replay."""

    def __init__(self, run: Callable[[], Outputs]) -> None:
        run()  # Loading a kernel, tuning and set-up can't be captured.
        # Not torch.cuda.graph, whose garbage collection takes longer than most measurements.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin()
        try:
            self.outputs = run()
        except BaseException:
            with suppress(RuntimeError):
                self._graph.capture_end()
            raise
        self._graph.capture_end()
        # Whatever the graph does not write must fail the check.
        for output in self.outputs:
            output.fill_(torch.nan if output.is_floating_point() else -1)
        self._graph.replay()

    def median_microseconds(self, flush: torch.Tensor, budget: float = _BUDGET_MICROSECONDS) -> float:
        (first,) = self._time(1, flush)
        replays = int(budget / max(first, 1))
        return statistics.median(self._time(min(max(replays, _FEWEST_REPLAYS), _MOST_REPLAYS), flush))

    def _time(self, replays: int, flush: torch.Tensor) -> list[float]:
        events = [(_timing_event(), _timing_event()) for _ in range(replays)]
        for start, end in events:
            # Clearing the cache also keeps the GPU busy while the host queues the replay.
            flush.zero_()
            start.record()
            self._graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in events]


def _timing_event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


@contextmanager
def timing_stream() -> Iterator[torch.Tensor]:
    """Enters a stream on which graphs can be captured. Yields a tensor whose writing clears the caches."""
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        size = max(_LEAST_FLUSH_BYTES, 2 * getattr(properties, "L2_cache_size", 0))
        yield torch.empty(size // 4, dtype=torch.int32, device="cuda")
