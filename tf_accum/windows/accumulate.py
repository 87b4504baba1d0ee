"""The two components that hold a window."""

import abc
import functools
import warnings
from typing import Any

import tensorflow as tf

from tf_accum import native
from tf_accum.registry import ComponentSpec, Registry, VariableStore, Workspace, register
from tf_accum.registry.builtin import Builtin
from tf_accum.windows import gpu_check, stored
from tf_accum.windows.native import NativeWindow
from tf_accum.windows.portable import PortableWindow
from tf_accum.windows.window import Added, MicroBatch, Window, kinds_of


class Accumulate(Builtin):
    """Declares the state "window", filled from the variable store if that has one."""

    stage = "Accumulate"

    @abc.abstractmethod
    def make_window(self, spec: ComponentSpec) -> Window: ...

    def initialize(
        self, spec: ComponentSpec, variables: VariableStore, workspace: Workspace
    ) -> None:
        window = workspace.declare("window", self.make_window(spec))
        if "window/format_version" in variables.names():
            window.load({name: variables.lookup(f"window/{name}") for name in stored.FIELDS})

    def evaluate(
        self, state: Workspace, inputs: MicroBatch, trace: dict[str, Any] | None = None
    ) -> Added:
        added = state.lookup("window").add(inputs)
        if trace is not None:
            trace[type(self).__name__] = {"kinds": kinds_of(inputs.grads), **added._asdict()}
        return added


@register
class NativeAccumulator(Accumulate):
    """The op library's resource: one op a micro-batch, and sparse sums that stay sparse."""

    better_than = ("PortableAccumulator",)

    def objection(self, spec: ComponentSpec) -> str | None:
        if spec.xla:
            return "XLA cannot compile a custom resource"
        if spec.device_type not in ("CPU", "GPU"):
            return f"there is no {spec.device_type} kernel"
        if problem := native.unavailable_because():
            _warn_of_no_library(problem)
            return f"the op library is unavailable: {problem}"
        return gpu_check.objection(spec.device) if spec.device_type == "GPU" else None

    def make_window(self, spec: ComponentSpec) -> Window:
        return NativeWindow(spec)


@register
class PortableAccumulator(Accumulate):
    """Stock ops on variables. It runs under XLA and on any device, but cannot wait."""

    def objection(self, spec: ComponentSpec) -> str | None:
        if not all(tensor.shape.is_fully_defined() for tensor in spec.tensors):
            return "it needs every shape in full"
        if spec.options.get("shared_name"):
            return "it cannot be shared by name"
        if spec.options.get("reduction") == "ROW_MEAN":
            return "it has no mean by row"
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return "it does not run in a Session"
        return None

    def make_window(self, spec: ComponentSpec) -> Window:
        return PortableWindow(spec)


def builtin_registry() -> Registry:
    """For a window that holds what a component of the user's has already seen."""
    registry = Registry()
    registry.register(NativeAccumulator)
    registry.register(PortableAccumulator)
    return registry


@functools.cache
def _warn_of_no_library(problem: str) -> None:
    warnings.warn(
        f"tf_accum uses its slower portable component, for want of its op library. {problem}",
        RuntimeWarning,
        stacklevel=2,
    )
