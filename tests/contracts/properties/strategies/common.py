"""What every op's strategies draw from."""

import functools
from dataclasses import dataclass

from hypothesis import strategies as st
from torch import bfloat16, float8_e4m3fn, float8_e4m3fnuz, float16, float32

from tests.contracts.properties import Layout
from tests.contracts.properties.memory import SIDES

FLOATS = (float16, bfloat16, float32)
FP8 = (float8_e4m3fn, float8_e4m3fnuz)
DIMS = (-1, -2, -3, -4)
# One of each wavefront size: other targets would compile the same scalar kernels again.
_FORCED_TO_SCALAR = ("gfx942", "gfx1151", "gpu")


@dataclass(frozen=True)
class Scope:
    """What cases are drawn from."""

    targets: tuple
    few_kernels: bool = False
    """Keeps to kernels that other tests need too, as the emulator compiles each one."""

    @property
    def is_gpu(self):
        return self.targets == ("gpu",)


@functools.lru_cache(maxsize=1000, typed=True)
def choice(*options):
    return st.sampled_from(options)


def mostly(usual, *others, odds=3):
    return choice(*[usual] * (odds * len(others)), *others)


def subsets(names):
    return st.lists(st.sampled_from(names), unique=True).map(tuple)


@st.composite
def counts(draw, most, least=1):
    """Of any magnitude, and often at or beside the edge of a tile."""
    most = max(int(most), least)
    top = min(most, draw(choice(4, 20, 70, 140, 300, 1100, most, most)))
    count = draw(st.integers(least, max(top, least)))
    if step := draw(choice(0, 0, 8, 16, 32, 64, 128)):
        edge = (count + step - 1) // step * step + draw(choice(0, 0, 1, -1))
        count = edge if least <= edge <= most else count
    return count


@st.composite
def _layout(draw, scope):
    fields = {"side": draw(choice(*SIDES))}
    kind = draw(choice("dense", "aligned", "aligned", "offset", "any", "any", "expanded", "far"))
    if kind in ("any", "far"):
        fields["order"] = tuple(draw(st.permutations(DIMS)))
    elif kind == "aligned":
        # The last dimension is contiguous, or an image's channels are.
        fields["order"] = (draw(choice(-1, -1, -3)), *draw(st.permutations((-2, -4, -5))))
        fields["alignment"] = draw(choice(16, 8, 4, 1))
    if kind in ("any", "offset"):
        fields["gaps"] = tuple(draw(mostly(0, 1, 3, 8, odds=1)) for _ in DIMS)
        fields["offset"] = draw(choice(0, 1, 2, 3, 4, 8))
    elif kind == "expanded":
        fields["expanded"] = draw(subsets(DIMS))
    elif kind == "far" and not scope.is_gpu:
        # 2^22 is the largest stride of the loads with 32-bit offsets.
        fields["far"] = draw(choice(*DIMS)), draw(choice(2**33, 2**22, 2**22 + 16, 2**24 + 1))
    return Layout(**fields)


def _path(draw, scope, target):
    usual = draw(choice("auto", "portable")) if scope.is_gpu else "auto"
    return draw(mostly(usual, "scalar")) if target in _FORCED_TO_SCALAR and not scope.few_kernels else usual


def case_fields(draw, scope, names, dtypes=FLOATS):
    """The fields of `Case`."""
    target = draw(choice(*scope.targets))
    are_laid_out = draw(choice(False, True, True, True))
    return {
        "seed": draw(st.integers(0, 2**30)),
        "target": target,
        "compute_units": 0 if target in ("gpu", "cpu") else draw(choice(0, 1, 1, 2, 5)),
        "path": _path(draw, scope, target),
        "dtype": dtypes[0] if scope.few_kernels else draw(choice(*dtypes)),
        "layouts": {name: draw(_layout(scope)) for name in names if are_laid_out and draw(st.booleans())},
        "output_side": draw(choice(*SIDES)),
        "dirt": draw(choice("nan", "inf")),
        "repeats_dense": are_laid_out and draw(mostly(False, True, odds=2)),
    }


@st.composite
def head_sizes(draw, scope, most):
    """Each of the kernels' sizes is as likely, and most are multiples of 8, which load fastest."""
    buckets = [size for size in (32, 64, 96, 128, 192, 256, 512) if size <= most]
    bucket = 64 if scope.few_kernels else draw(choice(*buckets))
    below = max(size for size in (0, *buckets) if size < bucket)
    size = draw(st.integers(below + 1, bucket))
    return draw(choice(-(-size // 8) * 8, size, bucket, -(-size // 8) * 8))


def gradient_fields(draw, names):
    if not draw(choice(False, True, True)):
        return {}
    wanted = names if draw(mostly(True, False, odds=2)) else draw(subsets(names))
    return {"wanted": wanted, "gradient_spread": draw(mostly(1.0, 2**-8, 8.0))}


incoming_gradients = choice(("out",), ("out",), ("out", "lse"), ("out", "lse"), ("lse",))
page_sizes = choice(16, 1, 2, 3, 48, 256) | counts(800)
