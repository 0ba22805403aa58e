#!/bin/bash
# Builds the whole extension through torch's ROCm branch on a machine with no rocWMMA, and imports it.
# Usage: ROCM_HOME=... [EXHAUSTIVE=1] check_rocm_build.sh PYTHON TARGET, from the project's root.
set -euo pipefail

python=${1:?usage: check_rocm_build.sh PYTHON TARGET}
export HIPATTN_ROCM_ARCH=${2:?usage: check_rocm_build.sh PYTHON TARGET}
work=$PWD/build/rocm-check
# As deep as the objects of `pip install`, so that ccache serves the files that both builds compile alike.
objects=$PWD/build/temp.rocm-check
rm -rf "$work" "$objects"
mkdir -p "$work/include/rocwmma"

# Our host code reads none of ROCm's macros. Without them it is that of the CPU build, which ccache has.
if [ -z "${EXHAUSTIVE:-}" ] && command -v ccache >/dev/null; then
  export CXX=$work/c++
  cat >"$CXX" <<'EOF'
#!/bin/bash
for word in "$@"; do
  case $word in
  -DUSE_ROCM* | -D__HIP_PLATFORM_* | -DHIPBLAS_*) follows_macros=1 && continue ;;
  -fPIC) [ "$follows_macros" ] && continue ;;
  esac
  kept+=("$word")
done
exec ccache c++ "${kept[@]}"
EOF
  chmod +x "$CXX"
fi

build_and_import() { # WHAT
  local start=$SECONDS
  if ! "$python" scripts/as_rocm.py build --build-temp "$objects" --build-lib "$work/lib" >"$work/log" 2>&1; then
    cat "$work/log"
    return 1
  fi
  echo "Built for $HIPATTN_ROCM_ARCH with $1 in $((SECONDS - start)) s"
  PYTHONPATH=$work/lib "$python" - <<'EOF'
import os
from hipattn import _C

assert _C.__file__.startswith(os.environ["PYTHONPATH"]), _C.__file__
built = _C.BACKEND, _C.TARGETS, _C.ROCWMMA_TARGETS
assert built == ("rocm", os.environ["HIPATTN_ROCM_ARCH"], ""), built
EOF
  grep -q "amdgcn-amd-amdhsa--$HIPATTN_ROCM_ARCH" "$work"/lib/hipattn/_C.*.so
}

if [ -n "${EXHAUSTIVE:-}" ]; then HIPATTN_ROCWMMA_INCLUDE='' build_and_import "no rocWMMA"; fi

echo '#define ROCWMMA_VERSION_MAJOR 2' >"$work/include/rocwmma/rocwmma-version.hpp"
HIPATTN_ROCWMMA_INCLUDE=$work/include build_and_import "only rocWMMA's version header"
