"""Has a loop's gradients gather in the batch's window, and not in tensors that the loop carries."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import devices, gradients
from tf_accum.compiler.effects import UNKEPT
from tf_accum.compiler.emit.program import Turn
from tf_accum.compiler.emit.tiles import Division
from tf_accum.compiler.graph import Value
from tf_accum.compiler.rules.factor import Combine, Layout
from tf_accum.compiler.schedule.costs import size_of
from tf_accum.compiler.schedule.schedule import Loop, Schedule
from tf_accum.training.plans import buckets
from tf_accum.windows.window import Gradient, Kind, MicroBatch, kinds_of


@dataclasses.dataclass
class UpdateMarker:
    """A call of the model's optimizer, as a marker.

    Attributes:
        kinds: Those of its gradients. The marker's first inputs are those, a sparse one as its
            values and its ids.
            Then comes the factor by which `Pooling` has scaled them, and any mask.
        is_weighed: Says whether the update goes by what the loss has divided by.
        has_weight: Whether the call says with `weight=` what the batch counts for.
        has_mask: Whether the loss has divided by the tokens of a mask.
        gathered: By their places, the gradients that a sink has made in place of those inputs.
        noise: The sum of the micro-batches' `noise_scale.measurement`s, for a total weight of 1.
        is_hooked: Whether the micro-batches' gradients have been through the tensor hooks.
    """

    kinds: Sequence[int]
    is_weighed: Callable[[], bool]
    has_weight: bool = False
    has_mask: bool = False
    gathered: dict[int, Gradient] = dataclasses.field(default_factory=dict)
    noise: tf.Tensor | None = None
    is_hooked: bool = False
    node: Any = None

    def places(self) -> dict[int, range]:
        """For each gradient, those of its inputs."""
        found, start = dict[int, range](), 0
        for i, kind in enumerate(self.kinds):
            count = {Kind.NONE: 0, Kind.DENSE: 1, Kind.SPARSE: 2}[Kind(kind)]
            found |= {i: range(start, start + count)} if count else {}
            start += count
        return found

    def values(self) -> dict[int, list[Value]]:
        return {i: [self.node.inputs[k] for k in own] for i, own in self.places().items()}

    def factor_and_mask(self) -> tuple[Value, Value | None]:
        start = sum(map(len, self.places().values()))
        return self.node.inputs[start], self.node.inputs[start + 1] if self.has_mask else None

    def inputs_for(self, gathered: Any) -> set[tuple[Any, int]]:
        places = (own for i, own in self.places().items() if i in gathered)
        return {(self.node.payload, k) for own in places for k in own}


def lookups_in(values: Value, ids: Value) -> Iterator[tuple[Value, Value]]:
    """A tape joins the slices of a table that is looked up several times."""
    nodes = values.node, ids.node
    if all(x and x.kind == "ConcatV2" for x in nodes) and len({len(x.inputs) for x in nodes}) == 1:
        for pair in zip(nodes[0].inputs[:-1], nodes[1].inputs[:-1], strict=True):
            yield from lookups_in(*pair)
    else:
        yield values, ids


def has_rows_in(loop: Loop, schedule: Schedule, values: Value, ids: Value) -> bool:
    """Whether each tile of the loop has its own slices of a lookup."""
    steps = schedule.steps[: schedule.steps.index(loop)]
    is_ready = ids.node is None or any(
        ids in (x.exits if isinstance(x, Loop) else x.outputs) for x in steps
    )
    own = [x in loop.exits and schedule.tiling.layout_of(x) == 0 for x in (values, ids)]
    return own[0] and (own[1] or (is_ready and ids.dims is not None))


def joined_slices(pairs: Sequence[Sequence[tf.Tensor]], spec: tf.TensorSpec) -> tf.IndexedSlices:
    values = tf.concat([each for each, _ in pairs], 0)
    ids = tf.concat([tf.cast(each, pairs[0][1].dtype) for _, each in pairs], 0)
    with devices.on_host():
        return tf.IndexedSlices(values, ids, tf.constant(spec.shape.as_list(), tf.int64))


class WindowSink:
    """The window has a place for each variable, and any sum of that shape can gather there.

    So can a sparse gradient, if its repeated ids may be merged.
    """

    def __init__(
        self, windows: Any, schedule: Schedule, loop: Loop, update: UpdateMarker | None
    ) -> None:
        self.loop, self._windows, self._update = loop, windows, update
        self._specs = windows.variables.specs
        self._slices: dict[int, list[tuple[Value, Value]]] = {}
        for i, own in update.values().items() if update and not windows.keeps_slices else ():
            lookups = list(lookups_in(*own)) if len(own) > 1 else []
            if lookups and all(has_rows_in(loop, schedule, *each) for each in lookups):
                self._slices[i] = lookups
        self._sums = self._places_for_sums(schedule)
        self.supplies = list(self._sums.values())
        self.unused = update.inputs_for(self._slices) if update else set()
        self.wanted: dict[Value, Layout | None] = dict.fromkeys(self.supplies, Combine.SUM)
        self.wanted |= {x: 0 for own in self._slices.values() for pair in own for x in pair}

    @classmethod
    def of(
        cls, windows: Any, schedule: Schedule, update: UpdateMarker | None
    ) -> "WindowSink | None":
        """For the loop that has the most to gather, if any has."""
        loops = [loop for loop in schedule.loops if not loop.is_small]
        layout_of = schedule.tiling.layout_of
        given = {value for own in update.values().values() for value in own} if update else set()

        def amount(loop: Loop) -> float:
            return sum(size_of(x) for x in loop.exits if x in given or layout_of(x) == Combine.SUM)

        sink = cls(windows, schedule, max(loops, key=amount), update) if loops else None
        return sink if sink and sink.wanted else None

    def table_bytes(self) -> dict[Value, int]:
        """For the values of each lookup whose slices it takes."""
        sizes = {
            i: self._specs[i].shape.num_elements() * self._specs[i].dtype.size for i in self._slices
        }
        return {values: sizes[i] for i, own in self._slices.items() for values, _ in own}

    def _places_for_sums(self, schedule: Schedule) -> dict[int, Value]:
        free: dict[tuple[Any, ...], list[int]] = {}
        for i, spec in reversed(list(enumerate(self._specs))):
            if i not in self._slices:
                free.setdefault((spec.dtype, *spec.shape), []).append(i)
        places = {}
        for value in self.loop.exits:
            is_sum = schedule.tiling.layout_of(value) == Combine.SUM and value.dtype.is_floating
            if is_sum and (
                alike := free.get((gradients.sum_dtype(value.dtype), *(value.dims or [None])))
            ):
                places[alike.pop()] = value
        return places

    def begin(self, turns: Any) -> list[Any]:
        self._window = emptied_window(self._windows)
        return []

    def add(self, states: list[Any], parts: Mapping[Value, tf.Tensor], turn: Turn) -> list[Any]:
        grads: list[Gradient] = [None] * len(self._specs)
        for i, value in self._sums.items():
            grads[i] = tf.cast(parts[value], self._specs[i].dtype)
        for i, lookups in self._slices.items():
            grads[i] = joined_slices([[parts[x] for x in pair] for pair in lookups], self._specs[i])
        grads = self._windows.without_strays(grads)
        self._kinds = kinds_of(grads)
        count = turn.count
        with devices.on_host():
            scale = float(count) if isinstance(count, int) else tf.cast(count, tf.float64)
        with tf.name_scope(UNKEPT):  # The window takes a mean, which `scale` makes a sum.
            buckets.add(self._window, MicroBatch(grads, 1.0, scale), grads)
        return states

    def end(self, states: list[Any], division: Division) -> list[tf.Tensor]:
        with tf.name_scope(UNKEPT):
            grads = of_all_replicas(self._window.take(self._kinds, None, 0.0).grads, division)
        if self._update:
            self._update.gathered = {i: grads[i] for i in self._slices}
        return [tf.cast(grads[i], value.dtype) for i, value in self._sums.items()]


def of_all_replicas(grads: Sequence[Any], division: Division) -> list[Gradient]:
    """The sums of a loop's gradients over the replicas that have shared its tiles."""
    parts, layouts = list[tf.Tensor](), list[Layout]()
    for grad in (each for each in grads if each is not None):
        is_sparse = isinstance(grad, tf.IndexedSlices)
        parts += [grad.values, grad.indices] if is_sparse else [grad]
        layouts += [0, 0] if is_sparse else [Combine.SUM]
    wholes = iter(division.combined(parts, layouts))

    def whole(grad: Any) -> Gradient:
        if isinstance(grad, tf.IndexedSlices):
            return tf.IndexedSlices(next(wholes), next(wholes), grad.dense_shape)
        return None if grad is None else next(wholes)

    return list(map(whole, grads))


def emptied_window(windows: Any) -> Any:
    """A batch that failed has left some of its micro-batches there."""
    window = windows.batch_window()
    with tf.name_scope(UNKEPT):
        window.reset()
    return window
