#!/bin/bash
# Installs hipattn in each way that users do, into new environments outside the checkout, and checks it there.
# The environments borrow PYTHON's torch. With ccache, the extension is compiled once at most.
# Usage: [UV=...] check_installs.sh PYTHON [wheel] [sdist] [git] [uv], from the project's root. By default, all.
set -euo pipefail

python=${1:?usage: check_installs.sh PYTHON [WAY...]}
ways=${*:2}
uv=${UV:-$(dirname "$python")/uv}
project=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH CCACHE_BASEDIR
export PYTHONUSERBASE=$work/user HIPATTN_CACHE_DIR=$work/kernels
# Always the same path, since it is part of the compiler's command line.
venv=$work/venv
torch_site=$("$python" -c 'import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("torch").origin).parents[1])')

quietly() { "$@" >log 2>&1 || { cat log; return 1; }; }

new_venv() { # EXPRESSION for the folder that gets torch, then options for venv
  "$python" -m venv --clear --without-pip "${@:2}" "$venv"
  local site
  site=$("$venv/bin/python" -c "import site; print($1)")
  mkdir -p "$site"
  echo "$torch_site" >"$site/torch.pth"
}
own_site='site.getsitepackages()[0]'

# pip isolates the build, which must still find the environment's torch and fetch no other.
pip() {
  quietly "$python" -m pip --python "$venv/bin/python" --verbose "$@" --no-deps
  if grep -E '(Collecting|Processing .*/) ?torch' log; then return 1; fi
}

check() { # WHAT
  quietly "$venv/bin/python" -m hipattn info
  grep -qF "$venv/" <(grep '^package' log) || { cat log; return 1; }
  ls "$venv"/lib/*/site-packages/hipattn/{py.typed,_C.pyi,_built_against.txt} >/dev/null
  quietly "$venv/bin/python" -m hipattn check single-query-gqa empty-wmma-body --target gfx1030
  echo "After $SECONDS s, $1: $(tail -n 1 log)"
}

# The work tree as it stands, without what git ignores.
git init --quiet --bare repository.git
in_repository() { git -C "$project" --git-dir="$work/repository.git" --work-tree="$project" "$@"; }
in_repository add --all
in_repository -c user.name=check -c user.email=check@localhost commit --quiet --no-gpg-sign --message check
git clone --quiet repository.git source

install_wheel() {
  new_venv "$own_site"
  pip wheel ./source
  pip install --ignore-installed hipattn-*.whl
  check "the wheel"
}

install_sdist() {
  quietly env -C source "$python" -c 'from setuptools.build_meta import build_sdist; build_sdist("..")'
  new_venv "$own_site"
  pip install --ignore-installed --no-cache-dir "$work"/hipattn-*.tar.gz
  check "the sdist"
}

install_git() {
  new_venv 'site.getusersitepackages()' --system-site-packages
  pip install --ignore-installed "git+file://$work/repository.git"
  check "a git URL, with torch in the user site"
}

# uv hides the environment from the build, so the build must say what to run, and that must work.
install_uv() (
  new_venv "$own_site"
  export VIRTUAL_ENV=$venv UV_CACHE_DIR=$work/uv PATH=$(dirname "$uv"):$PATH
  if env -C source uv pip install --no-deps . >refusal 2>&1; then
    echo "uv built hipattn without seeing the environment's torch"
    exit 1
  fi
  grep -o 'uv pip install .*' refusal >advice || { cat refusal; exit 1; }
  # uv can't see the borrowed torch either, and would download one.
  quietly env -C source bash -e <(sed 's/$/ --no-deps/' advice)
  check "uv, as the build advises"
)

for way in ${ways:-wheel sdist git uv}; do "install_$way"; done
