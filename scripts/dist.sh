#!/usr/bin/env bash
# Makes a wheel, a tarball, a .deb and an .rpm for each architecture, on an x86-64 machine.
#
#   scripts/dist.sh OUT [amd64] [arm64]
#
# The compilers come from conda-forge, whose sysroot has glibc 2.28. Each binary is checked to need no more.
set -euo pipefail

out=$(realpath -m "${1:?usage: dist.sh OUT [ARCHITECTURE...]}")
shift
cd "$(dirname "$0")/.."
tools=${TOOLS:-/var/tmp/stepwatch-tools-$(id -u)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022
mkdir -p "$out"
export VERSION TREE ARCH
VERSION=$(sed -n 's/^const release = "\(.*\)"/\1/p' cli/version.go)

for ARCH in ${*:-amd64 arm64}; do
  machine=$([ "$ARCH" = amd64 ] && echo x86_64 || echo aarch64)
  if ! scripts/tools.sh "compiler-$ARCH"; then
    [ "$ARCH" != amd64 ] || exit 1
    echo "dist: no compiler for $ARCH, so it is left out" >&2
    continue
  fi
  TREE=$work/stepwatch-$VERSION-linux-$ARCH
  GOARCH=$ARCH CC=$tools/compiler-$ARCH/bin/$machine-conda-linux-gnu-gcc NATIVE=$work/stepwatch-$VERSION-linux-amd64/bin/stepwatch \
    scripts/stage.sh "$TREE"

  binary=$TREE/bin/stepwatch
  newest=$(readelf --version-info "$binary" | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1)
  if [ "$(printf '%s\n' "$newest" GLIBC_2.28 | sort -V | tail -n 1)" != GLIBC_2.28 ] || readelf --dynamic "$binary" | grep -E 'R(UN)?PATH|NOW'; then
    echo "dist: the binary for $ARCH needs $newest, or has the entries above" >&2
    exit 1
  fi

  install -D -m 644 -t "$TREE/include" clients/c/stepwatch.h
  install -D -m 644 -t "$TREE/share/doc/stepwatch" LICENSE README.md
  tar -C "$work" --owner 0 --group 0 -czf "$out/${TREE##*/}.tar.gz" "${TREE##*/}"
  STEPWATCH_TREE=$TREE STEPWATCH_PLATFORM=manylinux_2_28_$machine "$tools/venv/bin/hatchling" build --target wheel --directory "$out" >/dev/null
  for format in deb rpm; do
    "$tools/compiler-amd64/bin/nfpm" package --config scripts/nfpm.yaml --packager $format --target "$out" >/dev/null
  done
done
ls "$out"
