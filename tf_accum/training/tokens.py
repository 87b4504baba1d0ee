"""Fills a window by its tokens, where its weight counts the padding too."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.distribute.placement import Placement
from tf_accum.internals import graphs
from tf_accum.registry import Workspace
from tf_accum.registry.declared import DeclaredState


class Tokens:
    """The weight must stay what the loss divides by, so this count is stored beside the window."""

    def __init__(self, placement: Placement, declared: DeclaredState) -> None:
        self._placement, self._declared = placement, declared
        self._arriving: dict[int, tf.Tensor] = {}
        self._held: tf.Variable | None = None

    @contextlib.contextmanager
    def arriving(self, count: tf.Tensor | None) -> Iterator[None]:
        """In a replica: what it adds to the window meanwhile has that many, if they are counted."""
        replica = replicas.local_index()
        if count is not None:
            self._arriving[replica] = count
        try:
            yield
        finally:
            self._arriving.pop(replica, None)

    def add(self) -> Any:
        """Before the window's own add: returns those that it will then hold, or None."""
        if not self._arriving:
            return None
        if self._held is None:
            with tf.init_scope(), tf.device(self._placement.windows[0].spec.device):
                workspace = Workspace()
                self._held = workspace.declare("held", graphs.local_variable(0, tf.int64))
                self._declared.adopt("Tokens", workspace)
        new = self._placement.total([count for _, count in sorted(self._arriving.items())])
        # So whatever empties the window need not know of this count.
        is_begun = self._placement.stored.counters().count > 0
        total = new + tf.where(is_begun, self._held, 0)
        self._held.assign(total)
        return total
