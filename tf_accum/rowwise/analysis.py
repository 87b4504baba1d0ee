"""Sorts a graph's ops into those that can take some rows at a time, and those that need all.

It is a proof, and no trial: an op is row-wise only if a rule, or a declaration, says so for any
data. Whatever else has a first axis of unknown length counts as new rows from there on.
"""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler.causes import Cause
from tf_accum.compiler.effects import Effect, effect_of
from tf_accum.frameworks import kinds
from tf_accum.gradients import is_differentiable
from tf_accum.internals import copies, graphs
from tf_accum.rowwise import draws, exchanges, rules, sizes
from tf_accum.rowwise.marks import Count, Mixes, NotShown, Pooling, Pools, Rows, Sums
from tf_accum.rowwise.site import Site
from tf_accum.rowwise.trace import Span, Trace

_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_BRANCHES = frozenset({"Case", "If", "StatelessCase", "StatelessIf"})
_LINEAR_OPS = frozenset(
    [
        "AddN",
        "AddV2",
        "BatchMatMulV2",
        "Cast",
        "Einsum",
        "Identity",
        "MatMul",
        "Mul",
        "MulNoNan",
        "Neg",
        "Reshape",
        "SelectV2",
        "Sub",
        "Transpose",
        "ZerosLike",
    ]
)
_PRODUCTS = frozenset({"BatchMatMulV2", "Einsum", "MatMul", "Mul", "MulNoNan"})


class Role(enum.Enum):
    ROWS = "It can run on any of the rows."
    WHOLE = "It runs once for the batch."
    FREE = "It has no rows and no weights, and runs wherever its result is needed."


class _Distrusted(Exception):
    """A trusted span does what no micro-batch can do by itself."""


@dataclasses.dataclass
class Step:
    """What is known of one op.

    Attributes:
        span: The innermost one that it is in.
        region: The outermost trusted one.
        after: The earlier steps that use a resource of its own, and must stay earlier.
        cause: Why its micro-batches would not add up to the batch.
        pooling: How they would, if it is a sum over rows.
    """

    op: tf.Operation
    effect: Effect
    span: Span | None
    region: Span | None
    after: list["Step"]
    role: Role = Role.FREE
    cause: Cause | None = None
    pooling: Pooling | None = None


