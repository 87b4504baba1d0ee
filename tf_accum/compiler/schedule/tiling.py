"""Which ops work on tiles, and along which of their factors."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from tf_accum.compiler.graph import Node, Value
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.dims import Dim
from tf_accum.compiler.rules.factor import Combine, Factor, Layout


@dataclasses.dataclass(eq=False)
class Axis:
    """What a loop runs along, such as the rows of a batch.

    Each tensor that is cut along it has some multiple of `length` there. A tile takes the same
    share of each: with 8 rows of 5 tokens, rows 2 and 3 go with tokens 10 to 19.

    Attributes:
        source: The tensor whose first axis has that length, unless the inputs' shapes give it.
        is_of_batch: Whether a part of the batch has that length.
        size: For an axis within a row: the most units in a tile. The emitter is told that of rows.
        multiples: For such an axis: the sizes that must be so many times its length. If one is not,
            there is one tile.
        homes: For those sizes that the inputs' shapes do not give: a tensor, and its axis.
    """

    length: Dim
    source: Value | None = None
    is_of_batch: bool = False
    size: int = 0
    multiples: dict[Dim, int] = dataclasses.field(default_factory=dict)
    homes: dict[Dim, tuple[Value, int]] = dataclasses.field(default_factory=dict)

    @property
    def start(self) -> int:
        """The place of the last node that must have run before the length is known."""
        return self.source.node.place if self.source else -1


class Cut(NamedTuple):
    """How one node runs.

    Attributes:
        guards: The sizes that must equal the axis's length. If one does not, there is one tile.
        bodies: For each of the node's graphs, how that runs.
    """

    axis: Axis
    factor: Factor
    guards: frozenset[Dim] = frozenset()
    bodies: Sequence["Tiling"] = ()


class Origin(NamedTuple):
    """The node that a copy within a nest stands for, and how that is cut along the rows.

    Attributes:
        share: The part of all rows that a tile has.
    """

    node: Node
    cut: Cut
    share: float


class Spread(NamedTuple):
    """How a tensor lies over the tiles of an axis."""

    axis: Axis
    layout: Layout


@dataclasses.dataclass
class Tiling:
    """That of one graph. A node that has no cut runs whole."""

    cuts: dict[Node, Cut] = dataclasses.field(default_factory=dict)
    spreads: dict[Value, Spread] = dataclasses.field(default_factory=dict)

    def add(self, node: Node, cut: Cut) -> None:
        self.cuts[node] = cut
        for place, layout in cut.factor.outs.items():
            self.spreads[node.outputs[place]] = Spread(cut.axis, layout)

    def remove(self, node: Node) -> None:
        for place in self.cuts.pop(node).factor.outs:
            del self.spreads[node.outputs[place]]

    def layout_of(self, value: Value) -> Layout | None:
        return self.spreads[value].layout if value in self.spreads else None

    def flows(self, node: Node, place: int) -> bool:
        """Whether each tile of the node needs only the same tile of that input."""
        cut, spread = self.cuts.get(node), self.spreads.get(node.inputs[place])
        if cut is None or spread is None or cut.axis is not spread.axis:
            return False
        return spread.layout in (Combine.SAME, cut.factor.ins.get(place))

    def flowing_into(self, node: Node) -> list[Value]:
        return [value for place, value in enumerate(node.inputs) if self.flows(node, place)]

    def taken_by(
        self, nodes: Sequence[Node], fetched: Sequence[Value] = ()
    ) -> list[tuple[Value, Layout | None]]:
        """What a loop's nodes take from outside, each with the layout that they want."""
        made = {*fetched, *(value for node in nodes for value in node.outputs)}
        return [
            (value, self.cuts[node].factor.ins.get(place) if node in self.cuts else None)
            for node in nodes
            for place, value in enumerate(node.inputs)
            if value not in made or (value in self.spreads and not self.flows(node, place))
        ]

    def guards_of(self, axis: Axis) -> list[Dim]:
        found = (each for cut in self.cuts.values() if cut.axis is axis for each in cut.guards)
        return list(dict.fromkeys(found))

    def measured_by(self, axis: Axis) -> list[Value]:
        """The tensors whose shapes a loop along it needs before it can begin."""
        symbols = [symbol for guard in self.guards_of(axis) for symbol in dims.symbols_in(guard)]
        return [each for each in [axis.source, *(x.value for x in symbols)] if each and each.node]
