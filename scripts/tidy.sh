#!/bin/bash
# Runs clang-tidy, from the project's root, after CMake has written the configuration header.
# Usage: tidy.sh host PYTHON     the host code; PYTHON's torch supplies its headers
#        tidy.sh kernels HIPCC   the GPU runtime, and the kernels that the C++ tests launch, for one target
set -euo pipefail
shopt -s nullglob

tidy() { # FLAG..., with the files on stdin
  xargs -P "${JOBS:-1}" -I FILE "${CLANG_TIDY:-clang-tidy}" --quiet FILE -- -Icsrc -Icsrc/include -Itests/cpp "$@"
}

case ${1:-} in
host)
  torch=$("$2" -c 'import importlib.util; print(importlib.util.find_spec("torch").submodule_search_locations[0])')
  python=$("$2" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  status=0
  printf '%s\n' csrc/host/*/*.cpp csrc/hopper/*/*.cpp csrc/emulator/*.cpp | tidy -std=c++17 || status=$?
  # The unsigned_char test covers the other host files. These need torch, so they are covered here.
  printf '%s\n' csrc/torch/*/*.cpp | tidy -std=c++20 -funsigned-char -Ibuild/cpu/generated \
    -isystem "$torch/include" -isystem "$torch/include/torch/csrc/api/include" -isystem "$python" || status=$?
  exit $status
  ;;
kernels)
  printf '%s\n' csrc/hip/runtime/*.hip tests/cpp/kernels/*.hip | grep -v rocwmma |
    tidy -std=c++17 -Ibuild/rocm/generated -x hip --offload-arch=gfx942 --offload-device-only -nogpulib \
      "--rocm-path=$(dirname "$(dirname "$(realpath "$2")")")"
  ;;
*)
  echo "usage: tidy.sh host PYTHON | tidy.sh kernels HIPCC" >&2
  exit 2
  ;;
esac
