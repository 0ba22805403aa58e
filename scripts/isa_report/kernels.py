"""What a code object says of its kernels."""

import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from .loops import Code, Counts

_KIB = 1024
_SIMDS = 4
_TYPES_HEADER = Path(__file__).parent.parent.parent / "csrc/include/hipattn/types.h"
_MANGLED_BODY = re.compile(r"entryINS\d*_\d+(\w+?)IL\w+?DTypeE(\d+)EL\w+?KernelPathE(\d+)ELi(\d+)ELi(\d+)E")


@dataclass(frozen=True)
class Target:
    """A compute unit, or on RDNA the pair of them that a block runs on."""

    lanes: int
    registers: int  # of one lane of a SIMD
    register_step: int
    most_waves: int
    lds_bytes: int
    lds_step: int
    matrix_types: tuple[str, ...]


_CDNA = Target(64, 512, 8, 8, 64 * _KIB, 512, ("f16", "bf16", "f32"))
_RDNA = Target(32, 1536, 24, 16, 128 * _KIB, 1024, ("f16", "bf16"))
TARGETS = {
    "gfx90a": _CDNA,
    "gfx942": replace(_CDNA, matrix_types=(*_CDNA.matrix_types, "e4m3fnuz")),
    "gfx950": replace(
        _CDNA, matrix_types=(*_CDNA.matrix_types, "e4m3fn"), lds_bytes=160 * _KIB, lds_step=1280
    ),
    "gfx1030": Target(32, 1024, 16, 16, 128 * _KIB, 1024, ()),
    "gfx1100": _RDNA,
    "gfx1151": _RDNA,
    "gfx1201": replace(_RDNA, matrix_types=(*_RDNA.matrix_types, "e4m3fn")),
}


@dataclass(frozen=True)
class Kernel:
    target: str
    body: str
    dtype: str
    path: str
    size: int
    variant: int
    threads: int
    registers: int  # vector and accumulator registers together
    scratch_bytes: int
    lds_bytes: int
    addresses_lds: bool
    whole: Counts
    loop: Counts

    @property
    def name(self) -> str:
        return f"{self.body}<{self.dtype}, {self.path}, {self.size}, {self.variant}>"

    @property
    def waves_per_simd(self) -> float:
        """Of as many whole blocks as the registers and LDS allow."""
        target = TARGETS[self.target]
        steps = max(1, -(-self.registers // target.register_step))
        waves = self.threads // target.lanes
        blocks = _SIMDS * min(target.most_waves, target.registers // target.register_step // steps) // waves
        lds_steps = max(1, -(-self.lds_bytes // target.lds_step))
        return min(blocks, target.lds_bytes // target.lds_step // lds_steps) * waves / _SIMDS

    def per_score(self, count: int) -> float:
        """A main loop's `count`, in lanes, for each 512 matrix FLOP: one score at head size 128."""
        return count * TARGETS[self.target].lanes * 512 / self.loop.matrix_flop


def _enumerators(name: str) -> list[str]:
    body = re.findall(rf"enum class {name} : \w+ {{(.*?)}}", _TYPES_HEADER.read_text(), re.DOTALL)[0]
    return re.findall(r"\w+", re.sub("//.*", "", body))


def read_kernels(code_object: Path, target: str, llvm_bin: Path) -> list[Kernel]:
    def output_of(tool: str, *options: str) -> str:
        return subprocess.check_output([llvm_bin / tool, *options, code_object], text=True)

    sections = re.split(
        r"^[0-9a-f]+ <(_Z\w+)>:$",
        output_of("llvm-objdump", "--disassemble", "--symbolize-operands"),
        flags=re.MULTILINE,
    )
    disassembly = dict(zip(sections[1::2], sections[2::2], strict=True))
    lds_sizes = {
        name: int(size, 0) - 1
        for size, name in re.findall(
            r"(\w+) OBJECT .* _ZZ(\w+?)E17lds_bytes_and_one", output_of("llvm-readelf", "--symbols")
        )
    }
    dtypes, paths = _enumerators("DType"), _enumerators("KernelPath")
    kernels = []
    for note in re.split(r"^  - (?=\.)", output_of("llvm-readelf", "--notes"), flags=re.MULTILINE)[1:]:
        fields = dict(re.findall(r"^    \.(\w+): +(\S+)$", note, re.MULTILINE))
        symbol = fields["name"]
        body, dtype, path, size, variant = _MANGLED_BODY.findall(symbol)[0]
        code = Code(disassembly[symbol])
        opcodes = code.opcodes()
        kernels.append(
            Kernel(
                target,
                body,
                dtypes[int(dtype)],
                paths[int(path)],
                int(size),
                int(variant),
                threads=int(fields["max_flat_workgroup_size"]),
                registers=int(fields["vgpr_count"]),
                scratch_bytes=int(fields["private_segment_fixed_size"]),
                lds_bytes=lds_sizes[symbol.removeprefix("_Z")],
                addresses_lds=any(opcode.startswith(("ds_read", "ds_load")) for opcode in opcodes),
                whole=Counts.of(opcodes),
                loop=code.main_loop(),
            )
        )
    return kernels
