"""The numbers that a graph's unknown sizes stand for in one batch.

A graph that serves all lengths has symbols for sizes. For one batch, a second reading of the same
trace goes through shape inference with that batch's shapes, and the two are matched value by value.
None of the user's Python runs again.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum.compiler.graph import WHILE, Graph, Node, Value, within
from tf_accum.compiler.rules import contents, dims
from tf_accum.compiler.rules.dims import Dim, Symbol
from tf_accum.compiler.rules.inference import infer
from tf_accum.internals import copies

# For a loop whose condition names no number.
_GUESSED_TURNS = 32
_STRING_BYTES = 24


class Extents:
    """For one batch.

    Args:
        graph: A new reading of the trace. Afterwards its dims are this batch's.
        shapes: Those of its first inputs.
        longest_row: Of the batch's ragged, sparse or text parts, if it has any.
        rows: The batch's.

    Attributes:
        is_guessed: Whether some size depends on values, as that of `tf.boolean_mask`'s result does.
    """

    def __init__(
        self, graph: Graph, shapes: Sequence[Any], longest_row: int = 0, rows: int = 1
    ) -> None:
        self.graph, self.is_guessed, self._longest_row = graph, False, longest_row
        self._rows = rows
        self._numbers: dict[Symbol, int] = {}
        for value, shape in zip(graph.inputs, shapes, strict=False):
            value.dims = tuple(shape)
        infer(graph, self._complete)

    def bind(self, other: Graph) -> None:
        """Finds the numbers for the symbols of another reading of the trace."""
        own = {_identity(value): value.dims for value in _values_in(self.graph)}
        for value in _values_in(other):
            found = own.get(_identity(value))
            if found and value.dims and len(found) == len(value.dims):
                for size, number in zip(value.dims, found, strict=True):
                    if symbol := dims.symbol_of(size):
                        self._numbers.setdefault(symbol, self.number(number))

    def assume(self, symbol: Symbol, number: int) -> None:
        self._numbers[symbol] = number

    def number(self, size: Dim) -> int:
        if isinstance(size, int):
            return max(size, 0)
        factors = (max(self._of(symbol, ()), 1) ** power for symbol, power in size.powers)
        return math.ceil(size.coefficient * math.prod(factors))

    def _of(self, symbol: Symbol, seen: tuple[Symbol, ...]) -> int:
        """One that changes in a loop counts as the largest of its parts."""
        if symbol in self._numbers or symbol in seen:
            return self._numbers.get(symbol, 1)
        found = [
            part if isinstance(part, int) else self._of(inner, (*seen, symbol))
            for part in symbol.parts
            for inner in dims.symbols_in(part) or [symbol]
        ]
        return max(found, default=1)

    def shape(self, value: Value) -> list[int]:
        """For a list, that of one item."""
        return list(map(self.number, (value.dims or ())[value.dtype == tf.variant :]))

    def bytes(self, value: Value) -> int:
        """Those of a plain tensor. A list's are those of the tensors that were put into it."""
        if value.dtype in (tf.resource, tf.variant) or value.dims is None:
            return 0
        return math.prod(self.shape(value)) * (value.dtype.size or _STRING_BYTES)

    def turns(self, loop: Node) -> int:
        """The most that a `While` takes: the least number that its condition compares with."""
        condition = loop.bodies[0]
        bounds = [node.inputs[1] for node in condition.nodes if node.kind == "Less"]
        given = dict(zip(condition.inputs, loop.inputs, strict=False))
        found = [self._count(given.get(each, each)) for each in bounds]
        if known := [each for each in found if each is not None]:
            return min(known)
        self.is_guessed = True
        return _GUESSED_TURNS

    def length(self, items: Value) -> int:
        """The most items that a list has. It is 1 for one that a body has been given."""
        node = items.node
        if node is None or node.kind.startswith("Optional"):
            return 1
        if node.kind == "TensorListFromTensor":
            return self.shape(node.inputs[0])[0] if node.inputs[0].dims else 1
        if node.kind in ("TensorListReserve", "TensorListResize"):
            return self._count(node.inputs[1]) or 0
        if node.kind == WHILE:
            return self.length(node.inputs[items.index]) or self.turns(node)
        lists = [each for each in node.inputs if each.dtype == tf.variant]
        return max(map(self.length, lists), default=0)

    def _count(self, scalar: Value) -> int | None:
        if scalar.node and scalar.node.kind == WHILE and scalar.index == 0:
            return self.turns(scalar.node)  # A loop's gradient takes as many as the loop took.
        found = None if scalar.contents is None else scalar.contents.flat[0]
        return None if found is None or found == -1 else self.number(found)

    def _complete(self, node: Node) -> list[Any]:
        """The shapes of a node's outputs, where the rules have left sizes open."""
        found: list[Any] = [None] * len(node.outputs)
        if not (node.bodies or any(each.dtype == tf.variant for each in node.inputs)):
            found = _asked_of_tensorflow(node, list(map(self.shape, node.inputs)))
        return [self._filled(node, *each) for each in zip(node.outputs, found, strict=True)]

    def _filled(self, node: Node, value: Value, found: Any) -> Any:
        if value.dtype in (tf.variant, tf.resource):
            return value.dims
        if value.dims is None and found is None:
            self.is_guessed = True
            return max(map(self.shape, node.inputs), key=math.prod, default=[])
        own = found if value.dims is None else value.dims
        found = found if found is not None and len(found) == len(own) else [None] * len(own)
        return [
            size if _is_settled(size) else self._guess(node, axis) if known is None else known
            for axis, (size, known) in enumerate(zip(own, found, strict=True))
        ]

    def _guess(self, node: Node, axis: int) -> int:
        """A selection is taken to select everything, and padded rows to have the longest's size."""
        if node.kind == "TensorListStack" and axis == 0:
            return self.length(node.inputs[0])
        self.is_guessed = True
        if node.kind == "RaggedTensorToTensor":
            return self._longest_row if axis and self._longest_row else self._rows
        shapes = [self.shape(each) for each in node.inputs]
        if axis == 0 and node.kind.startswith(("Where", "String")):
            elements = max(map(math.prod, shapes), default=1)
            return elements * (self._longest_row if node.inputs[0].dtype == tf.string else 1)
        along = max((shape[axis] for shape in shapes if len(shape) > axis), default=1)
        return max(along, self._longest_row * (axis > 0 or along == 1))


