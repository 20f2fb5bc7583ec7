package e2e

import (
	"strings"
	"testing"
)

// withKeras selects the backend of Keras, and halves the time that its import takes. Keras does without scipy.signal.
func (h *home) withKeras(backend string) *home {
	h.write("site/sitecustomize.py", `
import gc, sys
gc.set_threshold(1_000_000)
sys.modules["scipy.signal"] = None`)
	return h.withEnv("PYTHONPATH="+h.path("site"), "KERAS_BACKEND="+backend, "JAX_PLATFORMS=cpu")
}

func TestJAXAndKerasRecoverFromAHangAndACrash(t *testing.T) {
	t.Parallel()
	// The steps of optax count from each attempt's start. Those of Keras continue from the optimizer's own count.
	for name, lastSteps := range map[string]string{"optax": "[24 14 10]", "keras": "[24 34 40]"} {
		t.Run(name, func(t *testing.T) {
			h := slowTest(t).withKeras("jax")
			script := example("trainers/with_" + name + ".py")
			j := h.run(0, splitArgs("--timeout 3 --startup-timeout 120 --backoff 0", "python", script)...)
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
	h.write("optax/_src/update.py", "def apply_updates(): return 'trained'")
	j := h.run(0, "python", "-c", "import jax, keras, optax._src.update as u; print(u.apply_updates())")
	equal(t, "the output", j.stdout.String()+j.stderr.String(), "trained\n")
}

// stylesPrelude defines the decorator "style", which runs one way of training and prints a digest of its result. Under
// stepwatch it also writes to the file "counts" what the hook has counted.
const stylesPrelude = `
import hashlib, sys
import numpy as np

def style(function):
    hook = sys.modules.get("stepwatch._steps")
    if hook:
        hook.step_counter.stepped_ids.clear()  # Otherwise two styles are two optimizers that step in turn.
        steps, batches = hook.link.counters[hook.OPTIMIZER], hook.link.counters[hook.BATCHES]
    digest = hashlib.sha256(b"".join(np.asarray(part).tobytes() for part in function()))
    print(function.__name__, digest.hexdigest())
    if hook:
        line = f"{function.__name__}: {hook.link.counters[hook.OPTIMIZER] - steps} steps"
        line += ", progress" * (hook.link.counters[hook.BATCHES] > batches)
        line += ", not hooked" * ("hooked" not in hook.link.status)
        with open("counts", "a") as file:
            print(line, file=file)
`

const jaxStyles = `
import functools, os, pickle
import cloudpickle, jax, jax.numpy as jnp
batch = np.arange(8, dtype="float32").reshape(2, 4)
ones = np.ones(4, "float32")

def loss(weights, batch):
    return ((batch @ weights) ** 2).mean()

def step(state, batch):
    updates, optimizer_state = optimizer.update(jax.grad(loss)(state[0], batch), state[1])
    return optax.apply_updates(state[0], updates), optimizer_state

jitted_step = jax.jit(step)
import optax
optimizer = optax.adam(0.1)

def start():
    return jnp.ones(4), optimizer.init(ones)

def train(function, calls=3):
    state = start()
    for _ in range(calls):
        state = function(state, batch)
    return jax.tree.leaves(state)

def scan(state, batches):
    return jax.lax.scan(lambda state, batch: (jitted_step(state, batch), None), state, batches)[0]

@style
def operations():
    return [jnp.add(ones, 1) for _ in range(3)]

@style
def without_optimizer():
    return [jax.jit(loss)(ones, batch) for _ in range(3)]

@style
def only_traced():
    return [str(jax.eval_shape(step, start(), batch)), jitted_step.trace(start(), batch).lower().as_text()]

@style
def jit():
    with jax.transfer_guard_device_to_host("disallow_explicit"):
        return [*train(jitted_step), repr(type(jitted_step)), jitted_step._cache_size()]

@style
def jitted_anew():
    return train(lambda state, batch: jax.jit(step)(state, batch))

@style
def nested_with_donation():
    return train(jax.jit(lambda state, batch: jitted_step(state, batch), donate_argnums=0))

@style
def method_with_static_flag():
    class Trainer:
        @functools.partial(jax.jit, static_argnames=("self", "training"))
        def run(self, state, batch, training):
            return step(state, batch) if training else state
    run = Trainer().run
    return train(lambda state, batch: run(run(state, batch, training=True), batch, training=False))

@style
def two_optimizers():
    other_step = jax.jit(lambda state, batch: jitted_step(state, -batch))
    return train(lambda state, batch: other_step(jitted_step(state, batch), batch))

@style
def ahead_of_time():
    return train(jitted_step.lower(start(), batch).compile())

@style
def pmap():
    state = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), start())
    parallel_step = jax.pmap(step)
    for _ in range(3):
        state = parallel_step(state, np.stack([batch, batch]))
    return jax.tree.leaves(state)

@style
def scans_of_two_lengths():
    jitted_scan = jax.jit(scan)
    return train(lambda state, batch: jitted_scan(jitted_scan(state, np.stack([batch] * 10)), np.stack([batch] * 2)))

@style
def scan_outside_of_jit():
    return train(lambda state, batch: scan(state, np.stack([batch] * 5)), calls=2)

@style
def eager():
    return train(step)

@style
def only_update_jitted():
    return train(lambda state, batch: jax.jit(optimizer.update)(*state))

@style
def side_effect():
    return train(jax.jit(lambda state, batch: (jax.debug.callback(lambda: None), step(state, batch))[1]))

@style
def pickled():
    return train(pickle.loads(cloudpickle.dumps(jitted_step)))

@style
def cache_cleared():
    jitted_step.clear_cache()
    return train(jitted_step)

@style
def nan_check():
    jax.config.update("jax_debug_nans", True)
    train(jitted_step)
    try:
        jitted_step(start(), batch * np.nan)
    except FloatingPointError:
        print("the NaN was found")
    jax.config.update("jax_debug_nans", False)
    with jax.debug_nans(False):
        train(jitted_step)
    return train(jitted_step)

print(sorted(os.listdir(os.environ["JAX_COMPILATION_CACHE_DIR"])))
`

func TestJAXStylesAreCountedAndUnchanged(t *testing.T) {
	// Both runs print the keys of the programs that they have compiled. The keys include the programs' tracebacks.
	h := slowTest(t).withEnv(
		"JAX_PLATFORMS=cpu",
		"XLA_FLAGS=--xla_force_host_platform_device_count=2",
		"JAX_COMPILATION_CACHE_DIR=cache",
		"JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY=true",
		"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0")
	script := h.write("styles.py", stylesPrelude+jaxStyles)
	alone := h.command("python", script).start().wantExit(0).stdout.String()
	matches(t, alone, "the NaN was found", "jit_step-")
	equal(t, "the output", h.run(0, "python", script).stdout.String(), alone)
	equal(t, "the counts", h.read("counts"), `operations: 0 steps, not hooked
without_optimizer: 0 steps, progress, not hooked
only_traced: 0 steps, not hooked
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

const kerasStyles = `
import keras
keras.utils.set_random_seed(0)
inputs = np.arange(40, dtype="float32").reshape(10, 4) / 40
targets = inputs[:, :1]

def make_model(kind=keras.Sequential, **options):
    model = kind([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(optimizer="sgd", loss="mse", **options)
    return model

model = make_model()

@style
def fit():
    model.fit(inputs, targets, batch_size=2, epochs=2, verbose=0)
    return model.get_weights()

@style
def train_on_batch():
    return [model.train_on_batch(inputs[:2], targets[:2]) for _ in range(3)]

@style
def evaluate():
    return [model.evaluate(inputs, targets, verbose=0)]

@style
def predict():
    return [model.predict(inputs, verbose=0)]

@style
def steps_per_execution():
    model = make_model(steps_per_execution=3)
    model.fit(inputs, targets, batch_size=2, epochs=2, verbose=0)
    return model.get_weights()

class WithForeignOptimizer(keras.Sequential):
    def train_step(self, *args):
        if keras.backend.backend() == "torch":
            foreign.step()
            return super().train_step(*args)
        logs, (weights, *rest) = super().train_step(*args)
        return logs, (optax.apply_updates(weights, weights), *rest)

if keras.backend.backend() == "torch":
    import torch
    foreign = torch.optim.SGD([torch.zeros(1)], lr=1)
else:
    import optax

@style
def foreign_optimizer():
    model = make_model(WithForeignOptimizer)
    model.fit(inputs, targets, batch_size=2, verbose=0)
    return model.get_weights()
`

func TestKerasStylesAreCountedAndUnchanged(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"jax", "torch"} {
		t.Run(backend, func(t *testing.T) {
			h := slowTest(t).withKeras(backend)
			script := h.write("styles.py", stylesPrelude+kerasStyles)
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
