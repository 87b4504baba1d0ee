"""A window whose component is chosen when it is known where it will run."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs
from tf_accum.registry import Component, ComponentSpec, Registry, VariableStore, Workspace
from tf_accum.registry.declared import DeclaredState
from tf_accum.windows import stored
from tf_accum.windows.accumulate import NativeAccumulator, PortableAccumulator
from tf_accum.windows.portable import PortableWindow
from tf_accum.windows.window import (
    Added,
    Counters,
    Kind,
    MicroBatch,
    Stored,
    Taken,
    Window,
    kinds_of,
    widest,
)


class LazyWindow(Window):
    """Only the first micro-batch, or the first trace, shows whether XLA is in use.

    Until then the choice is provisional, and the contents move if it changes. Restoring, saving
    and counting need no choice at all, so a model that is loaded to predict needs no op library.

    Attributes:
        seen: The widest kind that each tensor has had. A graph's take has these forms.
        traced: Whether any graph uses this window.
    """

    def __init__(
        self,
        spec: ComponentSpec,
        registry: Registry,
        force: str | None,
        declared: DeclaredState | None = None,
        replica: int = 0,
    ) -> None:
        if force is not None:
            registry.create(force)
        self._declared, self._replica = declared, replica
        self.spec, self._registry, self._force = spec, registry, force
        self.seen = [Kind.NONE] * len(spec.tensors)
        self._last_kinds: list[int] = []
        self._lock = threading.RLock()
        self._component: Component | None = None
        self._workspace = Workspace()
        # The contents, until there is a component.
        self._held: stored.Contents | None = None
        self._settled = False
        self.traced = False
        self._closed = False

    @classmethod
    def native_in_graph(cls, spec: ComponentSpec) -> "LazyWindow":
        """A native window that the current graph makes each time it runs, wherever it runs."""
        lazy = cls(spec, Registry(), None)
        lazy._component, lazy._settled = NativeAccumulator(), True
        lazy._component.initialize(spec, VariableStore(), lazy._workspace)
        return lazy

    @property
    def started(self) -> bool:
        return self._component is not None

    @property
    def component(self) -> Component:
        self.workspace()
        assert self._component is not None
        return self._component

    def explain(self) -> str:
        return self._registry.explain(self.spec, force=self._force)

    def workspace(self, *, settle: bool = False) -> Workspace:
        """The chosen component's state. A graph holds on to it, so tracing settles the choice."""
        eager = tf.executing_eagerly()
        if self._settled and eager:
            return self._workspace
        xla = graphs.under_xla()
        with self._lock:
            spec = dataclasses.replace(self.spec, xla=xla)
            if self._component is None or (not self._settled and (settle or not eager)):
                with tf.init_scope():
                    self._choose(spec)
            elif xla and not self._component.supports(spec, spec.normalized_builder_name):
                raise RuntimeError(
                    f"The window of {spec.name!r} began in {type(self._component).__name__}, "
                    'which cannot run under XLA. Pass component="PortableAccumulator" where it is '
                    "made, or turn jit_compile off. Nothing was accumulated."
                )
            self._settled |= settle or not eager
            self.traced |= not eager
        return self._workspace

    def _choose(self, spec: ComponentSpec) -> None:
        name = self._registry.select(spec, force=self._force)
        if type(self._component).__name__ != name:
            held = self._workspace.lookup("window").export() if self.started else {}
            if self._held is not None:
                held = stored.encode(self._held, spec.tensors)
            store = VariableStore({f"window/{field}": value for field, value in held.items()})
            component, workspace = self._registry.create(name), Workspace()
            component.initialize(spec, store, workspace)
            if self._declared is not None:
                self._declared.adopt(f"{name}-{self._replica}", workspace)
            if self._closed:
                workspace.lookup("window").close()
            self._component, self._workspace, self._held = component, workspace, None
        self.spec = spec

    def _without_component(self) -> stored.Contents | None:
        """The contents, if the choice can wait. A user's component may have state to restore."""
        # Read first: another thread may make the choice meanwhile.
        held, spec, registry = self._held, self.spec, self._registry
        if self.started or not tf.executing_eagerly() or PortableAccumulator().objection(spec):
            return None
        if spec.options.get("shapes_are_prefixes"):  # The contents may be of a higher rank.
            return None
        others = set(registry.names()) - {NativeAccumulator.__name__, PortableAccumulator.__name__}
        if any(registry.create(n).supports(spec, spec.normalized_builder_name) for n in others):
            return None
        return held or stored.Contents([None] * len(spec.tensors))

    def window(self, *, settle: bool = False) -> Any:
        return self.workspace(settle=settle).lookup("window")

    def reset(self) -> None:
        """Drops what the window holds."""
        window, specs = self.window(), self.spec.tensors

        def drop() -> None:
            if isinstance(window, PortableWindow):
                window.clear()  # Loading calls Python, which XLA cannot.
            else:
                window.load(stored.encode(stored.Contents([None] * len(specs)), specs))

        tf.cond(window.counters().count > 0, drop, lambda: None)

    def note_kinds(self, kinds: list[int]) -> None:
        if kinds != self._last_kinds:
            with self._lock:
                self.seen = list(map(widest, self.seen, kinds))
                self._last_kinds = kinds

    def add(self, batch: MicroBatch, trace: dict[str, Any] | None = None) -> Added:
        workspace = self.workspace(settle=True)
        assert self._component is not None
        added = self._component.evaluate(workspace, batch, trace)
        self.note_kinds(kinds_of(batch.grads))
        return added

    def take(self, kinds: Sequence[Kind] | None, num_required: Any, timeout: Any) -> Taken:
        # The contents cannot move while a take waits for them.
        return self.window(settle=num_required is not None).take(kinds, num_required, timeout)

    def counters(self) -> Counters:
        if (held := self._without_component()) is None:
            return self.window().counters()
        return Counters(*(tf.constant(vars(held)[n], stored.FIELDS[n]) for n in Counters._fields))

    def set_global_step(self, step: Any) -> tf.Operation | None:
        return self.window().set_global_step(step)

    def close(self) -> tf.Operation | None:
        self._closed = True
        return self.window().close()

    def export(self) -> Stored:
        held = self._without_component()
        return stored.encode(held, self.spec.tensors) if held else self.window().export()

    def load(self, fields: Stored) -> tf.Operation | None:
        with self._lock:
            if waits := self._without_component():
                self._held = stored.decode(fields, self.spec.tensors)
        done = None if waits else self.window().load(fields)
        if tf.executing_eagerly():
            self.note_kinds([int(kind) for kind in tf.convert_to_tensor(fields["kinds"]).numpy()])
        return done
