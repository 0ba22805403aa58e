"""The VGPRs and LDS of each target, and the occupancy that they allow."""

from dataclasses import dataclass, replace

from build_support.targets import emulated_targets

SIMDS = 4
_KIB = 1024


@dataclass(frozen=True)
class Target:
    """A compute unit, or on RDNA the pair of them that a workgroup runs on."""

    lanes: int
    vgprs: int  # of one lane of a SIMD
    vgpr_step: int
    max_waves: int
    lds_bytes: int
    lds_step: int
    matrix_types: tuple[str, ...]

    def resident_workgroups(self, threads: int, vgprs: int, lds_bytes: int) -> int:
        vgpr_steps = max(1, -(-vgprs // self.vgpr_step))
        waves_per_simd = min(self.max_waves, self.vgprs // self.vgpr_step // vgpr_steps)
        lds_steps = max(1, -(-lds_bytes // self.lds_step))
        by_vgprs = SIMDS * waves_per_simd // (threads // self.lanes)
        return min(by_vgprs, self.lds_bytes // self.lds_step // lds_steps)


_CDNA = Target(64, 512, 8, 8, 64 * _KIB, 512, ("f16", "bf16", "f32"))
_RDNA = Target(32, 1536, 24, 16, 128 * _KIB, 1024, ("f16", "bf16"))
# Those of the emulated targets. Some smaller RDNA parts, such as gfx1102, have 1,024 VGPRs.
_FAMILIES = {
    "cdna2": _CDNA,
    "cdna3": replace(_CDNA, matrix_types=(*_CDNA.matrix_types, "e4m3fnuz")),
    "cdna4": replace(
        _CDNA, matrix_types=(*_CDNA.matrix_types, "e4m3fn"), lds_bytes=160 * _KIB, lds_step=1280
    ),
    "rdna3": _RDNA,
    "rdna4": replace(_RDNA, matrix_types=(*_RDNA.matrix_types, "e4m3fn")),
    "scalar32": Target(32, 1024, 16, 16, 128 * _KIB, 1024, ()),
}
TARGETS = {name: _FAMILIES[family] for name, family in emulated_targets().items()}
