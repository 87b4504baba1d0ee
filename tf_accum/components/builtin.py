"""What the built-in components share."""

import abc
from typing import Any, ClassVar

from tf_accum.components import stored
from tf_accum.components.window import Added, MicroBatch, Window, kinds_of
from tf_accum.registry import Component, ComponentSpec, VariableStore, Workspace


class Builtin(Component):
    """A component that supports a spec of its stage unless it can name an objection."""

    stage: ClassVar[str]
    # By name, so that a user's subclass of one of these is free to claim preference.
    better_than: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def objection(self, spec: ComponentSpec) -> str | None: ...

    def supports(self, spec: ComponentSpec, normalized_builder_name: str) -> bool:
        return normalized_builder_name == self.stage and self.objection(spec) is None

    def why_not(self, spec: ComponentSpec, normalized_builder_name: str) -> str:
        if normalized_builder_name != self.stage:
            return f"it is for the {self.stage} stage"
        return self.objection(spec) or super().why_not(spec, normalized_builder_name)

    def preferred_to(self, other: Component) -> bool:
        return type(other).__name__ in self.better_than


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
