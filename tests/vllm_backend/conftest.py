import os
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent

if os.environ.get("TRITON_INTERPRET") != "1":  # Triton reads it on import, which has happened by now.
    raise pytest.UsageError("these tests need TRITON_INTERPRET=1: run `make vllm-tests`")

sys.path.append(str(HERE / "plugin"))
os.environ.update(
    PYTHONPATH=os.pathsep.join(
        [*filter(None, [os.environ.get("PYTHONPATH")]), str(HERE.parents[1]), sys.path[-1]]
    ),
    CUDA_VISIBLE_DEVICES="",  # vLLM then uses Triton, though Triton finds no GPU.
    VLLM_ENABLE_V1_MULTIPROCESSING="0",  # The emulator serves the thread that asks for it.
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
)


@pytest.fixture(autouse=True, scope="session")
def _plugins():
    from vllm.plugins import load_general_plugins

    load_general_plugins()


@pytest.fixture(params=[torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=["e4m3fn", "e4m3fnuz"])
def fp8_dtype(request, monkeypatch):
    """The platform's type, which is FNUZ on gfx942."""
    from vllm.platforms import current_platform

    monkeypatch.setattr(type(current_platform), "fp8_dtype", classmethod(lambda _: request.param))
    return request.param
