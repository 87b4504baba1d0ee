"""The component that serves one stage, for as long as the registry keeps choosing it."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_accum.registry import Component, ComponentSpec, Registry, VariableStore, Workspace
from tf_accum.registry.builtin import Builtin
from tf_accum.registry.declared import DeclaredState


def forced_stage(component: Component, spec: ComponentSpec) -> str:
    """The stage that `component=` means. One that does not claim `spec` is taken for an update."""
    if isinstance(component, Builtin):
        return component.stage
    stage = spec.normalized_builder_name
    return stage if component.supports(spec, stage) else "Update"


class Stage:
    """Each component starts once, so graphs that were traced with different ones all stay good.

    Attributes:
        name: That of the latest choice.
    """

    def __init__(self, declared: DeclaredState) -> None:
        self.name = ""
        self._declared = declared
        self._started: dict[str, tuple[Component, Workspace]] = {}
        self._earlier: Workspace | None = None

    def follows(self, earlier: Workspace) -> bool:
        """Whether a component has been chosen to come after the one with that workspace."""
        return bool(self.name) and self._earlier is earlier

    def choose(
        self,
        registry: Registry,
        spec: ComponentSpec,
        force: str | None,
        earlier: Workspace | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        name = registry.select(spec, force=force)
        if earlier is not self._earlier:
            self._started, self._earlier = {}, earlier
        if name not in self._started:
            component, workspace = registry.create(name), (earlier or Workspace()).branch()
            with tf.init_scope():
                component.initialize(spec, VariableStore(variables), workspace)
                self._declared.adopt(name, workspace)
            self._started[name] = component, workspace
        self.name, self._asked = name, (registry, spec, force)

    @property
    def component(self) -> Component:
        return self._started[self.name][0]

    def evaluate(self, inputs: Any, trace: dict[str, Any] | None = None) -> Any:
        component, workspace = self._started[self.name]
        return component.evaluate(workspace, inputs, trace)

    def explain(self) -> str:
        registry, spec, force = self._asked
        return registry.explain(spec, force=force)
