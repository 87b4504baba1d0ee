"""Runs saved-tensor hooks on a tile: packs an activation once it is made, and unpacks it late.

The payload of a `Saved` node is a *packer*. Given the activation, that returns an object with the
packed `tensors`, whose `unpack` makes the activation from those again.
"""

from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler.emit.ops import Scope, shaped
from tf_accum.compiler.emit.ordering import wait
from tf_accum.compiler.graph import SAVED, Node, Value
from tf_accum.compiler.schedule.costs import is_costly


class SavingScope(Scope):
    """What comes from outside the loop is alive anyway, and is not packed."""

    def run(self, nodes: Sequence[Node], wanted: Collection[Value] | None = None) -> None:
        made = {value for node in nodes for value in node.outputs}
        self._saved = {
            node
            for node in nodes
            if node.kind == SAVED and node.inputs[0] in made and self.tiling.flows(node, 0)
        }
        self._packed: dict[tuple[Value, Any], Any] = {}
        # What the next costly op waits for, and what the next unpacking does.
        self._packing: list[tf.Tensor] = []
        self._results: list[tf.Tensor] = []
        self._is_backward = self._has_just_unpacked = False
        super().run(nodes, wanted)

    def _inputs_of(self, node: Node) -> list[Value]:
        return [] if node in self._saved else node.inputs

    def _run(self, node: Node) -> None:
        if node in self._saved:
            self._unpack(node)
        elif is_costly(node):
            self._run_costly(node)
        else:
            super()._run(node)
        for value in node.outputs:
            for packer in dict.fromkeys(x.payload for x, _ in value.users if x in self._saved):
                self._packed[value, packer] = packed = packer(self.tensors[value])
                self._packing += packed.tensors

    def _run_costly(self, node: Node) -> None:
        own = (x for x in node.inputs if x in self.tensors and x.dtype.is_floating)
        if self._packing and (value := next(own, None)):
            (self.tensors[value],), _ = wait([self.tensors[value]], self._packing)
            self._packing = []
        super()._run(node)
        if self._has_just_unpacked or not self._is_backward:
            self._results, self._has_just_unpacked = [], False
        outputs = (x for x in node.outputs if x.users and x.dtype.is_floating)
        self._results += [self.tensors[value] for value in outputs]

    def _unpack(self, node: Node) -> None:
        (value,), packed = node.outputs, self._packed[node.inputs[0], node.payload]
        tensors, results = wait(packed.tensors, self._results)
        with tf.control_dependencies(results):
            tensor = packed.unpack(tensors)
        self.tensors[value] = shaped(tensor, value, self.tiling.layout_of(value), self.tile)
        self._is_backward = self._has_just_unpacked = True
