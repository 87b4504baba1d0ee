"""Sizes that only a run can tell, as products of symbols.

A batch of shape [rows, length, 8] that is reshaped to [-1, 4] has the size `2 * rows * length`.
That is a multiple of `rows` whatever the length, which lets it be cut along with the batch.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, TypeAlias

# Stands for any symbol where tensors are only compared in size.
_TYPICAL_SIZE = 32


@dataclasses.dataclass(eq=False)
class Symbol:
    """An unknown size.

    Attributes:
        value, axis: Where it can be read, if that is outside every loop and branch.
        parts: If it equals one of some other sizes: those.
        is_broadcast: Whether it is the one of its `parts` that is not 1.
        is_maximum: Whether it is the largest of them, as in `take_along_axis`'s own broadcast.
        varies: Whether it may differ between the turns of a loop.
        leader: Another symbol that it has met in some op, and so is expected to equal.
        numbers: The known sizes that it and its followers have met.
        width: Itself, if it is the width of some padded rows that will be trimmed. Or else such a
            width that it has been broadcast with.
        is_of_tile: Whether it counts the rows of a tile, which the loop around it then supplies.
        is_unit: Whether it is 1, or else 0, as on a replica that has no rows.
    """

    value: Any = None
    axis: int = 0
    parts: list["Dim"] = dataclasses.field(default_factory=list)
    is_broadcast: bool = False
    is_maximum: bool = False
    varies: bool = False
    leader: "Symbol | None" = None
    numbers: set[int] = dataclasses.field(default_factory=set)
    width: "Symbol | None" = None
    is_of_tile: bool = False
    is_unit: bool = False

    @property
    def family(self) -> "Symbol":
        """The same for all symbols that are expected to be equal."""
        return self.leader.family if self.leader else self

    @property
    def operands(self) -> list["Dim"]:
        """Its parts, if it can be worked out from them."""
        return self.parts if self.is_broadcast or self.is_maximum else []

    @functools.cached_property
    def dim(self) -> "Product":
        return Product(Fraction(1), frozenset([(self, 1)]))


@dataclasses.dataclass(frozen=True)
class Product:
    """A number times symbols, each with its power."""

    coefficient: Fraction
    powers: frozenset[tuple[Symbol, int]]


Dim: TypeAlias = int | Product


def times(*factors: Dim) -> Dim:
    if all(isinstance(each, int) for each in factors):
        return math.prod(factors)  # type: ignore[arg-type]
    return _product((each, 1) for each in factors)


def over(dividend: Dim, divisor: Dim) -> Dim | None:
    """None if the divisor is 0. The result may not be a whole number."""
    return None if divisor == 0 else _product([(dividend, 1), (divisor, -1)])


def _product(factors: Iterable[tuple[Dim, int]]) -> Dim:
    coefficient, powers = Fraction(1), Counter[Symbol]()
    for dim, exponent in factors:
        coefficient *= Fraction(dim if isinstance(dim, int) else dim.coefficient) ** exponent
        for symbol, power in () if isinstance(dim, int) else dim.powers:
            powers[symbol] += power * exponent
    left = frozenset(each for each in powers.items() if each[1] and coefficient)
    return Product(coefficient, left) if left or coefficient.denominator > 1 else int(coefficient)


def is_whole(dim: Dim | None) -> bool:
    """Whether it is a whole number for any values of its symbols."""
    if not isinstance(dim, Product):
        return dim is not None
    return dim.coefficient.denominator == 1 and all(power > 0 for _, power in dim.powers)


def static_shape(shape: Iterable[Dim]) -> list[int | None]:
    """As TensorFlow writes it, with None for each size that only a run can tell."""
    return [size if isinstance(size, int) else None for size in shape]


def symbols_in(dim: Dim | None) -> list[Symbol]:
    return [symbol for symbol, _ in dim.powers] if isinstance(dim, Product) else []


def symbol_of(dim: Dim | None) -> Symbol | None:
    """The symbol that it is, if it is no more than that."""
    symbols = symbols_in(dim)
    return symbols[0] if len(symbols) == 1 and dim == symbols[0].dim else None


def unless_empty(dim: Dim) -> Dim:
    """What it is in a tensor that has any elements."""
    if isinstance(dim, int):
        return dim
    return _product([(dim, 1), *((x.dim, -power) for x, power in dim.powers if x.is_unit)])


def follows_from_inputs(dim: Dim | None) -> bool:
    """Whether it can be worked out from the shapes of the graph's inputs."""

    def is_known(symbol: Symbol) -> bool:
        if symbol.operands:
            return all(map(follows_from_inputs, symbol.operands))
        return symbol.is_of_tile or (symbol.value is not None and symbol.value.node is None)

    return is_whole(dim) and all(map(is_known, symbols_in(dim)))


