"""Has AMD's clang compile a file's targets side by side, where there are more cores than files."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path


def most_jobs(environ: Mapping[str, str]) -> int:
    limit = environ.get("MAX_JOBS", "")
    # Most files end long before the largest, so a core can take two jobs.
    return max(int(limit), 1) if limit.isdigit() else 2 * (os.cpu_count() or 1)


def for_each_file(targets: int, files: int, environ: Mapping[str, str]) -> int:
    return max(min(targets, most_jobs(environ) // files), 1)


def flags(compile_command: Sequence[str], jobs: int, folder: Path) -> list[str]:
    """Nothing for a distribution's clang, which lacks the option."""
    if jobs == 1:
        return []
    source, flag = folder / "offload_jobs_probe.hip", f"-parallel-jobs={jobs}"
    folder.mkdir(parents=True, exist_ok=True)
    source.touch()
    command = [*compile_command, flag, "-c", str(source), "-o", f"{source}.o"]
    return [flag] if subprocess.run(command, capture_output=True, check=False).returncode == 0 else []
