"""Counts a JAX process's steps. A call of a jitted function that makes no step still counts as progress.

The job gets JAX's own jitted functions, and nothing is added to their programs. A call reaches the hook in one of four
ways, and the hook never waits for its result:

- The first call with new shapes, and each call of a program with side effects, takes JAX's slow path in Python. The
  hook wraps that path, and counts the steps in the program's jaxpr.
- Any other call takes the fast path in C++. That path ends in the "post hook", which JAX has for its NaN check.
- A function that was compiled ahead of time is an object of a Python class, whose __call__ is wrapped.
- An update outside of any jitted function is seen in apply_updates.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from types import ModuleType
from typing import Any, Generic, TypeVar

from ._errors import ignore_errors, raised_by_signal_handler
from ._jaxprs import count_steps
from ._link import link
from ._page import BATCHES
from ._steps import step_counter
from ._wrap import Function, call_after, call_with_result

Value = TypeVar("Value")
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# A job that has called its jitted functions this often without a step may be updating its weights in its own way.
CALLS_OF_UNCOUNTED_TRAINING = 10


class ByIdentity(Generic[Value]):
    """Holds a value for an object for as long as that object lives. The object is never hashed, compared or changed."""

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}
        self.references: dict[int, object] = {}

    def get(self, owner: object) -> Value | None:
        return self.values.get(id(owner))

    def set(self, owner: object, value: Value) -> None:
        key = id(owner)

        def forget(_reference: object) -> None:
            self.values.pop(key, None)
            self.references.pop(key, None)

        self.references[key] = weakref.ref(owner, forget)
        self.values[key] = value


class JittedFunction:
    """Knows how many steps a call of one of the job's functions makes.

    JAX compiles a variant of the function for each set of static arguments and shapes, but does not say which variant
    a fast call has run. Usually all variants make the same number of steps, so the arguments need not be looked at.
    """

    def __init__(self, function: object) -> None:
        # A function that is made anew for each call keeps its name, so the name identifies the optimizer.
        self.optimizer_id = hash(name_of(function))
        self.static_positions: tuple[int, ...] = ()
        self.static_names: tuple[str, ...] = ()
        # steps is the number of steps in the newest variant.
        self.steps = 0
        self.variants_differ = False
        # variants holds each variant's steps, by the hash of its static arguments and then by the hash of its shapes.
        self.variants: dict[int, dict[int, int]] = {}

    def add_variant(self, steps: int, args: Arguments, kwargs: Keywords) -> None:
        if self.variants and steps != self.steps:
            self.variants_differ = True
        self.steps = steps
        self.variants.setdefault(self.hash_static_arguments(args, kwargs), {})[hash_shapes((args, kwargs))] = steps

    def steps_of_variant(self, args: Arguments, kwargs: Keywords) -> int:
        steps_by_shapes = self.variants.get(self.hash_static_arguments(args, kwargs), {})
        candidates = set(steps_by_shapes.values())
        if len(candidates) == 1:
            return candidates.pop()
        return steps_by_shapes.get(hash_shapes((args, kwargs)), self.steps)

    def hash_static_arguments(self, args: Arguments, kwargs: Keywords) -> int:
        values = [args[position] for position in self.static_positions if -len(args) <= position < len(args)]
        values += [kwargs.get(name) for name in self.static_names]
        return hash(tuple(values))


class ProcessState:
    """Holds what the hook knows of this process's use of JAX."""

    is_jit_watched = False
    calls_without_steps = 0
    # first_call holds the optimizer's id and the steps of the first call that has made steps.
    first_call: tuple[int, int] | None = None
    is_first_call_reported = False


# The keys are the plain Python functions, because all results of jax.jit for one function share JAX's caches.
jitted_functions: ByIdentity[JittedFunction] = ByIdentity()
steps_of_jaxprs: ByIdentity[int] = ByIdentity()
# This holds the optimizer's id and the steps of each program that was lowered or compiled ahead of time.
programs: ByIdentity[tuple[int, int]] = ByIdentity()


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def is_part_of_jax(function: object) -> bool:
    """Return whether a function is one of JAX's own operations, such as jnp.add. Those are jitted too."""
    module = str(getattr(function, "__module__", ""))
    return module.startswith("jax.") and module != "jax._src.pmap"


def hash_shapes(tree: object) -> int:
    leaves = sys.modules["jax"].tree_util.tree_leaves(tree)
    return hash(tuple([getattr(leaf, "shape", None) for leaf in leaves]))


