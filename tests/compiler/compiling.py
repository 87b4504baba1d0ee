"""Runs a bare function through the compiler, with no Keras."""

import numpy as np
import tensorflow as tf

from tf_accum.compiler.emit.program import EmitOptions, emit
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.nest.fitting import Fitting
from tf_accum.compiler.schedule.scheduler import make_schedule
from tf_accum.compiler.trace.markers import with_tensors
from tf_accum.compiler.trace.recording import Recording
from tf_accum.runtime import shelved

_random = np.random.default_rng(0)


def floats(*shape):
    return tf.constant(_random.normal(size=shape), tf.float32)


def ids(below, *shape):
    return tf.constant(_random.integers(below, size=shape), tf.int32)


def weight(*shape):
    return tf.Variable(floats(*shape) / np.sqrt(shape[0]))


def specs_of(parts, unknown=0):
    """With the first `unknown` sizes of each part left open."""
    return [
        tf.TensorSpec([*[None] * unknown, *x.shape[unknown:]][: x.shape.rank], x.dtype)
        for x in parts
    ]


class Split:
    """`fn` in tiles of `size` rows. Call it as `fn`.

    With `within`, a room in bytes and the shapes to plan for, each row is cut further. Only with
    `sweeps` are its convolutions.
    """

    def __init__(self, fn, specs, size=4, xla=False, within=None, shelf=None, sweeps=False):
        self._sweeps = sweeps

        def run(*parts):
            recording = Recording(xla).record(lambda given: fn(*given), parts)
            least = 1 if within else size
            self.schedule = make_schedule(recording.graph, recording.parts, least, for_xla=xla)
            if within:
                self._fit(recording, *within, shelf is not None)
            rows = parts[0].shape[0] or tf.shape(parts[0])[0]
            settings = EmitOptions(size, rows, lambda _: shelved.place(shelf), xla)
            settings.pieces = shelf and shelved.InPieces(shelf)
            outputs = iter(emit(self.schedule, recording.arguments, settings))
            return with_tensors(recording.result, lambda _: next(outputs))

        self._function = tf.function(run, autograph=False).get_concrete_function(*specs)

    def _fit(self, recording, room, shapes, shelves):
        self.extents = Extents(recording.read(recording.outputs), shapes, rows=shapes[0][0])
        setting = Setting(shapes[0][0], recording.for_xla, may_sweep=self._sweeps)
        fitting = Fitting(recording, self.extents, setting, images=[self._sweeps] * len(shapes))
        self.nested = fitting.within(self.schedule, room, shelves=shelves)
        self.schedule, self.peak = self.nested.schedule, self.nested.peak

    def __call__(self, *parts):
        return self._function(*parts)

    @property
    def passes(self):
        return sum(loop.is_a_pass for loop in self.schedule.loops)

    @property
    def joined(self):
        """The shapes of the tensors whose tiles are put together again."""
        layout_of = self.schedule.tiling.layout_of
        exits = [x for loop in self.schedule.loops if not loop.is_small for x in loop.exits]
        return [x.shape.as_list() for x in exits if isinstance(layout_of(x), int)]


def assert_close(found, expected, tolerance=2e-5):
    flat = [tf.nest.flatten(each, expand_composites=True) for each in (found, expected)]
    for ours, theirs in zip(*flat, strict=True):
        assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
        if ours.dtype.is_floating or ours.dtype.is_complex:
            scale = 1 + np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def checked(fn, *parts, unknown=0, size=4, xla=False, state=(), room=None, **options):
    """Returns the `Split`, once it has given what `fn` gives, and left `state` as that does."""
    specs, before = specs_of(parts, unknown), [tf.identity(each) for each in state]
    plain = tf.function(fn, autograph=False, jit_compile=xla).get_concrete_function(*specs)
    expected = plain(*parts), [tf.identity(each) for each in state]
    for variable, value in zip(state, before, strict=True):
        variable.assign(value)
    split = Split(fn, specs, size, xla, room and (room, [x.shape for x in parts]), **options)
    assert_close((split(*parts), [tf.identity(each) for each in state]), expected)
    return split


def with_gradients(loss_of, weights):
    def step(*parts):
        with tf.GradientTape() as tape:
            loss = loss_of(*parts)
        return loss, tape.gradient(loss, weights)

    return step
