"""Registers components by name, and selects among them."""

import inspect
from typing import TypeVar

import tensorflow as tf

from tf_accum.registry.builtin import Builtin
from tf_accum.registry.component import Component, ComponentSpec

C = TypeVar("C", bound=type[Component])


class Registry:
    """A set of component classes. `Registry()` is empty; `default_registry` has the built-in ones.

    Example:
        >>> registry = tf_accum.Registry()
        >>> registry.register(Doubler)
        >>> registry.select(tf_accum.ComponentSpec(name="first", builder="ScaleBuilder"))
        'Doubler'
    """

    def __init__(self) -> None:
        self._classes: dict[str, type[Component]] = {}

    def register(self, cls: C) -> C:
        """Adds a class under its own name, and returns it, so that this can decorate it."""
        if not (isinstance(cls, type) and issubclass(cls, Component)):
            raise TypeError(f"Only a subclass of Component can be registered, not {cls!r}.")
        if inspect.isabstract(cls):
            missing = ", ".join(sorted(cls.__abstractmethods__))
            raise TypeError(f"{cls.__name__} cannot be registered until it defines {missing}.")
        if known := self._classes.get(cls.__name__):
            raise ValueError(
                f"A component named {cls.__name__} is already registered, from "
                f"{known.__module__}. Rename one of them."
            )
        self._classes[cls.__name__] = cls
        return cls

    def names(self) -> list[str]:
        return sorted(self._classes)

    def copy(self) -> "Registry":
        """Returns a registry with the same components, to add to without changing this one."""
        other = Registry()
        other._classes = dict(self._classes)
        return other

    def create(self, name: str) -> Component:
        """Returns a new instance, or raises `tf.errors.NotFoundError`."""
        if name not in self._classes:
            known = ", ".join(self.names()) or "none"
            message = f"No component is named {name!r}. Registered: {known}."
            raise tf.errors.NotFoundError(None, None, message)
        return self._classes[name]()

    def select(self, spec: ComponentSpec, *, force: str | None = None) -> str:
        """Returns the name of the supporter of `spec` that is preferred to every other.

        If there is none, it looks again without the built-in ones that give way.

        Args:
            spec: The stage to implement.
            force: Consider only the component of this name.

        Raises:
            tf.errors.NotFoundError: None supports it.
            tf.errors.FailedPreconditionError: No supporter is preferred to all the rest.
        """
        supporters, objections = self._survey(spec, self.names() if force is None else [force])
        if not supporters:
            reasons = "".join(f"\n  {name}: {why}" for name, why in objections.items())
            raise tf.errors.NotFoundError(
                None,
                None,
                f"No component supports {spec.name!r} (builder {spec.builder!r}).{reasons}",
            )
        staying = {
            name: component
            for name, component in supporters.items()
            if not (isinstance(component, Builtin) and component.gives_way())
        }
        claims = _claims(supporters)
        if winner := _winner(claims) or _winner(_claims(staying)):
            return winner
        stands = "".join(
            f"\n  {name} claims preference over {', '.join(sorted(beaten)) or 'none'}"
            for name, beaten in claims.items()
        )
        raise tf.errors.FailedPreconditionError(
            None,
            None,
            f"Several components support {spec.name!r}, and no one is preferred to all the "
            f"others. Mend their `preferred_to`, or choose with `component=`.{stands}",
        )

    def explain(self, spec: ComponentSpec, *, force: str | None = None) -> str:
        """Says which component `select` gives, and why it passes over each of the others."""
        chosen = self.select(spec, force=force)
        supporters, reasons = self._survey(spec, [n for n in self.names() if n != chosen])
        passed_over = f"{chosen} is preferred" if force is None else f"{chosen} was asked for"
        reasons |= dict.fromkeys(supporters, passed_over)
        lines = [f"  not {name}: {reasons[name]}" for name in sorted(reasons)]
        return "\n".join([f"{spec.name}: {chosen}", *lines])

    def _survey(
        self, spec: ComponentSpec, names: list[str]
    ) -> tuple[dict[str, Component], dict[str, str]]:
        builder = spec.normalized_builder_name
        supporters, objections = {}, {}
        for name in names:
            component = self.create(name)
            if component.supports(spec, builder):
                supporters[name] = component
            else:
                objections[name] = component.why_not(spec, builder)
        return supporters, objections


def _claims(supporters: dict[str, Component]) -> dict[str, set[str]]:
    """The others to which each says that it is preferred."""
    return {
        name: {
            other
            for other in supporters
            if other != name and component.preferred_to(supporters[other])
        }
        for name, component in supporters.items()
    }


def _winner(claims: dict[str, set[str]]) -> str | None:
    for name, beaten in claims.items():
        if len(beaten) == len(claims) - 1 and not any(name in c for c in claims.values()):
            return name
    return None


default_registry = Registry()
register = default_registry.register