def proven_shapes(node: Node) -> list[Any]:
    """For `infer`: adds the sizes that the op's own shape function finds, and guesses none."""
    shapes = [value.dims for value in node.outputs]
    symbols = (dims.symbol_of(size) for shape in shapes for size in shape or ())
    is_new = None in shapes or any(x and x.value in node.outputs for x in symbols)
    is_plain = not (node.bodies or any(each.dtype == tf.variant for each in node.inputs))
    if not (is_new and is_plain):
        return shapes
    given = [x.dims and dims.static_shape(x.dims) for x in node.inputs]
    return [
        found
        if own is None
        else [a if b is None else b for a, b in zip(own, found or own, strict=True)]
        for own, found in zip(shapes, _asked_of_tensorflow(node, given), strict=True)
    ]


def _is_settled(size: Any) -> bool:
    """A size that changes in a loop has no one number."""
    return isinstance(size, int) or any(symbol.parts for symbol in dims.symbols_in(size))


def _asked_of_tensorflow(node: Node, shapes: list[Any]) -> list[Any]:
    """What the op's own shape function gives."""
    unknown: list[Any] = [None] * len(node.outputs)
    if node.kind != node.op.type:
        return unknown
    with tf.Graph().as_default():
        try:
            outputs = copies.clone(node.op, list(map(_stand_in, node.inputs, shapes))).outputs
        except (ValueError, RuntimeError):  # A guess does not suit it, or it calls a function.
            return unknown
    return [None if each.shape.rank is None else each.shape.as_list() for each in outputs]


def _stand_in(value: Value, shape: list[int]) -> tf.Tensor:
    if value.dtype == tf.resource:
        return copies.placeholder_like(value.tensor)
    if value.dtype.is_integer and contents.is_constant(value.contents):
        return tf.constant(value.contents.astype(np.int64), value.dtype)
    if value.node and value.node.kind == "Const" and not shape:
        return copies.clone(value.node.op, []).outputs[0]
    return tf.compat.v1.placeholder(value.dtype, shape)


def _values_in(graph: Graph) -> Iterator[Value]:
    yield from graph.inputs
    for node in within(graph.nodes):
        yield from node.outputs
        for body in node.bodies:
            yield from body.inputs


def _identity(value: Value) -> Any:
    return value.key, id(value.tensor)
