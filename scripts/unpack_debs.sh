#!/bin/bash
# Unpacks Debian packages into a folder, without root and without installing them.
# Usage: [SUITE=name] unpack_debs.sh DIR PACKAGE...
# SUITE takes them from another Debian release than the host's. A PACKAGE may be an apt pattern.
set -euo pipefail

destination=$(realpath -m "${1:?usage: [SUITE=name] unpack_debs.sh DIR PACKAGE...}")
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/empty" "$destination"

# apt's lists are private to this run, so the host's stay as they are.
options=(-qq -o "Dir::State::lists=$work/lists" -o "Dir::Cache=$work" -o Dir::State::status=/dev/null
  -o "APT::Sandbox::User=$(id -un)" -o Acquire::Languages=none)

if [ -n "${SUITE:-}" ]; then
  mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
    awk -v release="$(. /etc/os-release && echo "$VERSION_CODENAME")" '$1 == release && !seen++ { print $2 }')
  keyring=/usr/share/keyrings/debian-archive-keyring.gpg
  if [ -z "$mirror" ] || [ ! -e $keyring ]; then
    echo "Packages from Debian $SUITE can be fetched only on a Debian host." >&2
    exit 1
  fi
  echo "deb [signed-by=$keyring] $mirror $SUITE main" >"$work/suite.list"
  options+=(-o "Dir::Etc::sourcelist=$work/suite.list" -o "Dir::Etc::sourceparts=$work/empty")
fi

cd "$work"
apt-get "${options[@]}" update
apt-get "${options[@]}" download "$@"
for package in *.deb; do
  echo "unpacking $package"
  dpkg-deb --extract "$package" "$destination"
done
