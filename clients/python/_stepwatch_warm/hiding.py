"""Hides the preloaded modules, so that a program gets each of them only by importing it."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType

from .description import namespace_of
from .trace import PreloadedModules, Trace


def hide_modules(preloaded: PreloadedModules) -> None:
    traces = preloaded.traces
    for name in list(traces):
        if name in sys.modules:  # A package may have put another object in its own place since its import.
            traces[name].modules[name] = sys.modules[name]
        else:
            traces.pop(name).modules.pop(name)
    for name, module in list(sys.modules.items()):
        unbind_hidden_modules(name, module, traces)
    for name in traces:
        del sys.modules[name]


def unbind_hidden_modules(name: str, module: object, traces: dict[str, Trace]) -> None:
    """Remove a module's attributes that would let a program reach a hidden module without importing that module.

    Those are a package's submodules, and what a lazy module has cached since its own import ended.
    """
    namespace = namespace_of(module)
    is_lazy = type(module) is not ModuleType or "__getattr__" in namespace
    first_cached = traces[name].attribute_counts[name] if is_lazy and name in traces else len(namespace)
    for index, (attribute, value) in enumerate(list(namespace.items())):
        source = f"{name}.{attribute}"
        is_submodule = source in sys.modules and sys.modules[source] is value
        if not is_submodule:
            source = defining_module(value) if index >= first_cached else ""
        if source in traces and traces[source] is not traces.get(name):
            traces[source].bindings.append((namespace, attribute, namespace.pop(attribute)))


def defining_module(value: object) -> str:
    if issubclass(type(value), ModuleType):
        return str(namespace_of(value).get("__name__", ""))
    return str(value.__module__) if issubclass(type(value), (type, FunctionType)) else ""
