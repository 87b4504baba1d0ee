"""The compiler's own form of a traced graph, which it is free to rewrite."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler.effects import Effect

# The kinds of node that are no TensorFlow op.
MARKER = "Marker"  # Calls Python when it is emitted: an optimizer, or an exchange between replicas.
SIZES = "Sizes"  # A small integer tensor that follows from the shapes of the inputs.
SUM_TO = "SumTo"  # Sums its first input down to the shape in its second: a broadcast's gradient.
# The two halves of a variance over rows. `rules.variance` has them.
MOMENTS, VARIANCE = "Moments", "Variance"
AFTER = "After"  # Gives its first input once its second has been computed.
SAVED = "Saved"  # An activation where the backward pass takes it up. It may wait there packed.
SHRUNK = "Shrunk"  # A shape that only a run can tell, with one entry cut to a tile of rows.
# The first hands a tensor to the shelf, and gives a receipt. The second takes that, and fetches it.
SHELVE, UNSHELVE = "Shelve", "Unshelve"
# The first gives a mask's bits and its shape. The second takes those, and gives the mask.
PACK_BITS, UNPACK_BITS = "PackBits", "UnpackBits"
RESAMPLE = "Resample"  # Resizes or shifts along one axis. `rules.resampling` has it.
# The gradient of a max pooling, which pools its first input again. TensorFlow's own op takes the
# earlier maxima, and would miss them in an input that has been recomputed and rounded otherwise.
MAX_POOL_GRADIENT = "MaxPoolGradient"
SWEEP = "Sweep"  # A loop over the tiles of an image. Its payload is a `SweepPlan`.
# A sweep can leave a tensor on the shelf in pieces, and gives a *receipt* for it. The first of
# these does that to a whole tensor, and the second makes one of a receipt.
STORE, LOAD = "Store", "Load"
# Those that run other graphs.
CALL, IF, CASE, WHILE, ROW_WISE = "Call", "If", "Case", "While", "RowWise"
# In elements.
_SMALL_CONSTANT = 64


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """A tensor. A list of tensors counts as one tensor with an axis more, in front.

    Attributes:
        tensor: The one that it was traced as.
        shape: What TensorFlow knew of its shape.
        node: That which computes it, as its output number `index`. None for a graph's input.
        dims: Its shape as `rules.dims` has it. None for an unknown rank, or a list with no items.
        contents: For a small integer tensor, or a list of them: an array of such sizes, in which
            None is a number that only a run can tell.
        users: Each node that takes it, with the place of that input.
        key: Names it among all that a trace computes, through the calls that lead to it.
        own_dtype: For one that a rewrite has added, if it is not that of `tensor`.
    """

    tensor: tf.Tensor
    shape: tf.TensorShape
    node: Any = None
    index: int = 0
    dims: Any = None
    contents: Any = None
    users: list[tuple["Node", int]] = dataclasses.field(default_factory=list)
    key: Any = None
    own_dtype: tf.DType | None = None

    @property
    def dtype(self) -> tf.DType:
        return self.own_dtype or self.tensor.dtype

    def __repr__(self) -> str:
        return self.tensor.name.removesuffix(":0")


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An op.

    Attributes:
        kind: The op's type, or one of the kinds above.
        op: The one that it was traced as, which has its attributes and its device.
        owner: What messages call the code that made it, such as "layer 'dense'".
        after: The nodes whose effects must come first.
        bodies: The graphs that it runs. A loop's are its condition and its body.
        payload: What a node of the compiler's own kinds needs beside its inputs.
        place: Its position in the graph.
        key: As for a value.
        origin: For a copy that works on a tile of rows, and needs more for that than smaller
            inputs: a `schedule.tiling.Origin`.
        needs_xla: Whether it comes from a function that XLA was to compile.
    """

    kind: str
    op: tf.Operation
    inputs: list[Value]
    owner: str = ""
    effect: Effect = Effect.NONE
    outputs: list[Value] = dataclasses.field(default_factory=list)
    after: list["Node"] = dataclasses.field(default_factory=list)
    bodies: list["Graph"] = dataclasses.field(default_factory=list)
    payload: Any = None
    place: int = 0
    key: Any = None
    origin: Any = None
    needs_xla: bool = False

    def copy(self, inputs: Iterable[Value], after: Iterable["Node"] = ()) -> "Node":
        """The same op on other inputs, with outputs of its own."""
        twin = copy.copy(self)
        twin.inputs, twin.after = list(inputs), list(after)
        twin.outputs = list(map(copy.copy, self.outputs))
        for value in twin.outputs:
            value.node, value.users = twin, []
        return twin

    def attr(self, name: str, default: Any = None) -> Any:
        try:
            return self.op.get_attr(name)
        except ValueError:
            return default

    @property
    def arguments(self) -> list[Value]:
        """The inputs that its bodies take. A branch's first input only chooses the body."""
        return self.inputs[self.kind in (IF, CASE) :]

    @property
    def carried(self) -> list[int]:
        """The places of the values that a loop changes from turn to turn."""
        body = self.bodies[-1]
        return [i for i, result in enumerate(body.outputs) if result is not body.inputs[i]]

    def __repr__(self) -> str:
        return f"{self.op.name} ({self.kind})"


