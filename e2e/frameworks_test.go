package e2e

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"stepwatch/internal/proc"
)

var withTrainers = flag.Bool("trainers", false, "also test DeepSpeed and Ray, and test the other trainers in depth")

// trainersTest begins a test that only "make trainers" runs. Such tests run one at a time, since each fills two cores.
func trainersTest(t *testing.T) *home {
	t.Helper()
	if !*withTrainers {
		t.Skip(`only in "make trainers"`)
	}
	needRoot(t)
	needProgram(t, toolsDir+"/trainers/bin/ray")
	h := newHome(t, "plain").prependPath(toolsDir + "/trainers/bin")
	t.Cleanup(func() {
		for _, process := range h.processesInDir() {
			t.Errorf("pid %d (%s) was left behind", process.PID, process.Name)
			process.Signal(syscall.SIGKILL)
		}
	})
	return h.withEnv("PYTHONPATH="+stageDir+"/site", "DS_ACCELERATOR=cpu", "RAY_USAGE_STATS_ENABLED=0")
}

// processesInDir lists the processes that work in this home. It finds Ray's workers too, which overwrite their
// environment with their title.
func (h *home) processesInDir() []proc.Process {
	var found []proc.Process
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, _ := strconv.Atoi(entry.Name())
		dir, _ := os.Readlink("/proc/" + entry.Name() + "/cwd")
		process, err := proc.Find(pid)
		if err == nil && dir == h.dir && !strings.HasPrefix(process.Name, "sw-") && process.Name != "exe" {
			found = append(found, process)
		}
	}
	return found
}

// startOffline starts a command in a network namespace that has only loopback. DeepSpeed listens on a fixed port, and
// Ray looks up addresses.
func (h *home) startOffline(command ...string) *job {
	h.t.Helper()
	isolate := fmt.Sprintf(`ip link set lo up && exec setpriv --reuid %d --regid %[1]d --clear-groups "$@"`, nobody)
	j := h.command(slices.Concat([]string{"unshare", "--net", "sh", "-c", isolate, "sh"}, command)...)
	j.SysProcAttr.Credential = nil
	return j.start()
}

// frameworkFlags leave room for a checkpoint on a busy machine.
const frameworkFlags = "stepwatch --timeout 5 --startup-timeout 200 --backoff 0"

// wantRecoveryFromHangAndCrash checks the run of an example whose load_batch hangs at step 25 and fails at step 35.
// The two patterns match the beginnings of the incidents' summaries.
func (h *home) wantRecoveryFromHangAndCrash(j *job, name, hang, crash string) {
	h.t.Helper()
	j.awaitOutput(`action +restart`)
	j.awaitOutput(`finished at step 40`)
	j.wantExit(0)
	equal(h.t, "the warning", strings.Contains(j.stderr.String(), startedOverWarning), false)

	source, err := os.ReadFile(example("trainers/" + name))
	must(h.t, err)
	locationOf := func(code string) string {
		before, _, _ := strings.Cut(string(source), code)
		return fmt.Sprintf(`load_batch \(%s:%d\)`, name, strings.Count(before, "\n")+1)
	}
	incidents := h.latestRun().Incidents
	if len(incidents) != 2 {
		h.t.Fatalf("there are %d incidents, want 2", len(incidents))
	}
	matches(h.t, incidents[0].Summary, hang+`.*`+locationOf("threading.Event().wait()"))
	matches(h.t, incidents[1].Summary, crash+` failed with ValueError: bad sample.*`+locationOf("raise ValueError"))
	equal(h.t, "the last steps", h.lastSteps(), "[24 34 40]")
}

func TestFSDP2RecoversFromAHangAndACrash(t *testing.T) {
	h := slowTest(t)
	j := h.command(splitArgs(frameworkFlags, torchrun(2, example("trainers/with_fsdp2.py"))...)...).start()
	h.wantRecoveryFromHangAndCrash(j, "with_fsdp2.py", `^rank 1 never joined`, `^rank 1`)
	h.wantRunSummary("3 attempts; rank-stuck [1] restart; crash [1] restart")
}

func TestDeepSpeedRecoversFromAHangAndACrash(t *testing.T) {
	h := trainersTest(t)
	script := example("trainers/with_deepspeed.py")
	j := h.startOffline(splitArgs(frameworkFlags, "deepspeed", "--num_accelerators", "2", script)...)
	j.awaitOutput(`shm_comm_op built successfully`) // DeepSpeed first compiles an extension, for minutes.
	h.wantRecoveryFromHangAndCrash(j, "with_deepspeed.py", `^rank 1 never joined`, `^rank 1`)
	h.wantRunSummary("3 attempts; rank-stuck [1] restart; crash [1] restart")
}

func TestRayActorsRecoverFromAHangAndACrash(t *testing.T) {
	h := trainersTest(t)
	j := h.startOffline(splitArgs(frameworkFlags, "python", example("trainers/with_ray.py"))...)
	const worker = `Ray worker \d+ \(Trainer[.\w]*\)`
	h.wantRecoveryFromHangAndCrash(j, "with_ray.py", `waits for `+worker, `^`+worker)
	h.wantRunSummary("3 attempts; rank-stuck [0] restart; crash [] restart")
}

