package e2e

import (
	"strings"
	"testing"
)

// withKeras selects the backend of Keras, and halves the time that its import takes. Keras does without scipy.signal.
func (h *home) withKeras(backend string) *home {
	return h.withoutModules("scipy.signal").withEnv("KERAS_BACKEND="+backend, "JAX_PLATFORMS=cpu")
}

func TestJAXAndKerasRecoverFromAHangAndACrash(t *testing.T) {
	t.Parallel()
	// The steps of optax count from each attempt's start. Those of Keras continue from the optimizer's own count.
	for name, lastSteps := range map[string]string{"optax": "[24 14 10]", "keras": "[24 34 40]"} {
		t.Run(name, func(t *testing.T) {
			h := slowTest(t).withKeras("jax")
			script := example("trainers/with_" + name + ".py")
			// The budget has only one restart, so the second attempt must be credited with its progress.
			const flags = "--timeout 3 --startup-timeout 120 --backoff 0 --max-restarts 1"
			j := h.run(0, splitArgs(flags, "python", script)...)
			matches(t, j.stdout.String()+j.stderr.String(),
				`finished at step 40`,
				`no progress for \S+ after step 24 \(attempt 1\)`)
			h.wantRunSummary("3 attempts; rank-stuck [0] restart; crash [0] restart")
			equal(t, "the last steps", h.lastSteps(), lastSteps)
			equal(t, "the warning", strings.Contains(j.stderr.String(), startedOverWarning), false)
		})
	}
}

// These packages have nothing of what the hook expects. The job must run all the same, with no message.
func TestUnknownJAXAndKerasLoseOnlyFeatures(t *testing.T) {
	h := quickTest(t)
	h.write("jax/__init__.py", "")
	h.write("keras/__init__.py", "__version__ = '3.0'")
	h.write("optax/__init__.py", "")
	h.write("optax/_src/update.py", "def apply_updates(): return 'trained'")
	j := h.run(0, "python", "-c", "import jax, keras, optax._src.update as u; print(u.apply_updates())")
	equal(t, "the output", j.stdout.String()+j.stderr.String(), "trained\n")
}

// Libraries import JAX if it is installed. The steps are unknown only if the hook cannot watch JAX, or the job uses it.
func TestStepsOfJAXAreUnknownOnlyOnceItComputes(t *testing.T) {
	h := slowTest(t).withEnv("JAX_PLATFORMS=cpu")
	h.write("job.py", `
import jax, os
if os.environ["STEPWATCH_ATTEMPT"] == "1":
    update = jax.jit(lambda weights: weights - 1)
    for step in range(20):
        update(1.0)
raise OSError("bad batch")`)
	j := h.run(1, "python", "job.py")
	matches(t, j.stderr.String(), `at an unknown step \(attempt 1\)`, `before the first step \(attempt 2\)`)
	h.wantRunSummary("2 attempts; crash [0] restart; crash [0] stop")
}

// The hook has a frame in the traceback of a framework's import, and must not be named as the place of the error.
func TestFailedImportOfJAXIsBlamedOnTheJobsLine(t *testing.T) {
	h := quickTest(t)
	h.write("site-packages/jax/__init__.py", "import missing_dependency")
	script := h.write("train.py", "import stepwatch\nstepwatch.beat(1)\nimport jax")
	h.withEnv("PYTHONPATH=" + h.path("site-packages"))
	matches(t, h.run(1, "python", script).stderr.String(), `was raised in <module> \(train.py:3\)`)
}

func TestJAXStylesAreCountedAndUnchanged(t *testing.T) {
	// Both runs print the keys of the programs that they have compiled. The keys include the programs' tracebacks.
	h := slowTest(t).withEnv(
		"JAX_PLATFORMS=cpu",
		"XLA_FLAGS=--xla_force_host_platform_device_count=2",
		"JAX_COMPILATION_CACHE_DIR=cache",
		"JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY=true",
		"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0")
	h.copyTestdata("jax")
	const script = "jax_styles.py"
	alone := h.command("python", script).start().wantExit(0).stdout.String()
	matches(t, alone, "the NaN was found", "jit_step-")
	equal(t, "the output", h.run(0, "python", script).stdout.String(), alone)
	equal(t, "the counts", h.read("counts"), `operations: 0 steps, not hooked
without_optimizer: 0 steps, progress, not hooked
only_traced: 0 steps, not hooked
first_call: 0 steps, progress, not hooked
second_call: 2 steps
jit: 3 steps
jitted_anew: 3 steps
nested_with_donation: 3 steps
method_with_static_flag: 3 steps, progress
two_optimizers: 3 steps, progress
ahead_of_time: 3 steps
pmap: 3 steps
scans_of_two_lengths: 36 steps
scan_outside_of_jit: 10 steps
eager: 3 steps, progress
only_update_jitted: 3 steps
side_effect: 3 steps
pickled: 3 steps
cache_cleared: 3 steps
nan_check: 10 steps
`)
}

func TestKerasStylesAreCountedAndUnchanged(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"jax", "torch"} {
		t.Run(backend, func(t *testing.T) {
			h := slowTest(t).withKeras(backend)
			h.copyTestdata("jax")
			const script = "keras_styles.py"
			watched := h.run(0, "python", script).stdout.String()
			// Loading a batch is progress too, and depends on the backend, so a training's progress is left out.
			matches(t, h.read("counts"), `^fit: 10 steps.*
train_on_batch: 3 steps.*
evaluate: 0 steps, progress
predict: 0 steps, progress
steps_per_execution: 10 steps.*
foreign_optimizer: 5 steps.*
$`)
			if backend == "jax" { // The hook is the same for all backends, and PyTorch is slow to import.
				equal(t, "the output", watched, h.command("python", script).start().wantExit(0).stdout.String())
			}
		})
	}
}
