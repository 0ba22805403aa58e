"""The long mode of the property tests: checks random cases of every op, and counts them.

    python -m tests.contracts.run_properties --cases 10000 --seed 1 [--target gpu] [--jobs 16]

On the GPU, about half of the cases that could take Hopper's own kernels take the portable path instead.
It goes on after a failure or a crash, and prints each such case as an expression. `--replay` runs one again.
"""

import argparse
import collections
import itertools
import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing.connection import wait

import torch

import hipattn
from tests.contracts import properties
from tests.contracts.properties.case import Inaccurate
from tests.contracts.properties.search import run_round
from tests.contracts.properties.strategies import OPS, Scope

_GPU_CACHE_BYTES = 2 << 30
_COLUMNS = ("cases", "redrawn", "inaccurate", "wrong", "crashed")


def work(parent, options, worker, quota):
    """Sends ("start", op, case) and ("end", verdict, remark, kernels) for each of `quota` new cases."""
    torch.set_num_threads(1)
    scope, seen, failed = Scope(options.target, options.few_kernels), set(), []

    def check(case):
        # Each round starts with the same case, the simplest, whose seed is 0.
        if case.seed == 0 or repr(case) in seen or len(seen) == quota:
            return
        seen.add(repr(case))
        parent.send(("start", op, repr(case)))
        kernels = set()
        try:
            verdict, remark = "redrawn" if case.check(kernels) > 1 else "passed", ""
        except Inaccurate as error:
            verdict, remark = "inaccurate", str(error)
        except AssertionError as error:
            verdict, remark = "wrong", str(error)
        except Exception:
            verdict, remark = "crashed", traceback.format_exc(limit=-3).strip()
        parent.send(("end", verdict, remark, {(case.target, kernel) for kernel in kernels}))
        if remark:
            failed.append(case)
        if verdict == "crashed":
            parent.close()
            os._exit(1)  # A fault spoils a GPU for the rest of the process.
        if scope.is_gpu and torch.cuda.memory_reserved() > _GPU_CACHE_BYTES:
            torch.cuda.empty_cache()

    for turn in itertools.count():
        if len(seen) == quota:
            return
        op = options.op[(worker + turn) % len(options.op)]
        seed = f"{options.seed} {worker} {turn}"
        run_round(check, op, scope, seed, shrinks=False)
        if failed and options.shrink:
            shrink(op, scope, seed)
        failed.clear()


def shrink(op, scope, seed):
    try:
        run_round(lambda case: case.check(), op, scope, seed)
    except AssertionError as error:
        print(f"shrunk: {error}", *getattr(error, "__notes__", ()), sep="\n", flush=True)


class Worker:
    def __init__(self, options, number, quota):
        self.left, self.op, self.case, self.has_started = quota, None, None, False
        context = multiprocessing.get_context("spawn")
        self.pipe, child_end = context.Pipe(duplex=False)
        self.process = context.Process(target=work, args=(child_end, options, number, quota), daemon=True)
        self.process.start()
        child_end.close()


class Tally:
    def __init__(self):
        self.counts, self.kernels = collections.defaultdict(collections.Counter), set()

    def add(self, worker, verdict, remark):
        self.counts[worker.op].update(("cases", verdict))
        if remark:
            print(f"{verdict}: {remark}\n  {worker.case}", flush=True)
        worker.left, worker.case = worker.left - 1, None

    def report(self, seconds):
        total = sum(self.counts.values(), collections.Counter())
        print(f"\n{'op':14}" + "".join(f"{column:>12}" for column in _COLUMNS))
        for op, counts in (*sorted(self.counts.items()), ("all", total)):
            print(f"{op:14}" + "".join(f"{counts[column]:12}" for column in _COLUMNS))
        bodies = collections.Counter(kernel.partition("<")[0] for _, kernel in self.kernels)
        print(f"\n{len(self.kernels)} kernels ran, in {seconds:.0f} s:")
        print(", ".join(f"{count} of {body}" for body, count in sorted(bodies.items())))
        return total


def run(options):
    start, tally, numbers = time.monotonic(), Tally(), itertools.count()
    quotas = (len(range(job, options.cases, options.jobs)) for job in range(options.jobs))
    workers = [Worker(options, next(numbers), quota) for quota in quotas if quota]
    while workers and time.monotonic() - start < options.seconds:
        ready = wait([worker.pipe for worker in workers], timeout=1)
        for worker in [worker for worker in workers if worker.pipe in ready]:
            try:
                kind, *message = worker.pipe.recv()
            except EOFError:
                worker.process.join()
                workers.remove(worker)
                if worker.case:
                    tally.add(worker, "crashed", f"the process ended with status {worker.process.exitcode}")
                if worker.left and worker.has_started:
                    workers.append(Worker(options, next(numbers), worker.left))
                continue
            if kind == "start":
                (worker.op, worker.case), worker.has_started, worker.since = message, True, time.monotonic()
            else:
                tally.add(worker, *message[:2])
                tally.kernels |= message[2]
    for worker in workers:
        worker.process.kill()
        if worker.case and time.monotonic() - worker.since > 60:
            tally.add(worker, "crashed", "it had not ended after a minute")
    total = tally.report(time.monotonic() - start)
    return int(total["passed"] + total["redrawn"] < options.cases)


def main():
    targets = hipattn.testing.emulated_targets()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", nargs="+", choices=[*targets, "cpu", "gpu"], default=targets)
    parser.add_argument("--op", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop then, and report")
    parser.add_argument("--few-kernels", action="store_true", help="keep to one type and head size")
    parser.add_argument("--shrink", action="store_true", help="also print the simplest form of each failure")
    parser.add_argument("--replay", metavar="CASE", help="check one printed case")
    options = parser.parse_args()
    options.target = tuple(options.target)
    if "gpu" in options.target and options.target != ("gpu",):
        parser.error("the GPU takes larger cases, so it can't share a run with other targets")
    if options.replay:
        case = eval(options.replay, {**vars(properties), "torch": torch})
        print(f"passed in {case.check()} draws")
        return 0
    os.environ["OMP_NUM_THREADS"] = "1"
    return run(options)


if __name__ == "__main__":
    sys.exit(main())
