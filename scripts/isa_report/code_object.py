"""Reads the kernels of an AMD code object, with LLVM's tools."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CompiledKernel:
    symbol: str
    lanes: int
    threads: int
    vgprs: int  # with the accumulation VGPRs
    scratch_bytes: int
    lds_bytes: int
    disassembly: str  # with labels for the targets of branches


def llvm_bin_of(compiler: str) -> Path:
    objdump = subprocess.check_output([compiler, "-print-prog-name=llvm-objdump"], text=True)
    return Path(objdump.strip()).parent


def read_code_object(path: Path, llvm_bin: Path) -> list[CompiledKernel]:
    def output_of(tool: str, *options: str) -> str:
        return subprocess.check_output([llvm_bin / tool, *options, path], text=True)

    symbols = output_of("llvm-readelf", "--symbols")
    functions = "|".join(map(re.escape, re.findall(r" FUNC .* (\S+)$", symbols, re.MULTILINE)))
    listing = output_of("llvm-objdump", "--disassemble", "--symbolize-operands")
    sections = re.split(rf"^[0-9a-f]+ <({functions})>:$", listing, flags=re.MULTILINE)
    disassembly = dict(zip(sections[1::2], sections[2::2], strict=True))
    # hipattn's LDS is dynamic, so with HIPATTN_ISA_REPORT each kernel names its size in a symbol.
    dynamic_lds = {
        f"_Z{name}": int(size, 0) - 1
        for size, name in re.findall(r"(\w+) OBJECT .* _ZZ(\w+?)E17lds_bytes_and_one", symbols)
    }
    notes = re.split(r"^  - (?=\.)", output_of("llvm-readelf", "--notes"), flags=re.MULTILINE)[1:]
    return [
        CompiledKernel(
            fields["name"],
            lanes=int(fields["wavefront_size"]),
            threads=int(fields["max_flat_workgroup_size"]),
            vgprs=int(fields["vgpr_count"]),
            scratch_bytes=int(fields["private_segment_fixed_size"]),
            lds_bytes=dynamic_lds.get(fields["name"], int(fields["group_segment_fixed_size"])),
            disassembly=disassembly[fields["name"]],
        )
        for fields in (dict(re.findall(r"^(?: {4})?\.(\w+): +(\S+)$", note, re.MULTILINE)) for note in notes)
    ]
