#!/usr/bin/env bash
# Checks stepwatch against a real NVIDIA GPU, in about fifteen minutes. It needs one idle GPU, and a
# python3 with PyTorch. It changes no setting and provokes no hardware fault.
#
#   scripts/gpu-check.sh [path of stepwatch] [folder for the records] [parts]
#
# The parts are "probe", "jobs", "kernels", "collectives", "warm" and "rescue". By default all are run. The last two
# need transformers, and "rescue" needs Lightning too.
set -uo pipefail

root=$(dirname "$(readlink -f "$0")")/..
stepwatch=${1:-$root/stepwatch}
records=${2:-$(mktemp -d)}
parts=${3:-probe jobs kernels collectives warm rescue}
cases=$root/examples/faults/gpu.py
torchrun=(python3 -m torch.distributed.run --standalone --nproc-per-node 2)
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
passed=0
failed=0

# expect NAME WANTED GOT counts and prints one result.
expect() {
  local name=$1 wanted=$2 got=$3
  if [ "$wanted" = "$got" ]; then
    passed=$((passed + 1))
    echo "ok    $name: $got"
  else
    failed=$((failed + 1))
    echo "FAIL  $name: got '$got', want '$wanted'; see $records"
  fi
}

# query_run NAME CODE runs Python code in which "run" holds the record of the job with that name.
query_run() {
  "$stepwatch" report --json "$records/$1" | python3 -c "import json, sys; run = json.load(sys.stdin); $2"
}

# check_job NAME WANTED ARGUMENT... runs a job, and compares its exit code and its incidents.
check_job() {
  local name=$1 wanted=$2
  shift 2
  timeout 150 "$stepwatch" --verbose --dir "$records/$name" "$@" >"$records/$name.log" 2>&1
  expect "$name" "$wanted" "$(query_run "$name" '
print("exit", run["exit_code"], *(
    "| {cause} {culprits} {trigger} {action}".format(**i) + "".join(" " + g["verdict"] for g in i["gpus"])
    for i in run["incidents"]))')"
}

# check_summary NAME PATTERN compares the summary of a job's first incident with a regular expression.
check_summary() {
  local name=$1 pattern=$2 summary
  summary=$(query_run "$name" 'print(run["incidents"][0]["summary"])')
  if [[ $summary =~ $pattern ]]; then
    pattern=$summary
  fi
  expect "$name, the summary" "$pattern" "$summary"
}

