"""What the report knows of each of hipattn's kernels."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from .code_object import read_code_object
from .loops import Code, Counts
from .targets import SIMDS, TARGETS

_TYPES_HEADER = Path(__file__).parent.parent.parent / "csrc/include/hipattn/types.h"
_MANGLED_BODY = re.compile(r"entryINS\d*_\d+(\w+?)IL\w+?DTypeE(\d+)EL\w+?KernelPathE(\d+)ELi(\d+)ELi(\d+)E")


# Of AttentionForward, as csrc/hip/attention/forward_tiles.h numbers them.
_PAGED_VARIANTS = (4, 5)
_DECODE_VARIANTS = (6, 7, 8)
_FP8_FORMATS = {5: ("e4m3fn", "e4m3fnuz"), 7: ("e4m3fn",), 8: ("e4m3fnuz",)}


def fp8_formats(body: str, variant: int) -> tuple[str, ...]:
    """Those of the caches that a kernel is built for."""
    return _FP8_FORMATS.get(variant, ()) if body == "AttentionForward" else ()


@dataclass(frozen=True)
class Kernel:
    target: str
    body: str
    dtype: str
    path: str
    size: int
    variant: int
    threads: int
    vgprs: int  # with the accumulation VGPRs
    scratch_bytes: int
    lds_bytes: int
    addresses_lds: bool
    whole: Counts
    loop: Counts
    disassembly: str = field(default="", repr=False)

    @property
    def name(self) -> str:
        return f"{self.body}<{self.dtype}, {self.path}, {self.size}, {self.variant}>"

    @property
    def is_paged(self) -> bool:
        return self.body == "AttentionForward" and self.variant in _PAGED_VARIANTS

    @property
    def is_decode(self) -> bool:
        return self.body == "AttentionForward" and self.variant in _DECODE_VARIANTS

    @property
    def waves_per_workgroup(self) -> int:
        return self.threads // TARGETS[self.target].lanes

    @property
    def resident_workgroups(self) -> int:
        return TARGETS[self.target].resident_workgroups(self.threads, self.vgprs, self.lds_bytes)

    @property
    def waves_per_simd(self) -> float:
        return self.resident_workgroups * self.waves_per_workgroup / SIMDS

    def per_score(self, count: int) -> float:
        """A main loop's `count`, in lanes, for each 512 matrix FLOP: one score at head size 128."""
        return count * TARGETS[self.target].lanes * 512 / self.loop.matrix_flop


def _enumerators(name: str) -> list[str]:
    body = re.findall(rf"enum class {name} : \w+ {{(.*?)}}", _TYPES_HEADER.read_text(), re.DOTALL)[0]
    return re.findall(r"\w+", re.sub("//.*", "", body))


def read_kernels(code_object: Path, target: str, llvm_bin: Path) -> list[Kernel]:
    dtypes, paths = _enumerators("DType"), _enumerators("KernelPath")
    kernels = []
    for compiled in read_code_object(code_object, llvm_bin):
        body, dtype, path, size, variant = _MANGLED_BODY.findall(compiled.symbol)[0]
        code = Code(compiled.disassembly, reads_fp8=bool(fp8_formats(body, int(variant))))
        opcodes = code.opcodes()
        kernels.append(
            Kernel(
                target,
                body,
                dtypes[int(dtype)],
                paths[int(path)],
                int(size),
                int(variant),
                threads=compiled.threads,
                vgprs=compiled.vgprs,
                scratch_bytes=compiled.scratch_bytes,
                lds_bytes=compiled.lds_bytes,
                addresses_lds=any(opcode.startswith(("ds_read", "ds_load")) for opcode in opcodes),
                whole=Counts.of(opcodes),
                loop=code.main_loop(),
                disassembly=compiled.disassembly,
            )
        )
    return kernels
