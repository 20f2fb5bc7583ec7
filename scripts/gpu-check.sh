#!/usr/bin/env bash
# Checks stepwatch against a real NVIDIA GPU, in about three minutes. It needs one idle GPU, and a
# python3 with PyTorch. It changes no setting and provokes no hardware fault.
#
#   scripts/gpu-check.sh [path of stepwatch] [folder for the records]
set -uo pipefail

root=$(dirname "$(readlink -f "$0")")/..
stepwatch=${1:-$root/stepwatch}
records=${2:-$(mktemp -d)}
cases=$root/examples/faults/gpu.py
torchrun=(python3 -m torch.distributed.run --standalone --nproc-per-node 2)
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
passed=0 failed=0

verdict() {
  if [ "$2" = "$3" ]; then
    passed=$((passed + 1))
    echo "ok    $1: $3"
  else
    failed=$((failed + 1))
    echo "FAIL  $1: got '$3', want '$2'; see $records"
  fi
}

# check NAME WANTED ARGUMENT... runs a job, and compares its exit code and its incidents.
check() {
  local name=$1 wanted=$2
  shift 2
  timeout 150 "$stepwatch" --verbose --dir "$records/$name" "$@" >"$records/$name.log" 2>&1
  verdict "$name" "$wanted" "$("$stepwatch" report --json "$records/$name" | python3 -c '
import json, sys
run = json.load(sys.stdin)
print("exit", run["exit_code"], *(
    "| {cause} {culprits} {trigger} {action}".format(**i) + "".join(" " + g["verdict"] for g in i["gpus"])
    for i in run["incidents"]))')"
}

mkdir -p "$records"
"$stepwatch" probe
verdict probe 0 $?
check spinning-kernel "exit 0 | device-hang [0] idle restart healthy" --timeout 5 python3 "$cases" spinning_kernel
check long-gpu-work "exit 0" --timeout 5 python3 "$cases" long_gpu_work
check late-rank "exit 0 | rank-stuck [1] idle restart healthy" --timeout 5 --startup-timeout 60 "${torchrun[@]}" "$cases" late_rank
check late-rank-no-hook "exit 0 | rank-stuck [1] idle restart healthy" --timeout 5 --startup-timeout 60 --no-inject "${torchrun[@]}" "$cases" late_rank
check different-groups "exit 0 | collective-mismatch [] proven restart healthy" "${torchrun[@]}" "$cases" different_groups
echo "$passed passed, $failed failed"
[ "$failed" = 0 ]
