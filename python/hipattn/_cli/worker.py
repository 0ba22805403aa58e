"""Runs tasks, and tells the supervisor of each step. A GPU fault ends this process, and not the command."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from hipattn._cli import tasks
from hipattn._cli.tasks import Phase, Task, TaskFailure

_MOST_THREADS = 8


class WorkItem(NamedTuple):
    number: int
    task: Task[Any]
    failures: dict[Phase, str]

    def is_retried_after(self, outcome: object) -> bool:
        """It is after each optional phase's first failure, which this adds to `failures`."""
        if not isinstance(outcome, TaskFailure) or not outcome.is_optional or outcome.phase in self.failures:
            return False
        self.failures[outcome.phase] = outcome.cause
        return True


class Event(NamedTuple):
    number: int
    news: Any
    """The phase that the task begins, or the outcome of its attempt."""


GPU_LOST = Event(-1, "the remaining tasks need a new process")
TASK_ENDED = b"\0\n"
"""Goes to stderr, whose lines the supervisor reads at another pace than the events."""


def work(items: Sequence[WorkItem], send: Callable[[Event], None]) -> None:
    """Emulated tasks mostly wait for g++, so they get a pool."""
    lock = threading.Lock()

    def send_in_turn(event: Event) -> None:
        with lock:
            send(event)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        pooled = [pool.submit(_run_with_retries, item, send_in_turn) for item in items if item.task.can_share]
        if not all(_run_with_retries(item, send_in_turn) for item in items if not item.task.can_share):
            send_in_turn(GPU_LOST)
            return
        for future in pooled:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _run_with_retries(item: WorkItem, send: Callable[[Event], None]) -> bool:
    """Returns whether the GPU still works."""
    item = item._replace(failures=dict(item.failures))  # The supervisor may be in this process.
    while True:
        outcome = tasks.attempt(item.task, item.failures, lambda phase: send(Event(item.number, phase)))
        is_lost = item.task.on_gpu and tasks.gpu_is_lost()
        send(Event(item.number, outcome))
        if is_lost or not item.is_retried_after(outcome):
            return not is_lost


def main() -> None:
    """Reads work items from stdin, and writes events to stdout. Whatever else is printed goes to stderr."""
    events = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def send(event: Event) -> None:
        if not isinstance(event.news, Phase):
            os.write(2, TASK_ENDED)
        events.write(pickle.dumps(event))
        events.flush()

    items: list[WorkItem] = pickle.load(sys.stdin.buffer)
    if torch.cuda.is_available() and any(item.task.on_gpu for item in items):
        # A GPU that has not come back from a fault fails once here, and not in each task.
        torch.ones(1, device="cuda").item()
    work(items, send)
