#!/bin/bash
# Makes a virtual environment that can build hipattn. It uses PYTHON's own torch, if there is one.
# Usage: make_venv.sh PYTHON DIR
set -euo pipefail

python=${1:?usage: make_venv.sh PYTHON DIR}
venv=${2:?usage: make_venv.sh PYTHON DIR}

"$python" -m venv "$venv"
# Before the user's packages are visible, so that these get their programs in the environment.
"$venv/bin/python" -m pip install --quiet "setuptools>=70.1" ninja

torch_site=$("$python" -c '
import importlib.util, pathlib
spec = importlib.util.find_spec("torch")
print(pathlib.Path(spec.origin).parents[1] if spec and spec.origin else "")')

if [ -n "$torch_site" ]; then
  echo "Using the torch in $torch_site"
  "$python" -c 'import site, sys; print(sys.argv[1], *site.getsitepackages(), sep="\n")' "$torch_site" \
    >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/user_torch.pth"
else
  echo "$python has no torch, so one is installed in $venv"
  # torch warns at every import if there is no numpy.
  "$venv/bin/python" -m pip install --quiet torch==2.13.0 numpy
fi
