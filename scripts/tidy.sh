#!/bin/bash
# Runs clang-tidy, from the project's root, after CMake has written the configuration header.
# Usage: tidy.sh host PYTHON     the host code; PYTHON's torch supplies its headers
#        tidy.sh kernels HIPCC   the GPU runtime, and the kernels that the C++ tests launch, for one target
set -euo pipefail
shopt -s nullglob
: "${CLANG_TIDY:=clang-tidy}"

tidy() { # FLAG..., with the files on stdin
  xargs -P "${JOBS:-1}" -I FILE "$CLANG_TIDY" --quiet FILE -- -Icsrc -Icsrc/include -Itests/cpp "$@"
}

case ${1:-} in
host)
  torch=$("$2" -c 'import importlib.util; print(importlib.util.find_spec("torch").submodule_search_locations[0])')
  python=$("$2" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  status=0
  # `char` is unsigned on ARM, and nothing may narrow through it there.
  printf '%s\n' csrc/host/*/*.cpp csrc/hopper/*/*.cpp csrc/emulator/*.cpp | tidy -std=c++17 -funsigned-char || status=$?
  flags=(-std=c++20 -funsigned-char -Ibuild/cpu/generated -isystem "$torch/include"
    -isystem "$torch/include/torch/csrc/api/include" -isystem "$python")
  # Reading torch's headers takes most of each file's time, so they are read once.
  grep -rhE '^#include <(torch|ATen|c10|pybind11)/' csrc/torch | sort -u >build/cpu/torch_headers.h
  "${CLANG_TIDY/clang-tidy/clang++}" "${flags[@]}" -w -fpch-instantiate-templates -x c++-header \
    build/cpu/torch_headers.h -o build/cpu/torch_headers.pch
  printf '%s\n' csrc/torch/*/*.cpp | tidy "${flags[@]}" -include-pch build/cpu/torch_headers.pch || status=$?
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
