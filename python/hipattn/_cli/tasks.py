"""A unit of work for the worker. It announces each phase, so that a crash is blamed on the right code."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from hipattn._cli import text

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# Only torch's GPU allocator has a type of error for these.
_LACKS_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
_LACKS_COMPILER = ("can't run the compiler", "could not compile it")  # the emulator's


class Phase(NamedTuple):
    name: str
    is_ours: bool = False
    """It runs hipattn's kernels, so that they answer for its failure."""
    is_optional: bool = False
    """After it fails, the task starts again, and learns from `failure_of` to do without it."""


PREPARING = Phase("torch's own work")
KERNELS = Phase("hipattn's call", is_ours=True)


class TaskFailure(NamedTuple):
    """What ended a task early."""

    phase: Phase
    cause: str
    has_outside_cause: bool = False
    """Such as a lack of memory, for which no kernel answers."""

    @property
    def is_ours(self) -> bool:
        return self.phase.is_ours and not self.has_outside_cause

    @property
    def is_optional(self) -> bool:
        # A kernel that found no memory is not at fault, and so is not to be left out as one that is.
        return self.phase.is_optional and self.is_ours == self.phase.is_ours

    def as_fields(self) -> dict[str, Any]:
        """Of a row in a report."""
        return {"failure" if self.is_ours else "skipped": str(self)}

    def __str__(self) -> str:
        if self.is_ours:
            return self.cause
        return f"{self.phase.name} {'could not run' if self.has_outside_cause else 'failed'}: {self.cause}"


@dataclass(frozen=True)
class Task(Generic[T_co]):
    run: Callable[[], T_co]
    """It and its result can be pickled."""
    on_gpu: bool = True
    can_share: bool = False
    """It may run in a thread beside others."""


class _Attempt(threading.local):
    def __init__(self) -> None:
        self.phase = PREPARING
        self.on_gpu = False
        self.failures: Mapping[Phase, str] = {}
        self.announce: Callable[[Phase], None] = lambda phase: None


_attempt = _Attempt()


def attempt(
    task: Task[T], failures: Mapping[Phase, str], announce: Callable[[Phase], None]
) -> T | TaskFailure:
    """`announce` hears of each phase before it starts."""
    _attempt.on_gpu, _attempt.failures, _attempt.announce = task.on_gpu, failures, announce
    try:
        announce(PREPARING)
        return task.run()
    except Exception as error:
        phase = vars(error).get("raised_in", PREPARING)
        return TaskFailure(phase, text.describe_error(error), has_outside_cause(error))
    finally:
        vars(_attempt).update(vars(_Attempt()))


@contextmanager
def in_phase(phase: Phase) -> Iterator[None]:
    """A GPU reports a fault some time after the launch, so this waits for it on both sides."""
    outer = _attempt.phase
    _wait_for_gpu()
    _attempt.phase = phase
    _attempt.announce(phase)
    try:
        yield
        _wait_for_gpu()
    except Exception as error:
        vars(error).setdefault("raised_in", phase)
        raise
    finally:
        _attempt.phase = outer
        # After a fault the runtime may abort at any moment, and this phase is the cause.
        if not (_attempt.on_gpu and gpu_is_lost()):
            _attempt.announce(outer)


def failure_of(phase: Phase) -> str:
    """Why an earlier attempt of this task failed in the phase. Empty if none did."""
    return _attempt.failures.get(phase, "")


def has_outside_cause(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in (*_LACKS_MEMORY, *_LACKS_COMPILER)
    )


def gpu_is_lost() -> bool:
    """After a fault, every call fails until the process ends."""
    try:
        _synchronize()
    except RuntimeError:
        return True
    return False


def _wait_for_gpu() -> None:
    if _attempt.on_gpu:
        _synchronize()


def _synchronize() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
