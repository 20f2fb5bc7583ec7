#!/usr/bin/env bash
# Installs what the tests and linters need into one cached folder.
#
# The folder is outside the home directory because tests that are started by root run their jobs as
# "nobody". Programs that cannot be installed here are named, and their tests are then skipped.
#
#   scripts/tools.sh                 installs all that the tests and linters need
#   scripts/tools.sh compiler-ARCH   installs only the compiler that dist.sh needs for amd64 or arm64
#   scripts/tools.sh peers           installs only the tools with which the benchmarks compare stepwatch
#   scripts/tools.sh trainers        installs only DeepSpeed and Ray, for "make trainers"
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
tools=${TOOLS:-/var/tmp/stepwatch-tools-$(id -u)}
golangci=2.12.2
pythons=(3.9 3.10 3.11 3.12 3.13 3.14)
debian=(
  openmpi-bin libopenmpi-dev mpich libmpich-dev elfutils slurm-wlm munge iproute2 procps openssl openssh-server
  binutils rpm zsh fish man-db bsdutils time prometheus chromium g++ gdb python3
)

say() { echo "tools: $*" >&2; }

# can_install_with_micromamba WHAT fails, and tells the user what is left out, if micromamba is missing.
can_install_with_micromamba() {
  command -v micromamba >/dev/null && return
  say "cannot install $1 without micromamba; put micromamba on the PATH"
  return 1
}

install_debian() {
  local package missing=() version
  command -v dpkg-query >/dev/null || { say "this system has no dpkg; install these yourself: ${debian[*]}"; return; }
  # The package with CPython's own tests has the version of the system's Python in its name.
  version=$(/usr/bin/python3 -c 'import sysconfig; print(sysconfig.get_python_version())' 2>/dev/null || echo 3.11)
  for package in "${debian[@]}" "libpython$version-testsuite"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || { say "cannot install Debian packages without root; have root install ${missing[*]}"; return; }
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# conda_env NAME PACKAGE... creates a conda environment, once. The package cache is in the tools' folder too,
# since the environment links to the files in the cache.
conda_env() {
  local prefix=$tools/$1
  shift
  [ ! -e "$prefix/.done" ] || return 0
  rm -rf "$prefix"
  CONDA_PKGS_DIRS=$tools/packages micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@" ||
    { say "micromamba cannot install $*"; return 1; }
  touch "$prefix/.done"
}

install_pythons() {
  local version
  can_install_with_micromamba "Python ${pythons[*]}" || return 0
  for version in "${pythons[@]}"; do
    conda_env "python$version" "python=$version"
  done
  conda_env python3.14t python-freethreading=3.14
  conda_env torch2.4 python=3.10 'pytorch=2.4.0=cpu_generic*' numpy pip
  [ -d "$tools/torch2.4/lib/python3.10/site-packages/returnn" ] ||
    "$tools/torch2.4/bin/python" -m pip install -q --root-user-action ignore \
      "$(grep ^returnn "$here/requirements.txt")" dm-tree h5py
}

install_venv() {
  local python=$tools/python3.12/bin/python3 wanted=$here/requirements.txt
  [ -x "$python" ] || python=python3
  ! cmp -s "$wanted" "$tools/venv/requirements.txt" || return 0
  say "installing PyTorch, which takes a few minutes and 6 GB, once"
  "$python" -m venv "$tools/venv"
  "$tools/venv/bin/pip" install -q --no-compile -r "$wanted"
  # The tests' user cannot write bytecode caches, so they are made here. Code that no test imports is left out.
  local unused='tests?|testing/_internal|transformers/models|returnn/tf|pytorch_lightning'
  unused+='|pygments/lexers|jax/experimental'
  "$tools/venv/bin/python" -W ignore -m compileall -qq "$tools/venv/lib" -x "/($unused)/" || true
  cp "$wanted" "$tools/venv/requirements.txt"
}

# install_compiler NAME PLATFORM also keeps the compiler from putting its own folder into the library path of
# the programs that it links.
install_compiler() {
  conda_env "compiler-$1" "gcc_impl_linux-$2=14" "sysroot_linux-$2=2.28"
  sed -i 's| *%{!static:-rpath [^}]*}||; s| -rpath [^ ]*||' "$tools/compiler-$1"/lib/gcc/*/*/specs 2>/dev/null || true
}

install_kubernetes() {
  can_install_with_micromamba Kubernetes || return 0
  conda_env kubernetes kubernetes-server=1.34 kubernetes-client=1.34 etcd
}

install_apptainer() {
  can_install_with_micromamba Apptainer || return 0
  conda_env apptainer apptainer=1.4
}

# NVIDIA's wheel asks for glibc 2.39, but ft_launcher is plain Python, and runs on Debian 12 too. The wheel's
# dependencies are named here, because pip would otherwise install a second PyTorch.
install_peers() {
  local version=0.7.1 install=("$tools/venv/bin/pip" install -q --target "$tools/peers")
  [ ! -d "$tools/peers/nvidia_resiliency_ext-$version.dist-info" ] || return 0
  rm -rf "$tools/peers"
  "${install[@]}" defusedxml fastapi grpcio httpx nvidia-ml-py protobuf psutil pydantic-settings pyyaml slack-sdk
  "${install[@]}" --upgrade --no-deps --only-binary :all: --platform "manylinux_2_39_$(uname -m)" \
    "nvidia-resiliency-ext==$version"
}

# DeepSpeed and Ray get an environment of their own, which sees the packages of the main one. In the main environment,
# Lightning and Transformers would import them, and so slow down other tests.
install_trainers() {
  local prefix=$tools/trainers wanted=(deepspeed==0.20.4 'ray[default,train]==2.61.0')
  local print_site='import sysconfig; print(sysconfig.get_path("purelib"))'
  [ "$(cat "$prefix/.done" 2>/dev/null)" != "${wanted[*]}" ] || return 0
  say "installing DeepSpeed and Ray, once"
  "$tools/venv/bin/python" -m venv --clear "$prefix"
  echo "import site; site.addsitedir('$("$tools/venv/bin/python" -c "$print_site")')" \
    >"$("$prefix/bin/python" -c "$print_site")/main-environment.pth"
  DS_ACCELERATOR=cpu "$prefix/bin/pip" install -q "${wanted[@]}"
  echo "${wanted[*]}" >"$prefix/.done"
}

install_golangci() {
  if command -v micromamba >/dev/null; then
    conda_env golangci-lint "golangci-lint=$golangci"
  elif [ ! -x "$tools/golangci-lint/bin/golangci-lint" ]; then
    GOBIN=$tools/golangci-lint/bin go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$golangci"
  fi
}

umask 022
mkdir -p "$tools"
[ -O "$tools" ] || { say "$tools belongs to someone else; set TOOLS to another folder"; exit 1; }
case ${1:-} in
compiler-amd64) install_compiler amd64 64; exit ;;
compiler-arm64) install_compiler arm64 aarch64; exit ;;
peers) install_peers; exit ;;
trainers) install_trainers; exit ;;
esac
# apt, pip and micromamba wait for different things, so they run side by side. The calls of micromamba run one after
# another. Python 3.12 comes first, because the venv is made from it.
! command -v micromamba >/dev/null || conda_env python3.12 python=3.12
install_debian &
debian_job=$!
install_venv &
venv_job=$!
install_golangci
install_pythons
install_kubernetes
install_apptainer
wait "$debian_job"
wait "$venv_job"