def is_tracing() -> bool:
    return not sys.modules["jax._src.core"].trace_state_clean()


def count_call(optimizer_id: int, steps: int) -> None:
    """Count a call that JAX has handed to the device. A call that adds no step is progress all the same."""
    if steps == 0 or step_counter.keras_calls > 0:
        link.add_to_counter(BATCHES)
        ProcessState.calls_without_steps += 1
        if ProcessState.calls_without_steps == CALLS_OF_UNCOUNTED_TRAINING and step_counter.keras_calls == 0:
            link.set_status("uncounted", "uncounted")
        return
    # The first call may hold the whole training, as one long scan. A step would end the start-up, and the job would
    # then be killed at --busy-timeout. So that call's steps are reported only when a second call follows.
    if ProcessState.first_call is None:
        ProcessState.first_call = optimizer_id, steps
        link.add_to_counter(BATCHES)
        return
    if not ProcessState.is_first_call_reported:
        ProcessState.is_first_call_reported = True
        report_first_call(*ProcessState.first_call)
    if not step_counter.count_step(optimizer_id, steps):
        link.add_to_counter(BATCHES)


def report_first_call(optimizer_id: int, steps: int) -> None:
    # An optimizer's own count lies on the device, and the hook does not see JAX's checkpoints being loaded. A job that
    # beats has reported its origin by now.
    if link.first_step is None:
        step_counter.report_unknown_origin()
    link.name_stepping_thread()
    link.set_status("hooked", "hooked")
    step_counter.count_step(optimizer_id, steps)


def find_or_add(function: object) -> JittedFunction:
    jitted = jitted_functions.get(function)
    if jitted is None:
        jitted = JittedFunction(function)
        jitted_functions.set(function, jitted)
    return jitted


def after_jit(result: Any, *args: Any) -> None:
    """Note the static arguments of a function that was given to jax.jit."""
    if not is_part_of_jax(result._fun):
        jit_info = args[-1]
        jitted = find_or_add(result._fun)
        jitted.static_positions = jit_info.static_argnums
        jitted.static_names = jit_info.static_argnames


def after_slow_call(function: object, args: Arguments, kwargs: Keywords, result: Arguments) -> None:
    if is_tracing():
        return
    jaxpr = next(item for item in result[4:] if hasattr(type(item), "eqns"))
    steps = steps_of_jaxprs.get(jaxpr)
    is_new_variant = steps is None
    if steps is None:
        steps = count_steps(jaxpr)
        steps_of_jaxprs.set(jaxpr, steps)
    if steps == 0 and is_part_of_jax(function):  # A scan outside of jit is one of JAX's operations, and can have steps.
        return
    jitted = find_or_add(function)
    count_call(jitted.optimizer_id, steps)
    if is_new_variant or not jitted.variants:
        jitted.add_variant(steps, args, kwargs)


def after_fast_call(*call: Any) -> None:
    """Count a call that has taken the fast path. JAX calls this function directly, so it must accept any arguments."""
    try:  # This runs for every operation of JAX, and a try costs less than ignore_errors.
        compiled, args, kwargs, _result = call
        function = getattr(compiled, "_fun", None)
        if function is None:  # The attribute is lost in pickling. A program compiled ahead of time has no function.
            function = compiled.__getstate__().get("fun")
        jitted = jitted_functions.values.get(id(function))
        if jitted is not None:
            steps = jitted.steps_of_variant(args, kwargs or {}) if jitted.variants_differ else jitted.steps
            count_call(jitted.optimizer_id, steps)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        link.add_to_counter(BATCHES)  # A job whose steps can no longer be counted must not seem to hang.


def after_lower(lowered: Any, traced: Any, *_args: object, **_kwargs: object) -> None:
    # pmap puts the inner object into a new Lowered, so the steps are kept with that inner object.
    programs.set(lowered._lowering, (hash(traced.fun_name), count_steps(traced.jaxpr)))


def after_compile(compiled: object, lowered: Any, *_args: object, **_kwargs: object) -> None:
    program = programs.get(lowered._lowering)
    if program is not None:
        programs.set(compiled, program)


def after_compiled_call(compiled: object, /, *_args: object, **_kwargs: object) -> None:
    optimizer_id, steps = programs.values.get(id(compiled), (0, 0))
    count_call(optimizer_id, steps)


def after_apply_updates(updated_parameters: object, *_args: object, **_kwargs: object) -> None:
    if not is_tracing():
        count_call(hash_shapes(updated_parameters), 1)  # Parameters of other shapes belong to another optimizer.


