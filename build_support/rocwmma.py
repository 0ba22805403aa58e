"""Finds the targets that rocWMMA can serve, by compiling a kernel for each.

Finding its header is not enough: some SDKs hold only the version header, and each release rejects some GPUs.
"""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from build_support import BuildError

PROBE = Path(__file__).parent.parent / "csrc/config/rocwmma_probe.hip"


def include_flags(environ: Mapping[str, str]) -> list[str]:
    folder = environ.get("HIPATTN_ROCWMMA_INCLUDE")
    if not folder:
        return []
    if not (Path(folder) / "rocwmma").is_dir():
        raise BuildError(f"HIPATTN_ROCWMMA_INCLUDE is {folder!r}, but must be a folder that holds rocwmma/.")
    return [f"-I{Path(folder).absolute()}"]


def probe_targets(compile_command: Sequence[str], targets: Sequence[str], log_dir: Path) -> list[str]:
    """The targets for which the probe compiles. The compiler's output for each is left in `log_dir`."""
    log_dir.mkdir(parents=True, exist_ok=True)

    def compiles(target: str) -> bool:
        command = [*compile_command, f"--offload-arch={target}", "-c", str(PROBE), "-o", f"{log_dir}/probe.o"]
        with (log_dir / f"{target}.log").open("w") as log:
            return subprocess.run(command, stdout=log, stderr=log, check=False).returncode == 0

    return [target for target in targets if compiles(target)]
