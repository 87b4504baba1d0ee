"""What the built-in components share."""

import abc
from typing import ClassVar

from tf_accum.registry.component import Component, ComponentSpec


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

    def gives_way(self) -> bool:
        """Whether it withdraws if no supporter wins, as when a user's does not know of it."""
        return False

    def preferred_to(self, other: Component) -> bool:
        return type(other).__name__ in self.better_than