// rayTrainScript hangs in its first attempt and raises an exception in its second. In its third a worker is killed,
// and Ray Train replaces the workers by itself.
const rayTrainScript = `import os, signal, threading
import ray, ray.train.torch, torch
attempt = int(os.environ["STEPWATCH_ATTEMPT"])
marker = os.path.abspath("killed")

def loop():
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(40):
        if ray.train.get_context().get_world_rank() == 1 and step == 10 * attempt:
            if attempt == 1:
                threading.Event().wait()
            if attempt == 2:
                raise ValueError("bad sample")
            if not os.path.exists(marker):
                open(marker, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()

ray.init(num_cpus=2, include_dashboard=False)
run_config = ray.train.RunConfig(failure_config=ray.train.FailureConfig(max_failures=int(attempt == 3)))
ray.train.torch.TorchTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=run_config).fit()
`

func TestRayTrainRecoversAndMayReplaceItsWorkers(t *testing.T) {
	h := trainersTest(t)
	// Ray Train pauses for some seconds before it replaces its workers.
	j := h.startOffline(splitArgs(frameworkFlags+" --timeout 15", "python", h.write("train.py", rayTrainScript))...)
	j.awaitOutput(`rank 1 never joined all_reduce #\d+; it is in loop \(train.py:12\)`)
	j.awaitOutput(`rank 1 failed with ValueError: bad sample; the exception was raised in loop \(train.py:14\)`)
	j.wantExit(0)
	h.wantRunSummary("3 attempts; rank-stuck [1] restart; crash [1] restart")
	equal(t, "whether a worker was killed", exists(h.path("killed")), true)
}

// rayActorScript begins a driver with one actor that can work, and another that stays idle.
const rayActorScript = `
import asyncio, os, signal, time
import ray, stepwatch

def compute(seconds):
    end, value = time.monotonic() + seconds, 0
    while time.monotonic() < end:
        value = hash((value, 1))

@ray.remote(num_cpus=0)
class Actor:
    def work(self, seconds):
        compute(seconds)

    def nap(self):
        time.sleep(0.1)

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

if "RAY_ADDRESS" in os.environ:
    ray.init()
else:
    ray.init(num_cpus=1, include_dashboard=False)
actor, idle_actor = Actor.remote(), Actor.remote()
ray.get([actor.work.remote(0), idle_actor.work.remote(0)])
stepwatch.beat(1)
`

// The driver waits in each way for longer than the timeout. At last its actor is killed.
func TestRayTasksAreWorkUntilAnActorIsKilled(t *testing.T) {
	h := trainersTest(t)
	script := h.write("driver.py", rayActorScript+`
@ray.remote(num_cpus=0)
class AsyncActor:
    async def work(self, seconds):
        compute(seconds)

def poll(task):
    while not ray.wait([task], timeout=0)[0]:
        time.sleep(0.5)

async def wait(task):
    await task

for step, wait_for in enumerate([
    lambda: ray.get(ray.remote(compute).remote(6)),
    lambda: ray.get(AsyncActor.remote().work.remote(6)),
    lambda: poll(actor.work.remote(6)),
    lambda: asyncio.run(wait(actor.work.remote(6))),
    lambda: actor.work.remote(6).future().result(),
    lambda: ray.get([actor.nap.remote() for _ in range(80)]),
], start=2):
    wait_for()
    stepwatch.beat(step)
ray.get(actor.die.remote())
`)
	h.startOffline(splitArgs(frameworkFlags+" --timeout 3 --max-restarts 0", "python", script)...).wantExit(1)
	h.wantRunSummary("1 attempts; rank-died [] stop")
	matches(t, h.onlyIncident().Summary, `^Ray worker \d+ \(Actor\) failed with .*The actor died unexpectedly`)
	equal(t, "the last steps", h.lastSteps(), "[7]")
}

func TestRayClusterOutOfSightIsLeftAlone(t *testing.T) {
	h := trainersTest(t)
	h.write("driver.py", rayActorScript+`ray.get(actor.work.remote(12))`)
	// With --block, "ray start" ends its cluster when it gets TERM.
	j := h.startOffline("bash", "-c", `
ray get-auth-token --generate >/dev/null
PYTHONUNBUFFERED=1 ray start --head --block --num-cpus 1 --include-dashboard false --disable-usage-stats >ray.log &
trap "kill $!; wait" EXIT
until grep -q "block forever" ray.log; do kill -0 $! || exit 1; sleep 0.1; done
RAY_ADDRESS=auto `+frameworkFlags+` --timeout 3 python driver.py`)
	j.wantExit(0)
	eventually(t, "the end of the cluster", func() bool { return len(h.processesInDir()) == 0 })
	h.wantRunSummary("1 attempts")
	const warning = "the workers of the job's Ray cluster were started outside stepwatch"
	equal(t, "the number of warnings", strings.Count(j.stderr.String(), warning), 1)
}
