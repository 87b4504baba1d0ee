"""Whether a step may run on each batch of a window by itself, and with what weight.

It may if every gradient is `S / D + R`. There `S` is a sum over rows, `D` a total that is the same
for all gradients, and `R` a constant, such as a regulariser's. The mean of the batches' gradients,
weighted by `D`, is then the joined batch's. With no `D`, it is their sum, with `R` counted once.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from tf_accum.compiler.additive.analysis import OTHER_DIVISOR, Analysis, source_of
from tf_accum.compiler.additive.forms import Count, Form, Kind, Scale, sum_of
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.effects import Effect
from tf_accum.compiler.graph import MARKER, Graph, Node, Value, ancestors, within
from tf_accum.compiler.schedule.mixing import is_initializer
from tf_accum.compiler.trace.owners import STEP

MOVES_STATE = "keeps state that moves with each batch"
_LOSS = "the loss"


@dataclasses.dataclass(frozen=True)
class Proof:
    """It holds if there are no causes of either kind. Otherwise the rest is a guess.

    Attributes:
        causes: What would differ from the joined batch, whatever the weights.
        causes_of_weight: Why `D` is no weight for a window.
        divisor: The factors of `D`. There are none if the gradients are sums, or `D` is unknown.
        is_mean: Whether there is a `D`.
        mask: If there is none: a mask whose tokens the sums are over, if any.
        sums: The tensors that are zeros in `R`, by the places of the gradients that have an `R`.
        pairs_rows: Whether some op needs several rows at once.
        runs_model: Whether `D` takes some of the model's own work, and not only the batch.
    """

    causes: Sequence[Cause]
    causes_of_weight: Sequence[Cause] = ()
    divisor: Sequence[Count] = ()
    is_mean: bool = False
    mask: Value | None = None
    sums: Mapping[int, Sequence[Value]] = dataclasses.field(default_factory=dict)
    pairs_rows: bool = False
    runs_model: bool = False

    @property
    def may_be_negative(self) -> bool:
        totals = (each.source for each in self.divisor if isinstance(each.source, Value))
        return any(source_of(each).dtype != tf.bool for each in totals)


def prove(graph: Graph, parts: int, update: Node, grads: Mapping[int, Sequence[Value]]) -> Proof:
    """For a simplified graph of any number of rows, whose first `parts` inputs are the batch.

    Args:
        update: The marker of its call of the optimizer.
        grads: By their places: a dense gradient, or the values and ids of each lookup in turn.
    """
    wanted = ancestors((value.node for own in grads.values() for value in own), graph.nodes)
    analysis = Analysis(graph, parts)
    analysis.run(nodes := [node for node in graph.nodes if node in wanted])
    causes = [*_effects(graph, nodes, update), *analysis.causes]
    forms = {i: _of_gradient([analysis.forms[x] for x in own]) for i, own in grads.items()}
    if None in forms.values():
        causes.append(Cause(STEP, "has a gradient that is no sum over rows"))
    total, is_alike = sum_of([Form(Kind.SUM, is_zero=True), *filter(None, forms.values())])
    of_weight = [each for each in causes if each.reason == OTHER_DIVISOR]
    of_weight += [Cause("a part of the loss", OTHER_DIVISOR, True)] * (not is_alike)
    counts = total.scale.inverse(is_safe=True).counts
    if effect := max((_effect_behind(graph, each.source) for each in counts), default=Effect.NONE):
        # If it only reads weights, a window that must stream can compute it a second time.
        is_unknown = effect > Effect.CHECKS
        of_weight.append(Cause(_LOSS, "divides by a number that the model computes", is_unknown))
        counts = () if is_unknown else counts
    sums = {
        i: list(_sums_in(own[0], analysis.forms))
        for i, own in grads.items()
        if (form := forms[i]) and not form.is_zero and (form.has_constant or form.kind != Kind.SUM)
    }
    is_unknown = any(len(grads[i]) > 1 or None in own for i, own in sums.items())
    if is_unknown and not total.scale:
        of_weight.append(Cause(_LOSS, "has a term that cannot be told from its sums"))
    masks = [each for each in total.masks if not _effect_behind(graph, each)]
    return Proof(
        [each for each in dict.fromkeys(causes) if each.reason != OTHER_DIVISOR],
        list(dict.fromkeys([*of_weight, *_against(total)])),
        counts,
        bool(total.scale),
        max(masks, key=lambda each: each.node.place if each.node else -1, default=None),
        {} if is_unknown else sums,  # type: ignore[arg-type]
        analysis.pairs_rows,
        bool(counts and effect),
    )


def _of_gradient(given: list[Form]) -> Form | None:
    """A table's gradient is the sum of its slices."""
    terms = []
    for values, ids in zip(given[::2], given[1::2] or [Form()], strict=True):
        is_by_row = values.kind == ids.kind == Kind.ROWS
        if not is_by_row and (values.kind == Kind.ROWS or ids.kind != Kind.CONSTANT):
            return None
        terms.append(values._replace(kind=Kind.SUM, axis=None) if is_by_row else values)
    form, is_alike = sum_of(terms)
    return form if is_alike else form._replace(scale=form.scale * form.scale)


