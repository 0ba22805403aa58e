"""Has one worker process run all tasks, and starts another only if that one dies, hangs or loses its GPU."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import IO, Generic, TypeVar

from hipattn._cli import worker
from hipattn._cli.tasks import Phase, Task, TaskFailure

T = TypeVar("T")

_PROGRAM = "from hipattn._cli.worker import main; main()"
_STARTING = Phase("starting a process for it")
_LEAST_SECONDS_TO_START = 300
_SECONDS_TO_EXIT = 10
_KEPT_LINES = 5


def run(
    tasks: Sequence[Task[T]], timeout: float | None, on_end: Callable[[int, T | TaskFailure], None]
) -> None:
    """Calls `on_end` once with each task's index. `timeout` is the seconds that one phase may take.

    With None, the tasks run in this process.
    """
    progress = _Progress(tasks, on_end)
    while progress.pending:
        if timeout is None:
            worker.work(list(progress.pending.values()), progress.note)
        else:
            _supervise(progress, timeout)


class _Progress(Generic[T]):
    def __init__(self, tasks: Sequence[Task[T]], on_end: Callable[[int, T | TaskFailure], None]) -> None:
        self.pending = {number: worker.WorkItem(number, task, {}) for number, task in enumerate(tasks)}
        self.running: dict[int, Phase] = {}
        self._on_end = on_end

    def note(self, event: worker.Event) -> None:
        number, news = event
        if isinstance(news, Phase):
            self.running[number] = news
        elif event != worker.GPU_LOST:
            self.running.pop(number, None)
            if not self.pending[number].is_retried_after(news):
                del self.pending[number]
                self._on_end(number, news)

    def note_loss(self, cause: str, is_outside: bool, had_begun: bool) -> None:
        if not had_begun:
            for number in list(self.pending):
                self.note(worker.Event(number, TaskFailure(_STARTING, cause)))
        elif len(self.running) == 1:
            ((number, phase),) = self.running.items()
            self.note(worker.Event(number, TaskFailure(phase, cause, is_outside)))
        else:
            print(f"No one task was running when {cause}\nThe rest run one at a time.", file=sys.stderr)
            for number, item in self.pending.items():
                self.pending[number] = item._replace(task=replace(item.task, can_share=False))


def _supervise(progress: _Progress[T], timeout: float) -> None:
    process = _Process(list(progress.pending.values()))
    had_begun = False
    try:
        while progress.pending:
            seconds = timeout if had_begun else max(timeout, _LEAST_SECONDS_TO_START)
            try:
                event = process.events.get(timeout=seconds)
            except queue.Empty:
                cause = f"it hung: nothing happened for {seconds:g} s, which --timeout can raise"
                progress.note_loss(cause, False, had_begun)
                return
            if event is None:
                progress.note_loss(*process.cause_of_end(), had_begun)
                return
            if event == worker.GPU_LOST:
                return
            had_begun = True
            progress.note(event)
        process.wait()  # A memory checker or a profiler reports at the exit.
    finally:
        progress.running.clear()
        process.kill()


class _Process:
    def __init__(self, items: Sequence[worker.WorkItem]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self.events: queue.SimpleQueue[worker.Event | None] = queue.SimpleQueue()
        """None follows the last."""
        self.last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        """Of stderr, where the GPU's runtime describes a fault."""
        _start(self._send, self._process.stdin, pickle.dumps(items))
        _start(self._read_events, self._process.stdout)
        self._relay = _start(self._relay_lines, self._process.stderr)

    def cause_of_end(self) -> tuple[str, bool]:
        """Also whether it came from outside."""
        status = self.wait()
        self._relay.join(_SECONDS_TO_EXIT)
        if status is not None and status < 0:
            if -status == signal.SIGKILL:
                return "the process was killed, as when the system runs out of memory", True
            if -status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                return "the process was told to stop", True
            cause = f"the process died of signal {-status} ({signal.strsignal(-status)})"
        else:
            cause = f"the process ended with status {status}"
        return "\n  ".join([cause, *self.last_lines]), False

    def wait(self) -> int | None:
        """A process that is stuck in the driver may never end."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_SECONDS_TO_EXIT)
        return None

    def kill(self) -> None:
        self._process.kill()
        self.wait()

    @staticmethod
    def _send(pipe: IO[bytes], items: bytes) -> None:
        with suppress(OSError), pipe:  # The process has died, which its events show.
            pipe.write(items)

    def _read_events(self, pipe: IO[bytes]) -> None:
        try:
            with suppress(EOFError), pipe:
                while True:
                    self.events.put(pickle.load(pipe))
        finally:
            self.events.put(None)

    def _relay_lines(self, pipe: IO[bytes]) -> None:
        with pipe:
            for raw in pipe:
                if raw.startswith(b"hipattn: compiling "):  # hundreds, among the command's own progress
                    continue
                line = raw.removesuffix(worker.TASK_ENDED).decode(errors="replace").rstrip()
                if raw != worker.TASK_ENDED:
                    sys.stderr.write(f"{line}\n")
                if raw.endswith(worker.TASK_ENDED):
                    self.last_lines.clear()
                elif line:
                    self.last_lines.append(line)


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
