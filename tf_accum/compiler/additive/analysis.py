"""Finds the form of every tensor in a graph that was traced for any number of rows.

Where a tensor has none of the forms, it notes the cause and goes on with a guess. So the loss's
divisor is found even behind a BatchNormalization.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum.compiler.additive import linear
from tf_accum.compiler.additive.forms import Count, Form, Kind, Scale, simplest, sum_of
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.graph import CALL, ROW_WISE, WHILE, Graph, Node, Value
from tf_accum.compiler.rules import dims, partial_sums
from tf_accum.compiler.rules.contents import MEASURING_OPS
from tf_accum.compiler.rules.dims import Dim, Symbol
from tf_accum.compiler.rules.factor import Combine, Factor
from tf_accum.compiler.rules.table import factors_of
from tf_accum.compiler.schedule.mixing import COMPARES_ROWS

OTHER_DIVISOR = "is divided by another number than the rest of the loss"
_SUMS, _COUNTS = "sums over rows", "depends on the number of rows"
_VIEWS = frozenset({"Cast", "ExpandDims", "Reshape", "Squeeze"})
_EMPTY = frozenset({"EmptyTensorList", "FakeParam", "OptionalNone", "TensorListReserve"})
_MOST_ROUNDS = 16


class Analysis:
    """For a graph that has been through `infer`, whose first `parts` inputs are the batch.

    Attributes:
        causes: In the order of their ops.
        pairs_rows: Whether one of them is an op that needs several rows at once.
    """

    def __init__(self, graph: Graph, parts: int) -> None:
        self.forms = dict.fromkeys(graph.inputs, Form())
        self.causes: list[Cause] = []
        self.pairs_rows = False
        self._symbols: set[Symbol] = set()
        for part in (each for each in graph.inputs[:parts] if each.dims):
            self._symbols.update(dims.symbols_in(part.dims[0]))
            self._settle(part, Form(Kind.ROWS, 0))

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            given = [self.forms[value] for value in node.inputs]
            for value, form in zip(node.outputs, self._apply(node, given), strict=True):
                self._settle(value, form)

    def _settle(self, value: Value, form: Form) -> None:
        if value.dtype.is_integer and value.contents is not None:
            sizes = np.ravel(value.contents).tolist()
            if None not in sizes:
                form = Form(Kind.SIZE if any(map(self._rows_in, sizes)) else Kind.CONSTANT)
        if form.kind == Kind.ROWS and value.dims and form.axis is not None:
            size = value.dims[form.axis]
            if isinstance(size, int) and value.node:
                self._fail(value.node, "needs a fixed number of rows")
            elif not self._rows_in(size):
                self._symbols.update(dims.symbols_in(size))
            if value.dtype == tf.bool:
                form = form._replace(masks=form.masks | {source_of(value)})
        self.forms[value] = form

    def _rows_in(self, size: Dim | None) -> list[Symbol]:
        """The numbers of rows that are factors of it, each as often as its power says."""
        found: list[Symbol] = []
        for symbol, power in size.powers if isinstance(size, dims.Product) else ():
            inner = next(filter(None, map(self._rows_in, self._parts_of(symbol))), [])
            found += ([symbol] if symbol in self._symbols else inner) * abs(power)
        return found

    @staticmethod
    def _parts_of(symbol: Symbol) -> list[Dim]:
        """A size that a loop changes may be among its own parts."""
        return symbol.operands or symbol.parts[:1]

    def _fail(self, node: Node, reason: str, *, is_certain: bool = True) -> None:
        self.causes.append(Cause(node.owner, reason, is_certain))

    def _apply(self, node: Node, given: list[Form]) -> list[Form]:
        count = len(node.outputs)
        if node.kind in MEASURING_OPS or node.kind == "TensorListElementShape":
            return [Form(Kind.SIZE if given[0].kind in (Kind.ROWS, Kind.SIZE) else Kind.CONSTANT)]
        if node.kind in _EMPTY:
            return [Form(is_zero=True)]
        if node.kind == "TensorListLength":
            return [Form()]
        if node.kind == "ZerosLike":
            return [Form(given[0].kind, given[0].axis, is_zero=True)]
        if node.bodies:
            return self._function(node, given)
        if node.kind == ROW_WISE:
            return self._declared(node, given)
        if node.kind == "Cast" and given[0].kind == Kind.SIZE and node.outputs[0].dtype.is_floating:
            return [Form(scale=self._of_size(node, node.inputs[0].contents))]
        if node.kind in linear.DIVISIONS:
            given = [given[0], self._inverse(node, given[1])]
        form = self._scaled(node, given)
        if any(each.kind in (Kind.ROWS, Kind.SIZE) for each in given):
            return self._along_rows(node, given, form)
        is_zero = node.kind != "Fill" and not node.inputs and partial_sums.is_zero(node.outputs[0])
        return [form._replace(is_zero=form.is_zero or is_zero)] * count

    # The scale.

    def _scaled(self, node: Node, given: list[Form]) -> Form:
        """What the node makes of its inputs, apart from their rows."""
        places, terms = list(linear.factors_of(node)), linear.terms_of(node)
        places += [1] * (node.kind in linear.DIVISIONS)
        if node.kind == "Cast" and not node.outputs[0].dtype.is_floating and not given[0].is_plain:
            terms = ()
        others = [x for i, x in enumerate(given) if i not in (*places, *terms)]
        sums = [each for each in given if each.kind == Kind.SUM]
        if sums and any(each.kind in (Kind.ROWS, Kind.SIZE) for each in given):
            self._fail(node, _SUMS)
        elif not all(each.is_plain or each.is_zero for each in others):
            self._fail(
                node, f"is not linear in a sum over rows, or in its divisor ({node.op.type})"
            )
        if terms:
            form, is_alike = sum_of([given[place] for place in terms])
            if not is_alike:
                self._fail(node, OTHER_DIVISOR)
            is_masking = node.kind in linear.SELECTIONS and given[2].is_zero
            return form._replace(masks=form.masks | given[0].masks) if is_masking else form
        factors = [given[place] for place in places]
        has_constant = any(each.has_constant for each in factors)
        if len(sums) > 1 or (has_constant and any(x.scale for x in factors if x not in sums)):
            self._fail(node, _SUMS)
        return Form(
            Kind.SUM if sums and factors else Kind.CONSTANT,
            scale=functools.reduce(operator.mul, (each.scale for each in factors), Scale()),
            has_constant=has_constant,
            is_zero=any(each.is_zero for each in factors),
            masks=frozenset().union(*(each.masks for each in factors)),
        )

    def _inverse(self, node: Node, divisor: Form) -> Form:
        """The form of 1 over a division's second input."""
        scale, is_safe = divisor.scale, node.kind == "DivNoNan"
        if divisor.kind == Kind.SUM:
            total = node.inputs[1]
            while total.node.kind in _VIEWS:
                total = total.node.inputs[0]
            if total.node.kind not in ("Mean", "Sum") or total.dims != () or divisor.has_constant:
                self._fail(node, _SUMS)
                return Form()
            terms, divisor = total.node.inputs[0], Form()
            count = Count(terms, place=total.node.place)
            scale *= Scale(frozenset({(source_of(terms), 1)}), (count,))
        if not is_safe:
            # Keras's own means count elements. A loss that takes a mean by itself counts rows.
            scale = Scale(scale.powers, tuple(map(self._by_rows, scale.counts)))
        return Form(divisor.kind, divisor.axis, scale.inverse(is_safe=is_safe))

    def _by_rows(self, count: Count) -> Count:
        if isinstance(count.source, Value):
            return count
        return count._replace(source=dims.times(*(x.dim for x in self._rows_in(count.source))))

    def _of_size(self, node: Node, contents: Any) -> Scale:
        size: Any = contents.item() if contents is not None and contents.size == 1 else None
        size = size and dims.unless_empty(size)
        if not dims.follows_from_inputs(size) or len(rows := self._rows_in(size)) > 1:
            self._fail(node, _COUNTS)
            return Scale()
        return Scale(frozenset((x.family, 1) for x in rows), (Count(size, place=node.place),))

    # The rows.

    def _along_rows(self, node: Node, given: list[Form], form: Form) -> list[Form]:
        axes = {i: each.axis for i, each in enumerate(given) if each.kind == Kind.ROWS}
        is_bookkeeping = all(x.dtype.is_integer or x.dtype == tf.variant for x in node.outputs)
        factors = [x for x in factors_of(node) if self._runs_along(node, given, x)]
        if not axes and is_bookkeeping and node.kind != "Range" and not factors:
            return [Form(Kind.SIZE)] * len(node.outputs)
        if factor := next((each for each in factors if each.is_separable), None):
            return [self._result(node, value, factor, form) for value in node.outputs]
        self.pairs_rows |= bool(axes)
        if not axes:
            self._fail(node, _COUNTS)
        elif any(x.ins.get(i) == axis for x in factors_of(node) for i, axis in axes.items()):
            self._fail(node, COMPARES_ROWS)
        else:
            unknown = f"uses {node.op.type} in a way that is not known to keep rows apart"
            self._fail(node, unknown, is_certain=False)
        scale = form.scale or simplest(each.scale for each in given if each.scale)
        return [self._guess(value, scale) for value in node.outputs]

    def _runs_along(self, node: Node, given: list[Form], factor: Factor) -> bool:
        """Whether the factor is that of the rows, in each input that has any and in no other."""
        for place, (value, form) in enumerate(zip(node.inputs, given, strict=True)):
            axis = factor.ins.get(place)
            if form.kind == Kind.ROWS and axis != form.axis:
                return False
            if form.kind == Kind.SIZE and not self._spells_rows(node, place, factor):
                return False
            is_cut = form.kind != Kind.ROWS and isinstance(axis, int) and value.dims
            if is_cut and not form.is_zero and isinstance(value.dims[axis], int):
                return False
        return True

    def _spells_rows(self, node: Node, place: int, factor: Factor) -> bool:
        if place not in factor.sizes:
            return False
        if (contents := node.inputs[place].contents) is None:
            return bool(factor.ins)
        sizes = np.ravel(contents).tolist()
        return {i for i, size in enumerate(sizes) if self._rows_in(size)} <= {factor.sizes[place]}

    def _result(self, node: Node, value: Value, factor: Factor, form: Form) -> Form:
        layout = factor.outs.get(value.index)
        if isinstance(layout, int):
            return form._replace(kind=Kind.ROWS, axis=layout)
        if layout == Combine.SUM:
            scale = form.scale
            if node.kind == "Mean":
                size = np.array(node.inputs[0].dims[factor.ins[0]])
                scale *= self._of_size(node, size).inverse(is_safe=False)
            return form._replace(kind=Kind.SUM, axis=None, scale=scale)
        if layout == Combine.SAME:
            return form._replace(kind=Kind.CONSTANT, axis=None)
        if layout != Combine.PRIVATE and value.users:
            self._fail(node, "reduces the rows to one")
        return Form()

    def _guess(self, value: Value, scale: Scale) -> Form:
        axis = next((i for i, size in enumerate(value.dims or ()) if self._rows_in(size)), None)
        return Form(Kind.CONSTANT if axis is None else Kind.ROWS, axis, scale)

    # The ops that run other graphs.

    def _declared(self, node: Node, given: list[Form]) -> list[Form]:
        """Such an op takes a scaled input only if it is a gradient, which is linear in those."""
        rows, results, _ = node.payload
        is_as_declared = all(x.kind == Kind.ROWS and x.axis == 0 for x in given[:rows])
        if not is_as_declared or any(each.kind != Kind.CONSTANT for each in given[rows:]):
            self._fail(node, COMPARES_ROWS, is_certain=False)
        form, is_alike = sum_of([each for each in given if each.scale] or [Form()])
        if not is_alike:
            self._fail(node, OTHER_DIVISOR)
        of_rows, summed = form._replace(kind=Kind.ROWS, axis=0), form._replace(axis=None)
        return [
            of_rows if i < results else summed._replace(kind=Kind.SUM)
            for i in range(len(node.outputs))
        ]

    def _function(self, node: Node, given: list[Form]) -> list[Form]:
        if node.kind == WHILE:
            results = self._loop(node, given)
            choice = self._enter(node.bodies[0], results)[0]
        else:
            choice, given = (Form(), given) if node.kind == CALL else (given[0], given[1:])
            options = zip(*(self._enter(body, given) for body in node.bodies), strict=True)
            results = [self._either(node, each) for each in options]
        if choice.kind != Kind.CONSTANT or choice.scale:
            self._fail(node, "takes a branch or a turn that depends on the whole batch")
        return results

    def _loop(self, node: Node, given: list[Form]) -> list[Form]:
        known = len(self.causes)
        for _ in range(_MOST_ROUNDS):
            del self.causes[known:]
            pairs = zip(given, self._enter(node.bodies[1], given), strict=True)
            if given == (given := [self._either(node, each) for each in pairs]):
                return given
        self._fail(node, "has a loop that is not known to keep rows apart", is_certain=False)
        return given

    def _enter(self, body: Graph, given: Sequence[Form]) -> list[Form]:
        for value, form in zip(body.inputs, given, strict=True):
            self._settle(value, form)
        self.run(body.nodes)
        return [self.forms[value] for value in body.outputs]

    def _either(self, node: Node, options: Sequence[Form]) -> Form:
        if len(set(options)) == 1:
            return options[0]
        form, is_alike = sum_of(options)
        kinds = {each.kind for each in options if not each.is_zero} - {Kind.CONSTANT}
        if not is_alike or len(kinds) > 1 or len({each.axis for each in options} - {None}) > 1:
            self._fail(node, "has a loop or a branch that mixes rows", is_certain=False)
        return form


def source_of(value: Value) -> Value:
    """The mask that it is a cast or a view of. If there is none, the tensor that it is one of."""
    mask = None
    while True:
        mask = value if value.dtype == tf.bool else mask
        if not (value.node and value.node.kind in _VIEWS):
            return mask or value
        value = value.node.inputs[0]