def _first_axes(dim: Dim) -> list[Symbol]:
    """The symbols in it that may count rows."""
    found = []
    for symbol in symbols_in(dim):
        found += _first_axes(symbol.parts[0]) if symbol.parts else [symbol] * (symbol.axis == 0)
    return found


def may_count_rows(dim: Dim) -> bool:
    """For a size that only a run can tell."""
    return follows_from_inputs(dim) and bool(_first_axes(dim))


def meet(first: Dim, second: Dim) -> None:
    """Notes that an op pairs two axes, so that their numbers of rows are expected to be equal.

    That is no proof, because one of them may be broadcast. See `multiple_of`.
    """
    own, others = _first_axes(first), _first_axes(second)
    if len(own) == len(others) == 1 and (leader := own[0].family) is not others[0].family:
        leader.numbers |= others[0].family.numbers
        others[0].family.leader = leader
    for dim, number, axes in ((first, second, own), (second, first, others)):
        if isinstance(number, int) and symbol_of(dim) and len(axes) == 1:
            axes[0].family.numbers.add(number)


def maximum(first: Dim, second: Dim) -> Dim | None:
    """None for a number and a symbol."""
    if isinstance(first, int) and isinstance(second, int):
        return max(first, second)
    if first == second or isinstance(first, int) or isinstance(second, int):
        return first if first == second else None
    meet(first, second)
    varies = any(each.varies for each in symbols_in(first) + symbols_in(second))
    return Symbol(parts=[first, second], is_maximum=True, varies=varies).dim


def meet_width(first: Dim, second: Dim) -> Symbol | None:
    """For two sizes that are broadcast: the first, if it is a width. No width of 1 is trimmed."""
    own, other = symbol_of(first), symbol_of(second)
    if own is None or own.width is not own:
        return None
    if other and not follows_from_inputs(second):
        other.width = other.width or own
    return own


def width_of(dim: Dim | None) -> Symbol | None:
    """The width that it is, unless it is 1."""
    return symbol.width if (symbol := symbol_of(dim)) else None


def has_width(dim: Dim | None) -> bool:
    """Whether a width is known to be among its factors."""
    return any(x.width or any(map(has_width, x.operands)) for x in symbols_in(dim))


def are_expected_equal(first: Dim | None, second: Dim | None) -> bool:
    if first is None or second is None or first == second:
        return first is not None and first == second
    own, others = _first_axes(first), _first_axes(second)
    if isinstance(first, int) or isinstance(second, int):
        number, dim = (first, second) if isinstance(first, int) else (second, first)
        axes = own + others
        return len(axes) == 1 and _is_one_axis(dim) and number in axes[0].family.numbers
    is_plain = len(own) == len(others) == 1 and _is_one_axis(first) and _is_one_axis(second)
    return is_plain and own[0].family is others[0].family


def _is_one_axis(dim: Dim) -> bool:
    symbol = symbol_of(dim)
    return symbol is not None and all(map(_is_one_axis, symbol.operands))


def multiple_of(dim: Dim | None, unit: Dim, seen: tuple[Symbol, ...] = ()) -> set[Dim] | None:
    """Shows that `dim` is a multiple of `unit`, or returns None.

    Returns:
        The sizes that must equal `unit` for that to hold. They are checked when the graph runs.
    """
    if dim is None or is_whole(over(dim, unit)):
        return None if dim is None else set()
    for symbol in symbols_in(dim):
        rest = over(dim, symbol.dim)
        if rest is None or symbol in symbols_in(rest):
            continue
        if symbol in seen and is_whole(rest):  # A loop's size that is a multiple, and stays one.
            return set()
        if symbol.parts and symbol not in seen:
            found = [multiple_of(times(rest, x), unit, (*seen, symbol)) for x in symbol.parts]
            if None not in found:
                return set().union(*filter(None, found))
        elif symbol.value is not None and is_whole(rest) and are_expected_equal(symbol.dim, unit):
            return {symbol.dim}
    if not is_whole(dim):
        return None
    number = dim if isinstance(dim, int) else dim.coefficient
    if own := symbol_of(unit):
        fitting = [n for n in own.family.numbers if n > 1 and number % n == 0]
        return {min(fitting)} if fitting else None
    return None


def estimate(dim: Dim) -> float:
    if isinstance(dim, int):
        return dim
    return float(dim.coefficient) * _TYPICAL_SIZE ** sum(power for _, power in dim.powers)