# check_probe NAME WANTED [PREFIX...] compares the probe's verdict and reasons. Root also probes as "nobody".
check_probe() {
  local name=$1 wanted=$2 user found
  shift 2
  for user in "$(id -un)" nobody; do
    [ "$user" = "$(id -un)" ] || set -- "$@" setpriv --reuid nobody --regid nogroup --clear-groups
    found=$("$@" "$stepwatch" probe --json | tee "$records/probe-$name-$user.json" | python3 -c '
import json, sys
report = json.load(sys.stdin)
print(report["verdict"], *(f["reason"] for g in report["gpus"] for f in g["findings"]))')
    expect "probe, $name, as $user" "$wanted" "$found"
    [ "$(id -u)" = 0 ] || break
  done
}

# check_probe_beside_job STATE WANTED probes a GPU that another job uses. That job must survive the probe.
check_probe_beside_job() {
  local ready
  coproc other { exec python3 "$cases" occupy "$1"; }
  local pid=$!
  read -r ready <&"${other[0]}"
  check_probe "$1" "$2"
  # Without NVML the probe cannot know that the GPU is in use. It tries CUDA, and finds the memory full.
  [ "$1" != full ] ||
    check_probe "$1, with no NVML" "unknown memory-full" env LD_LIBRARY_PATH="$records/no-nvml:${LD_LIBRARY_PATH:-}"
  kill "$pid"
  wait "$pid"
  expect "the other job, $1" "ready 143" "$ready $?"
}

# measure_costs prints the time that a probe and a launch take, and what the GPU watcher uses.
measure_costs() {
  python3 - "$stepwatch" <<'PYTHON'
import statistics, subprocess, sys, timeit

def measure(command, **options):
    return timeit.repeat(lambda: subprocess.run([sys.argv[1], command], check=True, **options), number=1, repeat=11)

times = measure("probe", capture_output=True)
print(f"the probe takes {statistics.median(times):.2f} s (the median of 11; {min(times):.2f} to {max(times):.2f})")
times = measure("true")
print(f"a launch and exit takes {statistics.median(times):.2f} s")
PYTHON
  "$stepwatch" sleep 20 &
  sleep 18
  local watcher memory
  watcher=$(pgrep --parent $! sw-watch)
  memory=$(grep -E 'VmRSS|VmHWM' "/proc/$watcher/status" | xargs)
  echo "the watcher has $memory, and has used $(ps -o time= "$watcher") of CPU in 18 s"
  expect "CUDA contexts beside the watcher" "" "$(nvidia-smi --query-compute-apps=pid --format=csv,noheader)"
  wait $!
}

part_probe() {
  "$stepwatch" probe
  check_probe idle "healthy ok ok"
  measure_costs
  check_probe_beside_job busy "unknown ok in-use"
  check_probe_beside_job spinning "unknown ok in-use"
  check_probe_beside_job full "unknown memory-held in-use"
}

part_jobs() {
  check_job spinning-kernel "exit 0 | device-hang [0] idle restart healthy" \
    --timeout 5 python3 "$cases" spinning_kernel
  check_job long-gpu-work "exit 0" \
    --timeout 5 python3 "$cases" long_gpu_work
  check_job replayed-steps "exit 0" \
    --timeout 5 --busy-timeout 8 --startup-timeout 60 python3 "$cases" replayed_steps
  expect "the steps that were counted" 1503 "$(query_run replayed-steps 'print(run["attempts"][0]["last_step"])')"
  check_job capture-during-looks "exit 0" \
    --timeout 30 --startup-timeout 60 "${torchrun[@]}" "$cases" capture_during_looks
  check_job late-rank "exit 0 | rank-stuck [1] idle restart healthy" \
    --timeout 5 --startup-timeout 60 "${torchrun[@]}" "$cases" late_rank
  check_job late-rank-no-hook "exit 0 | rank-stuck [1] idle restart healthy" \
    --timeout 5 --startup-timeout 60 --no-inject "${torchrun[@]}" "$cases" late_rank
  check_job different-groups "exit 0 | collective-mismatch [] proven restart healthy" \
    "${torchrun[@]}" "$cases" different_groups
}

part_kernels() {
  local flags=(--timeout 4 --startup-timeout 60 --max-restarts 0) ready
  check_job loop-over-memory "exit 124 | device-hang [0] busy stop healthy" \
    "${flags[@]}" python3 "$cases" loop_over_memory
  check_summary loop-over-memory "the kernel scan_for_ever does not end"
  check_job small-kernels "exit 0" \
    "${flags[@]}" python3 "$cases" small_kernels
  check_job kernel-before-collective "exit 124 | device-hang [1] idle stop healthy" \
    "${flags[@]}" "${torchrun[@]}" "$cases" kernel_before_collective
  check_summary kernel-before-collective "spin_kernel does not end on the GPU of rank 1"
  check_job failed-assertion "exit 1 | crash [0] crashed stop healthy" \
    python3 "$cases" failed_assertion

  coproc other { exec python3 "$cases" occupy busy; }
  local pid=$!
  read -r ready <&"${other[0]}"
  check_job shared-gpu "exit 124 | rank-stuck [0] idle stop unknown" \
    "${flags[@]}" python3 "$cases" sleeping_rank
  kill "$pid"
  wait "$pid"
}

part_collectives() {
  check_job both-receive "exit 124 | collective-mismatch [] proven stop healthy" \
    --max-restarts 0 "${torchrun[@]}" "$cases" both_receive
  # By default PyTorch waits a minute for the dumps of its flight recorder before it ends a rank.
  TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=1000 check_job nccl-timeout "exit 1 | rank-stuck [1] crashed stop healthy" \
    --max-restarts 0 "${torchrun[@]}" "$cases" slow_rank 60
  check_summary nccl-timeout "rank 1 was healthy but slow.*gpu.py.*--extend-timeouts"
  check_job extended-timeout "exit 0" \
    --extend-timeouts --max-restarts 0 "${torchrun[@]}" "$cases" slow_rank 12
}

# restart_once NAME [FLAG] restarts a job after a hang. With --warm-restart, the hang waits for the standby.
restart_once() {
  local name=$1 standby
  shift
  mkdir "$records/$name.job"
  timeout 300 "$stepwatch" --dir "$records/$name" --timeout 3 --startup-timeout 120 "$@" \
    python3 -m torch.distributed.run --nproc-per-node 2 \
    "$root/examples/faults/warm_restart.py" "$records/$name.job" >"$records/$name.log" 2>&1 &
  while [ $# != 0 ] && [ -e /proc/$! ] && ! grep -qsE 'is ready|no standby' "$records/$name/events.jsonl"; do
    sleep 0.2
  done
  if [ $# != 0 ]; then
    standby=$(sed -n 's/.*the standby (pid \([0-9]*\)).*/\1/p' "$records/$name/events.jsonl")
    expect "$name, the standby's open devices" "" "$(find "/proc/$standby/fd" -lname '/dev/nvidia*' 2>&1)"
    grep -E '^(Rss|Pss|Anonymous):' "/proc/$standby/smaps_rollup" | xargs echo "the standby has"
  fi
  touch "$records/$name.job/hang"
  wait $!
  expect "$name, the exit code" 0 $?
}

# seconds_since_kill NAME prints the time from the decision to kill to the first step of the next attempt.
seconds_since_kill() {
  python3 - "$records/$1/events.jsonl" <<'PYTHON'
import calendar, json, sys, time

times = {}
for event in map(json.loads, open(sys.argv[1])):
    whole, _, fraction = event["time"].rstrip("Z").partition(".")
    seconds = calendar.timegm(time.strptime(whole, "%Y-%m-%dT%H:%M:%S")) + float("0." + fraction)
    times[event["event"], event.get("attempt")] = seconds
print(f'{times["first-step", 2] - times["stalled", 1]:.2f}')
PYTHON
}

part_warm() {
  local round cold warm
  export TZ=UTC
  for round in 1 2 3; do
    restart_once "cold-$round"
    restart_once "warm-$round" --warm-restart
    expect "the weights after a warm restart" "$(grep ^weights "$records/cold-$round.log" || echo any)" \
      "$(grep ^weights "$records/warm-$round.log")"
    expect "the attempts" "attempt-started attempt-started started-warm" \
      "$(grep -oE 'attempt-started|started-warm' "$records/warm-$round/events.jsonl" | xargs)"
    cold=$(seconds_since_kill "cold-$round")
    warm=$(seconds_since_kill "warm-$round")
    echo "from the kill to the first new step: $cold s cold, $warm s warm," \
      "a ratio of $(awk "BEGIN { printf \"%.3f\", $warm / $cold }")"
  done
}

# train_with_rescue NAME ARGUMENT... runs two ranks in a folder of their own.
train_with_rescue() {
  local folder=$records/rescue-$1
  shift
  mkdir -p "$folder"
  (cd "$folder" && OMP_NUM_THREADS=1 timeout 400 "$stepwatch" --dir run --rescue --timeout 8 --startup-timeout 200 \
    --backoff 0 --max-restarts 10 --save-timeout 60 "${torchrun[@]}" "$@" >"$folder.log" 2>&1)
}

# check_rescues NAME REFERENCE compares a job's weights with those of an unbroken job, and prints its rescues.
check_rescues() {
  expect "the weights of $1" "$(grep -ao 'weights \w*$' "$records/rescue-$2.log" || echo any)" \
    "$(grep -ao 'weights \w*$' "$records/rescue-$1.log")"
  grep -aE '^  (cause|rescue) ' "$records/rescue-$1.log" | cut -c 1-160
  expect "the rescues of $1" "some, and at most one step again" \
    "$(query_run "rescue-$1/run" '
attempts = run["attempts"]
pairs = zip(attempts, attempts[1:])
again = [a["last_step"] - b.get("origin", 0) for a, b in pairs if a.get("rescue", {}).get("outcome") == "saved"]
print("some, and at most one step again" if again and max(again) <= 1 else again)')"
}

part_rescue() {
  local script=$root/examples/faults/rescue.py trainers=$root/e2e/testdata/rescue_trainers.py name
  for name in 1 2 3; do
    train_with_rescue "unbroken-$name" "$script" . 0 "$name" cuda &
    train_with_rescue "$name" "$script" . 6 "$name" cuda &
  done
  wait
  for name in lightning transformers; do
    train_with_rescue "unbroken-$name" "$trainers" "$name" &
    train_with_rescue "$name" "$trainers" "$name" 0:3:step 1:16:step 1:24:crash &
  done
  wait
  for name in 1 2 3 lightning transformers; do
    check_rescues "$name" "unbroken-$name"
  done
}

mkdir -p "$records/no-nvml"
chmod 755 "$records"
: >"$records/no-nvml/libnvidia-ml.so.1"
export XDG_STATE_HOME=$records/state
for part in $parts; do
  case $part in
    probe) part_probe ;;
    jobs) part_jobs ;;
    kernels) part_kernels ;;
    collectives) part_collectives ;;
    warm) part_warm ;;
    rescue) part_rescue ;;
    *) expect "the name of a part" "probe, jobs, kernels, collectives, warm or rescue" "$part" ;;
  esac
done
echo "$passed passed, $failed failed"
[ "$failed" = 0 ]
