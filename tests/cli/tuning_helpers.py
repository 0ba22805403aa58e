"""What the tests of tuning share."""

import torch

import hipattn
from hipattn import _C
from hipattn._ops.common.emulation import source_root


def place_of(backend):
    return torch.cuda.current_device() if backend.is_gpu else None


def device_of(backend):
    return _C.gpu_device(place_of(backend)) if backend.is_gpu else _C.emulated_device()


def compute_units(backend):
    return device_of(backend)["compute_units"]


def shrink(backend, monkeypatch):
    """Leaves an emulated target with one compute unit, so that small calls fill it."""
    if backend.is_emulated:
        set_emulator = _C.set_emulator
        # A backward pass sets its own emulator.
        monkeypatch.setattr(_C, "set_emulator", lambda target, root: set_emulator(target, root, 1))
        _C.set_emulator(backend.name, source_root())


def kernels_of(function, *args, **kwargs):
    first = hipattn.explain(function, *args, **kwargs)
    return [launch.kernel for plan in (first, *first.later_calls) for launch in plan.launches]