@dataclasses.dataclass(eq=False)
class Graph:
    """Each of its nodes comes after those that it depends on."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def prune(self) -> None:
        """Drops the nodes that lead to no output and no effect, and brings `users` up to date."""
        ends = [*(value.node for value in self.outputs), *filter(has_effect, self.nodes)]
        needed = ancestors(ends, self.nodes)
        self.nodes = [node for node in self.nodes if node in needed]
        for value in self.inputs:
            value.users = []
        for place, node in enumerate(self.nodes):
            node.place, node.after = place, [each for each in node.after if each in needed]
            for value in node.outputs:
                value.users = []
            for i, value in enumerate(node.inputs):
                value.users.append((node, i))

    def copy(self) -> "Graph":
        """One that can be rewritten by itself. The bodies of its nodes are shared."""
        twins: dict[Any, Any] = {x: dataclasses.replace(x, users=[]) for x in self.inputs}
        for node in self.nodes:
            twins[node] = node.copy([twins[x] for x in node.inputs], [twins[x] for x in node.after])
            twins.update(zip(node.outputs, twins[node].outputs, strict=True))
        graph = Graph(*([twins[x] for x in own] for own in (self.inputs, self.nodes, self.outputs)))
        graph.prune()
        return graph

    def drop_effects(self, nodes: Iterable[Node]) -> None:
        """Keeps those nodes only if their outputs are needed."""
        for node in nodes:
            if not any(value.users or value in self.outputs for value in node.outputs):
                node.effect = Effect.NONE
        self.prune()

    def replace(self, replacements: dict[Value, Value]) -> None:
        """Has each user of a key take its value."""

        def latest(value: Value) -> Value:
            while value in replacements:
                value = replacements[value]
            return value

        for node in self.nodes:
            node.inputs = list(map(latest, node.inputs))
        self.outputs = list(map(latest, self.outputs))


def receipt_for(value: Value, node: Node | None = None, index: int = 0) -> Value:
    """The number by which the shelf knows its pieces."""
    return Value(value.tensor, tf.TensorShape([]), node, index, (), own_dtype=tf.int64)


def is_on_demand(node: Node | None) -> bool:
    """Whether it is made wherever it is used, so that TensorFlow can fold it."""
    if node is None or node.kind != "Const":
        return node is not None and node.kind == SIZES
    return node.outputs[0].shape.num_elements() <= _SMALL_CONSTANT


def has_effect(node: Node) -> bool:
    """Whether it must run though nothing uses its outputs."""
    return node.effect > Effect.READS and (node.effect != Effect.DRAWS or bool(node.bodies))


def ancestors(ends: Iterable[Node], among: Sequence[Node]) -> set[Node]:
    """The ends and all that they depend on, as far as those are `among` some ordered nodes."""
    found = set(ends)
    for node in reversed(among):
        if node in found:
            found.update(value.node for value in node.inputs)
    return found.intersection(among)


def within(nodes: Sequence[Node]) -> Iterator[Node]:
    """The nodes, and those in their bodies at any depth."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from within(body.nodes)
