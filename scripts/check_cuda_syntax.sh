#!/bin/bash
# Has nvcc read every device file for Hopper, with its templates, and generate no code. It needs no GPU.
# Usage: check_cuda_syntax.sh PYTHON NVCC, from the project's root.
set -euo pipefail

python=${1:?usage: check_cuda_syntax.sh PYTHON NVCC}
nvcc=${2:?usage: check_cuda_syntax.sh PYTHON NVCC}
work=build/cuda-syntax

"$python" -m build_support.for_cmake cuda sm_90 linux '' $work # for the configuration header
# nvcc reads its output back, so no two may share one.
find csrc tests/cpp -type d | xargs -I FOLDER mkdir -p $work/FOLDER
find csrc tests/cpp -name '*.hip' |
  xargs -P "${JOBS:-1}" -I FILE "$nvcc" -std=c++20 --expt-relaxed-constexpr -arch=sm_90a -x cu -Icsrc -Icsrc/include \
    -Itests/cpp -I$work/generated --fdevice-syntax-only -ptx FILE -o $work/FILE.ptx
echo "nvcc accepts every device file."