def _against(total: Form) -> Iterator[Cause]:
    """For the divisor that all gradients have."""
    if not total.scale:
        return
    if [power for _, power in total.scale.powers] != [-1]:
        yield Cause(_LOSS, "is neither a sum nor a mean", True)
    for key, _ in total.scale.powers:
        if isinstance(key, Value) and key.dtype != tf.bool:
            yield Cause(_LOSS, "divides by weights, which may add up to 0 or less in a batch", True)
        elif isinstance(key, Value) and key not in total.masks:
            yield Cause(_LOSS, "divides by a count that may be 0 in a batch which has a loss", True)


def _effect_behind(graph: Graph, source: object) -> Effect:
    """There is none if it follows from the batch alone."""
    nodes = ancestors([source.node], graph.nodes) if isinstance(source, Value) else ()
    return max((node.effect for node in nodes), default=Effect.NONE)


def _sums_in(value: Value, forms: Mapping[Value, Form]) -> Iterator[Value | None]:
    """The plain sums that lead to it. None stands for one that cannot be replaced by zeros."""
    form = forms[value]
    if form.has_constant and not value.node.bodies:
        for each in value.node.inputs:
            yield from _sums_in(each, forms)
    elif form.kind != Kind.CONSTANT or form.scale != Scale():
        is_plain = form.kind == Kind.SUM and not form.has_constant
        yield value if is_plain and value.shape.is_fully_defined() else None


def _effects(graph: Graph, wanted: Sequence[Node], update: Node) -> Iterator[Cause]:
    """What would happen for each batch, and not once. `wanted` lead to the gradients."""
    drawing = [x for x in within(wanted) if x.effect == Effect.DRAWS or _is_draw(x)]
    yield from (Cause(node.owner, "draws random numbers") for node in drawing if not node.bodies)
    written = set[Value]()
    for node in (each for each in graph.nodes if not is_initializer(each)):
        writers = [each for each in within([node]) if each is not update and _writes(each)]
        written.update(node.inputs if writers else ())
        for each in (each for each in writers if not is_of_metric(each)):
            is_seed = drawing and not any(value.dtype.is_floating for value in each.inputs)
            yield Cause(each.owner, MOVES_STATE, not is_seed)
    for node in wanted:
        if any(value.dtype == tf.resource and value in written for value in node.inputs):
            yield Cause(node.owner, "uses state that moves with each batch")
        if node.effect == Effect.CALLS_OUT:
            yield Cause(node.owner, "calls Python")


def is_of_metric(node: Node) -> bool:
    return node.owner.startswith("the metric")


def _is_draw(node: Node) -> bool:
    return node.kind.startswith("Stateless") and "GetKey" not in node.kind


def _writes(node: Node) -> bool:
    """A summary does not count."""
    if node.kind == MARKER:
        return node.payload.uses_variables
    return (
        not node.bodies
        and node.effect in (Effect.SCATTERS, Effect.ASSIGNS)
        and "Summary" not in node.kind
    )