def with_counting(post_hook: Function | None) -> Function:
    """Return a post hook that counts the call, and then runs JAX's own post hook if there is one."""
    if post_hook is None or post_hook is after_fast_call:
        return after_fast_call

    def count_and_check(*args: Any) -> None:
        after_fast_call(*args)
        post_hook(*args)

    return count_and_check


def install_post_hook() -> None:
    """Set the post hook, and set it again whenever a change of jax_debug_nans or jax_debug_infs has replaced it."""
    api = sys.modules["jax._src.api"]
    state: Any = getattr(api, "_post_hook_state", None)  # Older versions keep the post hook in jax_jit.

    def set_for_process(*_: object) -> None:
        if state is not None:
            state.set_global(with_counting(state.get_global()))
        else:
            api.jax_jit.global_state().post_hook = with_counting(api.jax_jit.global_state().post_hook)

    def set_for_thread(*_: object) -> None:
        if state is not None:
            state.set_local(with_counting(state.get_local()))
        elif api.jax_jit.thread_local_state().post_hook is not None:
            api.jax_jit.thread_local_state().post_hook = with_counting(api.jax_jit.thread_local_state().post_hook)

    options = (api.config.debug_nans, api.config.debug_infs)
    if not all(hasattr(option, "_update_global_hook") for option in options):
        raise NotImplementedError("this version of JAX could remove the post hook unnoticed")
    set_for_process()
    for option in options:
        call_after(option, "_update_global_hook", set_for_process)
        call_after(option, "_update_thread_local_hook", set_for_thread)


def watch_jit(pjit: ModuleType) -> None:
    def after_run(result: Arguments, _params: object, _flat: object, function: object, *call: Any) -> None:
        args, kwargs = call
        after_slow_call(function, args, kwargs, result)

    def after_helper(result: Arguments, first: Any, /, *args: object, **kwargs: object) -> None:
        if isinstance(first, pjit.PjitInfo):  # JAX 0.4.30 keeps the function inside this argument.
            after_slow_call(first.fun, args, kwargs, result)
        else:
            after_slow_call(first, args[1:], kwargs, result)

    if hasattr(pjit, "_run_python_pjit"):
        call_with_result(pjit, "_run_python_pjit", after_run)
    else:
        call_with_result(pjit, "_python_pjit_helper", after_helper)
    call_with_result(pjit, "_cpp_pjit", after_jit)


def watch_separate_pmap(pxla: ModuleType) -> None:
    """Watch the slow path of pmap in the versions of JAX in which pmap is not yet built on jit."""

    def after_staging(result: Arguments, _call_info: object, wrapped: Any) -> None:
        jitted = find_or_add(wrapped.f)
        jitted.steps = max(jitted.steps, count_steps(result[0]))

    def after_lookup(wrapped: Any, *_args: object, **_kwargs: object) -> None:
        jitted = find_or_add(wrapped.f)
        count_call(jitted.optimizer_id, jitted.steps)

    call_with_result(pxla, "stage_parallel_callable", after_staging)
    call_after(pxla, "xla_pmap_impl_lazy", after_lookup)


def watch_jax(_jax: ModuleType) -> None:
    with ignore_errors:
        watch_calls()
    if not ProcessState.is_jit_watched:
        link.set_status("uncounted", "uncounted")


def watch_calls() -> None:
    modules = sys.modules
    # JAX writes the job's frames into its programs, and so into their cache keys. It must pass over the hook's frames.
    modules["jax._src.source_info_util"].register_exclusion(os.path.dirname(__file__) + os.sep)
    with ignore_errors:
        modules["jax._src.traceback_util"].register_exclusion(os.path.dirname(__file__))
    # A job whose first calls are counted, and whose fast calls are not, would seem to hang. So nothing is watched if
    # setting the post hook raises an exception.
    install_post_hook()
    watch_jit(modules["jax._src.pjit"])
    ProcessState.is_jit_watched = True
    with ignore_errors:
        watch_separate_pmap(modules["jax._src.interpreters.pxla"])
    stages = modules["jax._src.stages"]
    call_with_result(stages.Traced, "lower", after_lower)
    call_with_result(stages.Lowered, "compile", after_compile)
    call_after(stages.Compiled, "__call__", after_compiled_call)


def watch_eager_updates(module: ModuleType) -> None:
    """Watch the apply_updates of optax or of Equinox, before the package imports that function from its module."""
    if ProcessState.is_jit_watched:
        call_with_result(module, "apply_updates", after_apply_updates)
