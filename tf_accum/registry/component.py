"""What is asked of a stage, and what an implementation of it provides."""

import abc
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_accum.registry.store import VariableStore
from tf_accum.registry.workspace import Workspace


@dataclasses.dataclass(frozen=True)
class ComponentSpec:
    """A stage that needs an implementation.

    Attributes:
        name: Names the stage in messages.
        builder: The kind of stage, such as "Accumulate" or "my.module.UpdateBuilder".
        tensors: The shape, dtype and name of each gradient.
        device: Where the stage runs. Empty for the CPU.
        xla: Whether XLA will compile it.
        options: What else this kind of stage is told. docs/components.md lists them.
    """

    name: str
    builder: str
    _: dataclasses.KW_ONLY
    tensors: tuple[tf.TensorSpec, ...] = ()
    device: str = ""
    xla: bool = False
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def normalized_builder_name(self) -> str:
        """`builder` without its module path and one trailing "Builder"."""
        return re.sub(r"^.*\.", "", self.builder).removesuffix("Builder")

    @property
    def device_type(self) -> str:
        return tf.DeviceSpec.from_string(self.device).device_type or "CPU"


class Component(abc.ABC):
    """One implementation of a stage. Its constructor takes no arguments and is cheap.

    Example:
        >>> @tf_accum.register
        ... class Doubler(tf_accum.Component):
        ...     def supports(self, spec, normalized_builder_name):
        ...         return normalized_builder_name == "Scale"
        ...     def preferred_to(self, other):
        ...         return False
        ...     def initialize(self, spec, variables, workspace):
        ...         workspace.declare("factor", 2.0)
        ...     def evaluate(self, state, inputs, trace=None):
        ...         return inputs * state.lookup("factor")
    """

    @abc.abstractmethod
    def supports(self, spec: ComponentSpec, normalized_builder_name: str) -> bool:
        """Whether this component does exactly what `spec` asks."""

    @abc.abstractmethod
    def preferred_to(self, other: "Component") -> bool:
        """Whether this component is the better choice when both support a spec."""

    @abc.abstractmethod
    def initialize(
        self, spec: ComponentSpec, variables: VariableStore, workspace: Workspace
    ) -> None:
        """Prepares to evaluate, and declares in `workspace` all state that will change."""

    @abc.abstractmethod
    def evaluate(self, state: Workspace, inputs: Any, trace: dict[str, Any] | None = None) -> Any:
        """Runs one step. It changes `state` and fills `trace`, but leaves `self` as it is."""

    def why_not(self, spec: ComponentSpec, normalized_builder_name: str) -> str:
        """The reason that `supports` was false, for messages."""
        return "it does not support this spec"
