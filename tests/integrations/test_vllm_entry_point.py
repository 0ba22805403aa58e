"""The part of the vLLM backend that needs no vLLM. `make vllm-tests` runs the rest."""

import subprocess
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest

import hipattn_vllm


def test_the_entry_point_imports_neither_hipattn_nor_torch():
    (entry,) = entry_points(group="vllm.general_plugins", name="hipattn")
    assert entry.load() is hipattn_vllm.register
    program = f"import sys, {entry.module}; print(sorted({{'hipattn', 'torch'}} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize(
    "registry",
    [None, SimpleNamespace(AttentionBackendEnum=object(), register_backend=None)],
    ids=["no-registry", "fixed-names"],
)
def test_an_older_vllm_still_starts(registry, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", registry)
    assert hipattn_vllm.register() is None
