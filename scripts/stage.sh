#!/usr/bin/env bash
# Builds the program, its manual and its completions into TREE/bin and TREE/share. $CC and $GOARCH choose
# the target; for another architecture, $NATIVE names a stepwatch that runs here.
set -euo pipefail

tree=$(realpath -m "${1:?usage: stage.sh TREE}")
cd "$(dirname "$0")/.."
mkdir -p "$tree"/{bin,share/{man/man1,bash-completion/completions,zsh/site-functions,fish/vendor_completions.d}}
# go-nvml's symbols must be bound late, since a driver may lack them. The tag leaves out a Markdown library
# that stepwatch does not use, and that would slow down the start of each of its processes.
CGO_ENABLED=1 CGO_CFLAGS=${CGO_CFLAGS:--O2 -g -Wno-deprecated-declarations} \
  go build -trimpath -tags=urfave_cli_no_docs -ldflags='-s -extldflags=-Wl,-z,lazy' -o "$tree/bin/stepwatch" .

native=${NATIVE:-$tree/bin/stepwatch}
"$native" --man >"$tree/share/man/man1/stepwatch.1"
"$native" completion bash >"$tree/share/bash-completion/completions/stepwatch"
"$native" completion zsh >"$tree/share/zsh/site-functions/_stepwatch"
"$native" completion fish >"$tree/share/fish/vendor_completions.d/stepwatch.fish"
