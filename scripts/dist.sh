#!/usr/bin/env bash
# Makes a wheel, a tarball, a .deb and an .rpm for each architecture, on an x86-64 machine.
#
#   scripts/dist.sh OUT [amd64] [arm64]
#
# The compilers come from conda-forge, whose sysroot has glibc 2.28. The script checks that no binary needs a
# newer glibc.
set -euo pipefail

out=$(realpath -m "${1:?usage: dist.sh OUT [ARCHITECTURE...]}")
shift
cd "$(dirname "$0")/.."
tools=${TOOLS:-/var/tmp/stepwatch-tools-$(id -u)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022
mkdir -p "$out"
version=$(sed -n 's/^const release = "\(.*\)"/\1/p' cli/version.go)

summary="Notices when a training job hangs, explains why, and restarts it"

# The functions below work on one architecture: $arch is Go's and Debian's name for it, and $machine is the kernel's.
# $tree is the folder with its files.

# check_binary fails if the binary needs a newer glibc than 2.28, has a library path, or binds its symbols at its start.
check_binary() {
  local binary=$tree/bin/stepwatch newest
  newest=$(readelf --version-info "$binary" | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1)
  if [ "$(printf '%s\n' "$newest" GLIBC_2.28 | sort -V | tail -n 1)" != GLIBC_2.28 ]; then
    echo "dist: the binary for $arch needs $newest, but must run with glibc 2.28; check the compiler's sysroot" >&2
    exit 1
  fi
  if readelf --dynamic "$binary" | grep -E 'R(UN)?PATH|NOW'; then
    echo "dist: the binary for $arch must not have the dynamic entries above; check the linker's flags" >&2
    exit 1
  fi
}

make_tarball() {
  tar -C "$work" --owner 0 --group 0 -czf "$out/${tree##*/}.tar.gz" "${tree##*/}"
}

make_wheel() {
  STEPWATCH_TREE=$tree STEPWATCH_PLATFORM=manylinux_2_28_$machine \
    "$tools/venv/bin/hatchling" build --target wheel --directory "$out" >/dev/null
}

make_deb() {
  mkdir -p "$work/deb-$arch/DEBIAN"
  cp -r "$tree" "$work/deb-$arch/usr"
  cat >"$work/deb-$arch/DEBIAN/control" <<CONTROL
Package: stepwatch
Version: $version
Architecture: $arch
Depends: libc6 (>= 2.28)
Maintainer: The stepwatch project
Description: $summary
CONTROL
  dpkg-deb --root-owner-group -Zgzip --build "$work/deb-$arch" "$out" >/dev/null
}

make_rpm() {
  cat >"$work/stepwatch.spec" <<SPEC
Name: stepwatch
Version: $version
Release: 1
License: MIT
Summary: $summary
AutoReqProv: no
Requires: glibc >= 2.28
%description
$summary
%install
cp -r $tree %{buildroot}/usr
%files
$(find "$tree" -type f -printf '/usr/%P\n')
SPEC
  rpmbuild --quiet -bb --target "$machine" \
    --define "_topdir $work/rpm" \
    --define "_rpmdir $out" \
    --define '__os_install_post %{nil}' \
    --define '_build_id_links none' \
    --define '_rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm' \
    "$work/stepwatch.spec" >/dev/null
}

[ $# -gt 0 ] || set -- amd64 arm64
for arch in "$@"; do
  machine=$([ "$arch" = amd64 ] && echo x86_64 || echo aarch64)
  if ! scripts/tools.sh "compiler-$arch"; then
    [ "$arch" != amd64 ] || exit 1
    echo "dist: cannot install a compiler for $arch, so no packages are made for $arch" >&2
    continue
  fi
  tree=$work/stepwatch-$version-linux-$arch
  GOARCH=$arch \
    CC=$tools/compiler-$arch/bin/$machine-conda-linux-gnu-gcc \
    NATIVE=$work/stepwatch-$version-linux-amd64/bin/stepwatch \
    scripts/stage.sh "$tree"
  check_binary

  install -D -m 644 -t "$tree/include" clients/c/stepwatch.h
  install -D -m 644 -t "$tree/share/doc/stepwatch" LICENSE README.md
  make_tarball
  make_wheel
  make_deb
  make_rpm
done
ls "$out"
