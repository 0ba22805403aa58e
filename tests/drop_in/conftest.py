import importlib
import sys

import pytest

from tests import PROJECT


@pytest.fixture
def flash_attn(monkeypatch):
    """The package and its modules, which no other test may find imported."""
    monkeypatch.syspath_prepend(PROJECT / "drop-in")
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    for module in ("bert_padding", "layers.rotary", "ops.triton.rotary"):
        importlib.import_module(f"flash_attn.{module}")
    yield sys.modules["flash_attn"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]


@pytest.fixture
def interface(flash_attn):
    return flash_attn.flash_attn_interface


@pytest.fixture
def rotary(flash_attn):
    return flash_attn.layers.rotary
