"""Runs a block's stages in turn: each over all micro-batches, and the ops between them once."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.blocks import lifetimes, loop
from tf_accum.blocks.borders import Borders
from tf_accum.blocks.kept import Kept, Listed
from tf_accum.blocks.layouts import Piece, Shared
from tf_accum.blocks.replay import Replay, run_whole
from tf_accum.blocks.stages import Stage, stages_of
from tf_accum.blocks.summary import Summary
from tf_accum.internals import copies
from tf_accum.rowwise import draws
from tf_accum.rowwise.marks import Count
from tf_accum.tracing import Traced

# Outside XLA, the gradient of a branch is built from ops that XLA lacks.
_BRANCHES = frozenset({"Case", "If", "StatelessCase", "StatelessIf"})


class Means(NamedTuple):
    """How all the blocks of a call run.

    Attributes:
        size: The most rows for a micro-batch, as a number or an int64 scalar.
        compiles: Whether XLA is to compile the work on a micro-batch.
        keeping: Gives the place for one tensor's micro-batches between stages.
    """

    size: Any
    compiles: bool = False
    keeping: Callable[[], Listed] = Listed


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One pass over a block, forward or backward.

    Attributes:
        summary: Is told what is kept.
        wholes: The values of the batch, by name.
        kept: Those of its micro-batches. A run adds to both, and leaves what the next can use.
    """

    borders: Borders
    cut: loop.Cut
    means: Means
    summary: Summary
    wholes: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    kept: dict[str, Kept] = dataclasses.field(default_factory=dict)

    def following(self, given: Mapping[str, tf.Tensor]) -> "Sweep":
        """One that goes on from here, and leaves this one as it is."""
        return dataclasses.replace(self, wholes={**self.wholes, **given}, kept=dict(self.kept))

    def run(
        self, outputs: Sequence[tf.Tensor], effects: Sequence[tf.Operation], *, is_forward: bool
    ) -> list[tf.Tensor]:
        stages = stages_of(self.borders, outputs, effects, self.wholes, self.kept)
        lives = lifetimes.lives_in(self.borders.analysis, stages)
        held = lifetimes.retained(lives, len(stages)) if is_forward else set()
        self.summary.note(lives, len(stages), held, is_forward=is_forward)
        # A persistent tape may ask again for what an earlier pass has left.
        inherited, done = set(self.kept), list[tf.Tensor]()
        for i, stage in enumerate(stages):
            done = [self._run(stage, after=done)]
            for name in [k for k, life in lives.items() if life.last == i and k not in held]:
                kept = self.kept.pop(name)
                if name not in inherited:
                    kept.place.release(after=done)
        return self._of_batch(outputs)

    def _of_batch(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        def run(op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
            results = run_whole(op, inputs)
            for output, result in zip(op.outputs, results, strict=True):
                self.wholes.setdefault(output.name, result)
            return results

        return Replay(self.borders.analysis, tensors, (), self.wholes)(self.wholes, run)

    def _run(self, stage: Stage, after: Sequence[tf.Tensor]) -> tf.Tensor:
        borders, fetched = self.borders, {each.name for each in stage.fetched}
        replay = Replay(borders.analysis, stage.results, stage.effects, borders.outside | fetched)
        handed = [
            x for x in replay.inputs if x.name not in fetched and x.name not in borders.shapes
        ]
        sources = [borders.cuts.get(each.name, (each, Shared())) for each in handed]
        values = self._of_batch([source for source, _ in sources])
        shared, cuts = {}, {}
        for tensor, (_, layout), value in zip(handed, sources, values, strict=True):
            if type(layout) is Shared:
                shared[tensor.name] = value
            else:
                cuts[tensor.name] = functools.partial(layout.cut, value)
        cuts |= {name: self.kept[name].part for name in fetched}
        compute = functools.partial(self._compute, replay, shared)

        def on_piece(piece: Piece) -> Any:
            parts = {}
            for tensor in replay.inputs:
                if tensor.name in cuts:
                    parts[tensor.name] = cuts[tensor.name](piece)
                    parts[tensor.name].set_shape(tensor.shape)
            arguments = parts, piece.start, piece.count, self._rows_in(replay, piece)
            if self.means.compiles and not any(op.type in _BRANCHES for op in replay.ops):
                return Traced(compute, *arguments, jit_compile=True)(*arguments)
            return compute(*arguments)

        with tf.control_dependencies(after):
            layouts = [borders.exits[each.name] for each in stage.exits]
            layouts += [self.means.keeping() for _ in stage.kept]
            results, done = loop.gather(on_piece, self.cut, stage.results, layouts)
        for tensor, result in zip([*stage.exits, *stage.kept], results, strict=True):
            (self.kept if isinstance(result, Kept) else self.wholes)[tensor.name] = result
        return done

    def _rows_in(self, replay: Replay, piece: Piece) -> dict[str, tf.Tensor]:
        """A micro-batch's rows of each root that a shape needs."""
        shapes = [self.borders.shapes.get(each.name, ()) for each in replay.inputs]
        roots = {each.root for shape in shapes for each in shape if isinstance(each, Count)}
        return {
            root: tf.shape(self.wholes[root], tf.int64)[0] // piece.total * piece.count
            for root in sorted(roots)
        }

    def _compute(
        self,
        replay: Replay,
        shared: dict[str, tf.Tensor],
        parts: dict[str, tf.Tensor],
        start: tf.Tensor,
        count: tf.Tensor,
        rows: dict[str, tf.Tensor],
    ) -> list[tf.Tensor]:
        """The work on one micro-batch."""

        @functools.cache
        def shape_of(sizes: tuple[Any, ...], dtype: tf.DType) -> tf.Tensor:
            found = [
                tf.cast(rows[n.root] * n.factor, dtype) if isinstance(n, Count) else n
                for n in sizes
            ]
            return tf.convert_to_tensor(found, dtype)

        def run(op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
            if not self.borders.analysis.draws.get(op.name):
                return copies.run(op, inputs)
            numbers = draws.of_rows(op.type, inputs, op.outputs[0], start, count)
            numbers.set_shape(op.outputs[0].shape)
            return [numbers]

        known = self.borders.shapes
        shapes = {
            x.name: shape_of(known[x.name], x.dtype) for x in replay.inputs if x.name in known
        }
        return replay(shared | shapes | parts, run)
