"""Holds the variables that a step may write, as they were, so that the step can be undone.

Reading a variable copies nothing. A later write then goes to a new buffer, so a variable costs
memory only if it is written. The update's variables are as a rule too large for that. So the update
waits for the rest of the step, and a step can be undone until its update begins.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler.effects import UNKEPT, Effect, effect_of
from tf_accum.internals import copies, graphs, handles

UPDATE = "tf_accum_update"
_READ = tf.raw_ops.ReadVariableOp
_HARMLESS = "Summary", "Mutex"


class Journal:
    """For one of a model's steps.

    Attributes:
        obstacle: Why the step cannot be undone at all, if it cannot.
    """

    def __init__(self, device: str) -> None:
        """XLA can count the updates only on the `device` that it compiles for."""
        self.obstacle: str | None = None
        # The bytes of each variable, by a reference to its handle.
        self._early: dict[Any, int] = {}
        self._late: dict[Any, int] = {}
        self._values: dict[Any, tf.Tensor] = {}
        self._dtypes: dict[int, Any] = {}
        self._room: float | None = None
        self._is_whole = self._has_late = True
        with tf.init_scope(), tf.device(device):
            self._updates = graphs.local_variable(0, tf.int64)
        self._early[self._updates.handle.ref()] = 0

    @contextlib.contextmanager
    def keeping(self, room: float) -> Iterator[None]:
        """Around a step. Nothing past `room` is kept."""
        self._room = room
        try:
            self._keep()
            yield
        finally:
            self._values, self._room = {}, None

    @property
    def handles(self) -> list[tf.Tensor]:
        """Those whose values are kept for the step in progress."""
        return [key.deref() for key in self._values]

    def go_back_to(self, values: Sequence[tf.Tensor]) -> None:
        """For a graph that runs many steps: what `handles` held before the latest of them."""
        self._values = dict(zip(self._values, values, strict=True))

    def note(self, early: Iterable[tf.Tensor], late: Iterable[tf.Tensor] = ()) -> None:
        """Adds the handles that are written before the update, and by it, ahead of their writes."""
        for known, more in ((self._early, early), (self._late, late)):
            known.update({x.ref(): handles.variable_bytes(x) for x in more if x.ref() not in known})
        with tf.init_scope():
            self._keep()

    def note_new(self, made: Iterable[tf.Tensor]) -> None:
        """Keeps, for this run alone, variables that an eager step has just made."""
        with tf.init_scope():
            self._values |= {x.ref(): copies.read(x) for x in made if x.ref() not in self._early}

    def note_graph(self, weights: Sequence[tf.Tensor]) -> None:
        """Adds what the step that has just been traced writes.

        If it uses any of `weights` after its update, it may still fail then, so the update's
        variables are kept too.
        """
        early, late, looked, updates = list[tf.Tensor](), list[tf.Tensor](), [], []
        watched = {each.ref() for each in weights}
        for handle, uses in handles.uses_in(graphs.outermost_function_graph()):
            if handle is self._updates.handle:
                continue
            uses = [use for use in uses if UNKEPT not in use.name]
            before = [use for use in uses if UPDATE not in use.name]
            writes = [use for use in uses if effect_of(use.op) > Effect.READS]
            updates += [use.turn for use in writes if UPDATE in use.name]
            looked += [use.turn for use in before if handle.ref() in watched]
            own = [use.op.type for use in writes if UPDATE not in use.name]
            if copies.variable_dtype(handle):
                (early if own else late).extend([handle] * bool(writes))
            elif own := [kind for kind in own if not any(word in kind for word in _HARMLESS)]:
                self.obstacle = f"it runs {own[0]}, whose effect cannot be undone"
        looks_back = updates and looked and max(looked) > min(updates)
        self.note(early, late if looks_back else ())

    def mark_update(self) -> tf.Operation | None:
        """The op after which weights may move."""
        return self._updates.assign_add(1, read_value=False)

    def why_not_undone(self) -> str | None:
        if self.obstacle:
            return self.obstacle
        if not self._is_whole:
            return "it writes too many variables to keep a copy of"
        has_begun = self._updates != self._values[self._updates.handle.ref()]
        if has_begun and not (self._late and self._has_late):
            return "its update had begun, and so some weights may have moved"
        return None

    def undo(self) -> None:
        for key, value in self._values.items():
            with tf.device(key.deref().device):
                copies.assign(key.deref(), value)

    def _keep(self) -> None:
        if self._room is None:
            return
        both = self._early | self._late
        self._has_late = sum(both.values()) <= self._room
        self._is_whole = self._has_late or sum(self._early.values()) <= self._room
        for key in both if self._has_late else self._early if self._is_whole else ():
            if key not in self._values:
                # One that a trace has only just made gets its value from that trace's first run.
                with contextlib.suppress(tf.errors.FailedPreconditionError):
                    self._values[key] = self._read(key.deref())

    def _read(self, handle: tf.Tensor) -> tf.Tensor:
        if id(handle) not in self._dtypes:
            self._dtypes[id(handle)] = copies.variable_dtype(handle)
        return _READ(resource=handle, dtype=self._dtypes[id(handle)])
