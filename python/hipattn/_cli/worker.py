"""Runs tasks, and tells the supervisor of each step. A GPU fault ends this process, and not the command."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from hipattn._cli import tasks
from hipattn._cli.tasks import Phase, Task, TaskFailure

_MOST_THREADS = 8


class WorkItem(NamedTuple):
    number: int
    task: Task[Any]
    failures: Mapping[Phase, str]


class Began(NamedTuple):
    number: int
    phase: Phase


class Ended(NamedTuple):
    number: int
    outcome: Any
    """A result, or a failure that no further attempt can avoid."""


class Failed(NamedTuple):
    """The task is to start again."""

    number: int
    failure: TaskFailure


class GpuLost(NamedTuple):
    """The remaining tasks need a new process."""


Event = Began | Ended | Failed | GpuLost


def work(items: Sequence[WorkItem], send: Callable[[Event], None]) -> bool:
    """Returns whether the GPU still works. Emulated tasks mostly wait for g++, so they get a pool."""
    lock = threading.Lock()

    def send_in_turn(event: Event) -> None:
        with lock:
            send(event)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        pooled = [pool.submit(_run_with_retries, item, send_in_turn) for item in items if item.task.can_share]
        if not all(_run_with_retries(item, send_in_turn) for item in items if not item.task.can_share):
            send_in_turn(GpuLost())
            return False
        return all(future.result() for future in pooled)
    finally:
        pool.shutdown(cancel_futures=True)


def _run_with_retries(item: WorkItem, send: Callable[[Event], None]) -> bool:
    number, task, failures = item.number, item.task, dict(item.failures)
    while True:
        outcome = tasks.attempt(task, failures, lambda phase: send(Began(number, phase)))
        is_lost = task.on_gpu and tasks.gpu_is_lost()
        if not isinstance(outcome, TaskFailure) or not should_retry(outcome, failures):
            send(Ended(number, outcome))
            return not is_lost
        send(Failed(number, outcome))
        if is_lost:
            return False
        failures[outcome.phase] = outcome.cause


def should_retry(failure: TaskFailure, failures: Mapping[Phase, str]) -> bool:
    return failure.is_optional and failure.phase not in failures


def main() -> None:
    """Reads work items from stdin, and writes events to stdout. Whatever else is printed goes to stderr."""
    events = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def send(event: Event) -> None:
        events.write(pickle.dumps(event))
        events.flush()

    items: list[WorkItem] = pickle.load(sys.stdin.buffer)
    if torch.cuda.is_available() and any(item.task.on_gpu for item in items):
        # A GPU that has not come back from a fault fails once here, and not in each task.
        torch.ones(1, device="cuda").item()
    work(items, send)
