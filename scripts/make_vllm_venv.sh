#!/bin/bash
# Makes a virtual environment with vLLM, which borrows PYTHON's torch, hipattn and pytest.
# Usage: make_vllm_venv.sh PYTHON DIR
#
# The tests run only vLLM's Python and Triton code. So they need neither the torch that it pins, nor the
# CUDA packages that follow torch in its requirements.
set -euo pipefail

python=${1:?usage: make_vllm_venv.sh PYTHON DIR}
venv=${2:?usage: make_vllm_venv.sh PYTHON DIR}

"$python" -m venv --clear "$venv"
"$python" -I -c 'import sys; print(*sys.path, sep="\n")' \
  >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
"$venv/bin/python" -m pip install --quiet --no-deps vllm==0.36.0
"$venv/bin/python" -c '
from importlib.metadata import requires, version
from itertools import takewhile
print(*takewhile(lambda each: not each.startswith("torch=="), requires("vllm")), sep="\n")
print("torch==" + version("torch"))' >"$venv/requirements.txt"
"$venv/bin/python" -m pip install --quiet --no-warn-conflicts -r "$venv/requirements.txt" triton==3.9.0