class Analysis:
    """Tensors and ops go by their names.

    Attributes:
        steps: For each op, in the order that they were made.
        rows: For each tensor that has any.
        sizes: The values of small integer tensors, as in `sizes`.
        roots: The tensors on whose first axis each `Count` depends.
        draws: For each op of `draws.OPS`, whether it has numbers for each row.
        opaque: A cause for which the ops cannot be run apart from their graph, if there is one.
    """

    def __init__(self, ops: Sequence[tf.Operation], spans: Sequence[Span] = ()) -> None:
        self._ops, self._spans = ops, spans
        self._used = {each.name for op in ops for each in op.inputs}
        self.steps: dict[str, Step] = {}
        self.rows: dict[str, Rows] = {}
        self.sizes: dict[str, Any] = {}
        self.roots: dict[str, tf.Tensor] = {}
        self.draws: dict[str, bool] = {}
        self.opaque: Cause | None = None
        self._leaders: dict[str, str] = {}
        # Tensors that come from variables or from outside; that come from rows which were a guess;
        # and, for those that come from the rows within a region, that region.
        self._weighty: set[str] = set()
        self._guessed: set[str] = set()
        self._homes: dict[str, Span] = {}
        self._users: dict[str, list[Step]] = {}
        self._lengths: dict[Span, Count] = {}

    @classmethod
    def of(cls, trace: Trace, exposed: Sequence[tf.Tensor]) -> "Analysis":
        """`exposed` are used after the graph."""
        while True:
            analysis = cls(trace.ops, trace.spans)
            analysis._guessed.update(each.name for each in trace.components)
            analysis._weighty.update(each.name for each in trace.graph.inputs)
            analysis._weighty.update(each.name for each in trace.graph.internal_captures)
            for tensor in trace.inputs:
                analysis._add_root(tensor)
            # All parts are cut alike, so their lengths can be compared, as in take_along_axis.
            parts = [name for name in analysis.roots if name not in analysis._guessed]
            analysis.rows.update((name, analysis.rows[parts[0]]) for name in parts)
            try:
                analysis._run()
                analysis._check_contained(exposed, None)
            except _Distrusted as error:
                error.args[0].is_trusted = False
            else:
                return analysis

    def family(self, root: str) -> str:
        """The same for all roots whose rows meet one for one."""
        while root in self._leaders:
            root = self._leaders[root]
        return root

    def counts_of(self, tensors: Iterable[tf.Tensor]) -> list[Count]:
        found = []
        for tensor in tensors:
            rows = self.rows.get(tensor.name)
            found += [rows.length] if rows else sizes.counts_in(self.sizes.get(tensor.name))
        return found

    def axis_of(self, tensor: tf.Tensor) -> int | None:
        rows = self.rows.get(tensor.name)
        return rows.axis if rows else None

    def is_static(self, tensor: tf.Tensor) -> bool:
        return sizes.is_static(self.sizes.get(tensor.name))

    def needed_by(self, targets: Iterable[tf.Operation]) -> list[Step]:
        """Their steps, and those that they take values from, in order."""
        seen, pending = set(), list(targets)
        while pending:
            if (op := pending.pop()).name not in seen and op.name in self.steps:
                seen.add(op.name)
                pending += [each.op for each in op.inputs if not self.is_static(each)]
        return [step for name, step in self.steps.items() if name in seen]

    def results(self, tensors: Iterable[tf.Tensor]) -> list[Step]:
        """The steps behind `tensors`, and behind any effect of a span that is more than a check."""
        effects = [step.op for step in self.steps.values() if step.span and _writes(step)]
        return self.needed_by([*effects, *(each.op for each in tensors)])

    def _add_root(self, tensor: tf.Tensor) -> None:
        if tensor.shape.rank and tensor.shape[0] is None and tensor.dtype != tf.variant:
            self.roots[tensor.name] = tensor
            self.rows[tensor.name] = Rows(0, Count(tensor.name))

    def _run(self) -> None:
        waiting, running = list(self._spans)[::-1], []
        for place, op in enumerate(self._ops):
            while waiting and waiting[-1].start <= place:
                running.append(waiting.pop())
            running = [span for span in running if place < span.stop]
            region = next((span for span in running if span.is_trusted), None)
            effect = effect_of(op)
            step = Step(op, effect, running[-1] if running else None, region, [])
            self.steps[op.name] = step
            self._order(step)
            self._check_contained(op.inputs, region)
            self._classify(step)
            self._spread(step)

    def _order(self, step: Step) -> None:
        for handle in step.op.inputs if step.effect else ():
            if handle.dtype == tf.resource:
                users = self._users.setdefault(handle.name, [])
                step.after += [each for each in users if _writes(each) or _writes(step)]
                users.append(step)

    def _check_contained(self, tensors: Iterable[tf.Tensor], region: Span | None) -> None:
        for tensor in tensors:
            rows, home = self.rows.get(tensor.name), self._homes.get(tensor.name)
            if rows and rows.axis is None and home is not region:
                raise _Distrusted(home)
            if rows and rows.axis and region and home is not region:
                raise _Distrusted(region)

    def _classify(self, step: Step) -> None:
        op = step.op
        counts = self.counts_of(op.inputs)
        if exchanges.exchange_of(op):
            self._whole(step, NotShown())
            return
        if self._follow_sizes(step):
            return
        if not counts:
            self._without_rows(step)
            return
        try:
            found = self._follow_rows(step)
        except NotShown as problem:
            if step.region is None or step.effect >= Effect.DRAWS:
                self._whole(step, problem)
                return
            found = [Rows(None, counts[0])] * len(op.outputs)
        step.role = Role.ROWS
        self._join(counts)
        for output, rows in zip(op.outputs, found, strict=True):
            if rows is not None:
                self.rows[output.name] = self._vouched(step, output, rows)
        if op.type in draws.OPS:
            self.draws[op.name] = not op.outputs[0].shape.is_fully_defined()

    def _join(self, counts: Sequence[Count]) -> None:
        for count in counts[1:]:
            if (other := self.family(count.root)) != (own := self.family(counts[0].root)):
                self._leaders[other] = own

    def _vouched(self, step: Step, output: tf.Tensor, rows: Rows) -> Rows:
        """What a trusted span returns has the rows that it was given."""
        region, shape = step.region, output.shape
        if region is None:
            return rows
        length = self._lengths.setdefault(region, self.counts_of(step.op.inputs)[0])
        is_returned = rows.axis is None and any(output is each for each in region.outputs)
        if is_returned and (shape.rank is None or (shape.rank and shape[0] is None)):
            return Rows(0, length)
        return rows

    def _follow_sizes(self, step: Step) -> bool:
        op = step.op
        blanks = [sizes.unknown(output) for output in op.outputs]
        if not blanks or any(blank is None for blank in blanks):
            return False
        marks = [self.rows.get(each.name) for each in op.inputs]
        try:
            if op.type in sizes.MEASURING_OPS:
                found = [sizes.measured(op.type, *x) for x in zip(op.inputs, marks, strict=True)]
            else:
                found = sizes.evaluate(op, [self.sizes.get(each.name) for each in op.inputs])
        except NotShown:
            if not self.counts_of(op.inputs):
                self.sizes.update((x.name, b) for x, b in zip(op.outputs, blanks, strict=True))
            return False
        self.sizes.update((x.name, value) for x, value in zip(op.outputs, found, strict=True))
        if any(rows and x.name not in self.roots for x, rows in zip(op.inputs, marks, strict=True)):
            step.role = Role.ROWS
        return True

    def _follow_rows(self, step: Step) -> list[Rows | None]:
        op = step.op
        marks = [self.rows.get(each.name) for each in op.inputs]
        if copies.has_custom_gradient(op):
            self._check_gradient(step)
        if op.type in _CALLS or op.type in _BRANCHES:
            if _writes(step):
                raise NotShown
            found = self._follow_functions(op)
        else:
            found = rules.follow(Site(op, marks, [self.sizes.get(each.name) for each in op.inputs]))
        if not any(found) or any(
            rows is None and output.name in self._used
            for output, rows in zip(op.outputs, found, strict=True)
        ):
            raise NotShown
        return found

    def _follow_functions(self, op: tf.Operation) -> list[Rows | None]:
        skipped = int(op.type in _BRANCHES)
        if self.counts_of(op.inputs[:skipped]):
            raise NotShown
        results = []
        for graph in copies.inner_graphs(op):
            inner = Analysis(graph.get_operations())
            for given, own in zip(op.inputs[skipped:], graph.inputs, strict=True):
                if given.name in self.rows:
                    inner.rows[own.name] = self.rows[given.name]
                elif given.name in self.sizes:
                    inner.sizes[own.name] = self.sizes[given.name]
            inner._run()
            outputs = graph.outputs[: len(op.outputs)]  # A gradient adds more.
            for step in inner.needed_by(each.op for each in outputs):
                if step.cause or step.op.type in draws.OPS:
                    raise Mixes if step.cause and step.cause.is_certain else NotShown
            results.append([inner.rows.get(each.name) for each in outputs])
        if any(each != results[0] for each in results):
            raise NotShown
        return results[0]

    def _without_rows(self, step: Step) -> None:
        op, effect = step.op, step.effect
        is_weighty = any(each.name in self._weighty for each in op.inputs)
        is_float = any(each.dtype.is_floating or each.dtype.is_complex for each in op.outputs)
        # A lookup gives a slice of gradient for each id, which micro-batches would repeat.
        is_inside = op.type != "GatherV2" and any(x.name in self._homes for x in op.inputs)
        if effect or (is_weighty and is_float and not (step.region and is_inside)):
            step.role = Role.WHOLE
        if op.type in draws.OPS:
            self.draws[op.name] = False
        if copies.has_custom_gradient(op):
            step.cause = self._cause(step, "has a custom gradient for its weights")
        elif effect > Effect.CHECKS and not is_counter(op):
            step.cause = self._cause(step, *_describe(step, NotShown(), has_rows=False))
        self._check_copyable(step)

    def _whole(self, step: Step, problem: NotShown) -> None:
        op = step.op
        has_rows = any(each.name in self.rows for each in op.inputs)
        deed, is_certain = _describe(step, problem, has_rows=has_rows)
        is_guess = any(each.name in self._guessed for each in op.inputs)
        step.role, step.cause = Role.WHOLE, self._cause(step, deed, is_certain and not is_guess)
        self._check_copyable(step)
        if isinstance(problem, Sums):
            step.pooling = problem.pooling
            self._join(self.counts_of(op.inputs))
        for output in op.outputs:
            self._guessed.add(output.name)
            if not isinstance(problem, Pools):
                self._add_root(output)
            if (blank := sizes.unknown(output)) is not None:
                self.sizes[output.name] = blank

    def _check_copyable(self, step: Step) -> None:
        """The gradient of a branch or loop runs it again, which must not repeat its effects."""
        has_gradient = any(map(is_differentiable, step.op.outputs))
        if step.effect > Effect.CHECKS and has_gradient and copies.inner_graphs(step.op):
            self.opaque = self._cause(step, "has side effects in a branch, loop or tf.function")

    def _spread(self, step: Step) -> None:
        inputs = [each.name for each in step.op.inputs if not self.is_static(each)]
        outputs = [each.name for each in step.op.outputs if not self.is_static(each)]
        for marked in (self._weighty, self._guessed):
            is_float = step.op.type not in sizes.MEASURING_OPS or marked is self._guessed
            if is_float and not marked.isdisjoint(inputs):
                marked.update(outputs)
        if (region := step.region) is None:
            return
        is_inside = any(self._homes.get(name) is region for name in inputs)
        is_inside |= any(each.region is region and each.role is Role.ROWS for each in step.after)
        if step.role is Role.WHOLE and (is_inside or step.cause):
            raise _Distrusted(region)
        if step.role is Role.ROWS or is_inside:
            self._homes.update(dict.fromkeys(outputs, region))

    def _check_gradient(self, step: Step) -> None:
        """A custom gradient may mix rows where its function does not, so it is traced too."""
        op, graph = step.op, step.op.graph
        used = self._used | {op.outputs[0].name}
        try:
            start = graph.num_operations()
            with graph.as_default():
                outputs = [x for x in op.outputs if x.dtype.is_floating and x.name in used]
                seeds = list(map(copies.placeholder_like, outputs))
                grads = graphs.gradients(outputs, list(op.inputs), seeds)
        except Exception as error:
            self.opaque = self._cause(step, "has a custom gradient that cannot be traced")
            raise NotShown from error
        ops = graph.get_operations()[start:]
        inner = Analysis(ops)
        inner.rows, inner.sizes = dict(self.rows), dict(self.sizes)
        for output, seed in zip(outputs, seeds, strict=True):
            if rows := self.rows.get(op.inputs[output.value_index].name):
                inner.rows[seed.name] = rows
        inner._run()
        pairs = [
            (given, grad)
            for given, grad in zip(op.inputs, grads, strict=True)
            if grad is not None and (given.name in self.rows or given.name in self._weighty)
        ]
        is_apart = all(
            tf.is_symbolic_tensor(grad) and inner.axis_of(grad) == self.axis_of(given) is not None
            for given, grad in pairs
        )
        needed = inner.needed_by(grad.op for _, grad in pairs)
        is_apart &= not any(each.effect for each in inner.steps.values())
        is_apart &= not any(each.cause for each in needed)
        if not is_apart and step.region is None:
            self.opaque = self._cause(step, "has a custom gradient that may mix rows")
            raise NotShown
        if not _is_linear([each.op for each in needed], seeds) and step.region is None:
            # A micro-batch's own loss has larger gradients than the batch's.
            step.cause = self._cause(step, "has a custom gradient that is not linear", True)

    def _cause(self, step: Step, deed: str, is_certain: bool = False) -> Cause:
        span = step.span
        layer = span.owner if span and kinds.is_a(span.owner, kinds.LAYER) else None
        return Cause(span.name if span else "the model's step", deed, is_certain, layer)


