"""A factor is one of the nested loops that an op amounts to.

A matrix product `c[i, k] = sum(a[i, j] * b[j, k] for j ...)` has three. Along `i`, some rows of `a`
give those rows of `c`; along `k`, likewise for columns of `b`. Along `j`, parts of both give a term
of `c`, and the terms add up. The op can be cut into tiles along any of the three.
"""

import enum
import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tf_accum.compiler.graph import Node, Value
from tf_accum.compiler.rules.contents import Unknown, numbers_in


class Combine(enum.Enum):
    """How the tiles' values make the whole op's, if not by being joined along an axis."""

    SUM = "sum"
    MAX = "maximum"
    MIN = "minimum"
    ALL = "and"
    ANY = "or"
    SAME = "same in each"
    PRIVATE = "private"  # Only the same tile of another op can use it, as with cuDNN's scratch.


# How a tensor is spread over tiles: along an axis, or in one of those ways.
Layout: TypeAlias = int | Combine
REDUCED = frozenset({Combine.SUM, Combine.MAX, Combine.MIN, Combine.ALL, Combine.ANY})


class Factor(NamedTuple):
    """Inputs and outputs go by their places.

    Attributes:
        ins: The layouts of the inputs that are cut. Each tile gets all of any other.
        outs: Those of the outputs. One that is left out must have no user.
        sizes: For each input that spells a shape: the entry that shrinks with the tile.
        is_separable: False for an axis along which each result depends on the others, as in a
            softmax. It cannot be cut, and only shows which axes have one size.
    """

    ins: Mapping[int, Layout]
    outs: Mapping[int, Layout]
    sizes: Mapping[int, int] = types.MappingProxyType({})
    is_separable: bool = True

    @property
    def is_tiled(self) -> bool:
        """False if every tile only repeats the whole op."""
        return bool(self.ins) or any(each != Combine.SAME for each in self.outs.values())


Rule = Callable[[Node], Iterable[Factor]]
RULES: dict[str, Rule] = {}


def rule(names: str | Iterable[str], **options: Any) -> Callable[[Any], Any]:
    """Registers a function that gives the factors of these types of op."""

    def register(fn: Any) -> Any:
        listed = names.split() if isinstance(names, str) else names
        RULES.update(dict.fromkeys(listed, functools.partial(fn, **options)))
        return fn

    return register


def rank_of(value: Value) -> int:
    if value.dims is None:
        raise Unknown
    return len(value.dims)


def axes_in(value: Value, rank: int) -> list[int]:
    """The contents of an input that lists axes."""
    listed = numbers_in(value)
    return [axis % max(rank, 1) for axis in (listed if isinstance(listed, list) else [listed])]


def labelled(
    ins: Sequence[Any],
    outs: Sequence[Any],
    sizes: Mapping[int, Any] = types.MappingProxyType({}),
    *,
    coupled: Any = (),
    combine: Combine = Combine.SUM,
) -> list[Factor]:
    """One factor for each label, as in an einsum: `labelled(["ij", "jk"], ["ik"])`.

    Args:
        ins: For each input, a label for each axis. None and "." are for an axis with no factor.
        outs: Likewise. An output that lacks a label is reduced along it, unless the output is None.
        sizes: Likewise for the entries of the inputs that spell shapes, by their places.
        coupled: The labels that are not separable.
        combine: The kind of reduction.
    """

    def places(terms: Iterable[tuple[int, Any]], label: Any) -> dict[int, int]:
        return {i: list(term).index(label) for i, term in terms if term and label in list(term)}

    terms = [list(term) for term in [*ins, *outs] if term]
    labels = dict.fromkeys(x for term in terms for x in term if x not in (None, "."))
    reduced = {i: combine for i, term in enumerate(outs) if term is not None}
    return [
        Factor(
            places(enumerate(ins), label),
            reduced | places(enumerate(outs), label),
            places(sizes.items(), label),
            label not in list(coupled),
        )
        for label in labels
        if all(term.count(label) < 2 for term in terms)
    ]


def without_broadcasts(node: Node, terms: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """The inputs' labels, less those of the axes of size 1, which every tile needs."""
    return [
        [None if size == 1 else label for label, size in zip(term, value.dims, strict=True)]
        for term, value in zip(terms, node.inputs, strict=False)
    ]
