"""Back ends as fixtures. Choose among them with `-m gpu`, `-m emulated`, `-m cpu` or `-k gfx942`.

backend         the CPU reference, each emulated target, the GPU, and the GPU on the portable path
kernel_backend  the same without the CPU reference
one_of_each     the CPU reference, one emulated target, and the GPU: for what does not depend on the target
gpu             the GPU, and the GPU on the portable path

"gpu-portable" runs the bodies that AMD GPUs run. It is skipped where "gpu" already does: on all but Hopper.

`@pytest.mark.parametrize("backend", ["gfx90a", "gpu"], indirect=True)` narrows a test to a few.

Some cases are marked `exhaustive` here, and so left to `make full`:
- A test that takes every emulated target keeps only gfx942, or if it is marked `core`, one of each family.
  A test that names a few targets keeps them all.
- A test that is marked `two_targets` keeps no emulated target but gfx942 and gfx1151.
- A test that calls torch.compile on the emulator loses its case on the CPU, which traces the same graph.
"""

import contextlib
from collections import defaultdict
from dataclasses import dataclass

import pytest
import torch

import hipattn
from tests import accuracy_record

TARGETS = hipattn.testing.emulated_targets()
QUICK_TARGETS = ("gfx942", "gfx1151")
CORE_TARGETS = tuple(target for target in TARGETS if target != "gfx1100")  # gfx1151 is of its family
GPUS = ("gpu", "gpu-portable")


@dataclass(frozen=True)
class Backend:
    name: str
    path: str = "auto"

    @property
    def is_gpu(self):
        return self.name == "gpu"

    @property
    def is_emulated(self):
        return self.name in TARGETS

    @property
    def device(self):
        return torch.device("cuda" if self.is_gpu else "cpu")

    def randn(self, *size, dtype=torch.float32):
        return torch.randn(size, device=self.device).to(dtype)


def _backend_of(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    fixtures = ("backend", "kernel_backend", "one_of_each", "gpu")
    return next((params[fixture] for fixture in fixtures if fixture in params), None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    backends_of_test = defaultdict(set)
    for item in items:
        backends_of_test[item.function].add(_backend_of(item))
    for item in items:
        name, backends = _backend_of(item), backends_of_test[item.function]
        if name:
            item.add_marker("emulated" if name in TARGETS else name.removesuffix("-portable"))
        is_core = item.get_closest_marker("core") is not None
        if name in TARGETS and backends.issuperset(TARGETS):
            is_kept = name in CORE_TARGETS if is_core else name == "gfx942"
        else:
            is_kept = not (name == "cpu" and "gfx942" in backends and "fresh_compiler" in item.fixturenames)
        if name in TARGETS and name not in QUICK_TARGETS and item.get_closest_marker("two_targets"):
            is_kept = False
        if not is_kept:
            item.add_marker("exhaustive")
        elif is_core and (name in QUICK_TARGETS or name not in TARGETS):
            item.add_marker("quick")


def _entered(name):
    backend = Backend(*name.split("-"))
    if backend.is_gpu and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with contextlib.ExitStack() as contexts:
        if backend.is_emulated:
            contexts.enter_context(hipattn.testing.emulate(name))
        if backend.path == "portable":
            if hipattn._C.gpu_device(torch.cuda.current_device())["target"] != "sm_90":
                pytest.skip("the default path is the portable one on this GPU")
            contexts.enter_context(hipattn.kernel_path("portable"))
        yield backend


@pytest.fixture(params=["cpu", *TARGETS, *GPUS])
def backend(request):
    yield from _entered(request.param)


@pytest.fixture(params=[*TARGETS, *GPUS])
def kernel_backend(request):
    yield from _entered(request.param)


@pytest.fixture(params=["cpu", "gfx942", "gpu"])
def one_of_each(request):
    yield from _entered(request.param)


@pytest.fixture(params=GPUS)
def gpu(request):
    yield from _entered(request.param)


@pytest.fixture(autouse=True, scope="session")
def _untuned(tmp_path_factory):
    """Tests expect the default kernels, whatever the user has saved."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HIPATTN_TUNING_FILE", str(tmp_path_factory.mktemp("untuned") / "absent.txt"))
        yield


@pytest.fixture
def tuning_path(tmp_path, monkeypatch):
    """A place for this test's own tuned choices."""
    path = tmp_path / "config" / "tuning.txt"
    monkeypatch.setenv("HIPATTN_TUNING_FILE", str(path))
    hipattn._C.forget_saved_tuning()
    yield path
    hipattn._C.forget_saved_tuning()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _record_accuracy(request):
    yield
    place = next((name for name in ("gpu", "emulated") if request.node.get_closest_marker(name)), "cpu")
    request.node.user_properties.extend(accuracy_record.take(place))


def pytest_terminal_summary(terminalreporter):
    accuracy_record.summarize(terminalreporter)


@pytest.fixture
def fresh_compiler():
    """For tests of torch.compile. AOTAutograd's disk cache is off: its key does not cover our own code."""
    from torch._inductor import config as inductor

    torch.compiler.reset()
    # Scalar code lays tensors out as vector code does, and takes a fraction of the time to compile.
    scalar_code = inductor.patch({"cpp.vec_isa_ok": False, "cpp.simdlen": 1})
    with torch._functorch.config.patch(enable_autograd_cache=False), scalar_code:
        yield
    torch.compiler.reset()