def is_counter(op: tf.Operation) -> bool:
    """Whether it assigns to an integer variable, as a seed generator does."""
    is_assignment = op.type in ("AssignAddVariableOp", "AssignVariableOp")
    return is_assignment and op.inputs[1].dtype.is_integer


def _writes(step: Step) -> bool:
    return step.effect > Effect.CHECKS


def _is_linear(ops: Sequence[tf.Operation], seeds: Sequence[tf.Tensor]) -> bool:
    reached = {seed.name for seed in seeds}
    for op in ops:
        count = sum(each.name in reached for each in op.inputs)
        if count == 0 or op.type in sizes.MEASURING_OPS:
            continue
        is_quotient = op.type == "RealDiv" and op.inputs[1].name not in reached
        if not (op.type in _LINEAR_OPS or is_quotient) or (count > 1 and op.type in _PRODUCTS):
            return False
        reached.update(each.name for each in op.outputs)
    return True


def _describe(step: Step, problem: NotShown, *, has_rows: bool) -> tuple[str, bool]:
    """What an op's owner does, and whether that is certain to matter."""
    if isinstance(problem, Pools):
        return "sums over rows" if isinstance(problem, Sums) else "reduces the rows to one", True
    if isinstance(problem, Mixes):
        return "compares rows", True
    if exchanges.exchange_of(step.op):
        return "exchanges values between replicas", False
    if step.effect in (Effect.ASSIGNS, Effect.SCATTERS):
        return "keeps state that moves with each batch", True
    if step.effect == Effect.DRAWS:
        return "draws from TensorFlow's stateful generator, and not from keras.random", False
    if has_rows or step.effect:
        return f"uses {step.op.type} in a way that is not known to keep rows apart", False
    return "depends on the number of rows", False
