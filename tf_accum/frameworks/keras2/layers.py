"""Stands in for the ops of Keras 2's layers that would need the whole batch, to no purpose."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.backend import RandomGenerator

from tf_accum import replicas
from tf_accum.internals import graphs
from tf_accum.overrides import overriding

# For each generator of a layer, and each replica.
_SEEDS: weakref.WeakKeyDictionary[Any, dict[int, tf.Variable]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def splittable(layer: tf_keras.layers.Layer) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for generator in _legacy_generators(layer):
            draw = functools.partial(_next_seed, generator)
            stack.enter_context(
                overriding(
                    generator,
                    _rng_type=RandomGenerator.RNG_STATELESS,
                    make_seed_for_stateless_op=draw,
                )
            )
        if isinstance(layer, tf_keras.layers.LayerNormalization) and layer.built:
            # The fused form makes channels of the rows.
            stack.enter_context(overriding(layer, _fused=False))
        if hasattr(layer, "_fused_batch_norm"):
            unfused = functools.partial(_batch_norm, layer, layer._fused_batch_norm)
            stack.enter_context(overriding(layer, _fused_batch_norm=unfused))
        yield


def seeds_of(layer: tf_keras.layers.Layer) -> list[tf.Variable]:
    """The running replica's, from which the layer draws while it is `splittable`."""
    return list(map(_seed_of, _legacy_generators(layer)))


def _legacy_generators(layer: tf_keras.layers.Layer) -> list[Any]:
    """Their state is within an op, where nothing can draw the same numbers again."""
    generator = getattr(layer, "_random_generator", None)
    if not isinstance(generator, RandomGenerator):
        return []
    is_legacy = generator._rng_type == RandomGenerator.RNG_LEGACY_STATEFUL
    if is_legacy:
        generator._maybe_init()
    return [generator] * (is_legacy or generator in _SEEDS)


def _seed_of(generator: Any) -> tf.Variable:
    own, replica = _SEEDS.setdefault(generator, {}), replicas.local_index()
    if replica not in own:
        with tf.init_scope():
            key = generator._seed
            key = int(tf.random.uniform([], 0, tf.int32.max, tf.int32)) if key is None else key
            own[replica] = graphs.local_variable([key, replicas.index() << 32], tf.int64)
    return own[replica]


def _next_seed(generator: Any) -> tf.Tensor:
    variable = _seed_of(generator)
    seed = variable.read_value()
    variable.assign_add([0, 1], read_value=False)
    return seed


def _batch_norm(layer: Any, fused: Any, inputs: tf.Tensor, mask: Any, training: Any) -> tf.Tensor:
    """As the fused op, which ignores a mask and keeps the unbiased variance, but through sums."""
    if not tf.get_static_value(training):
        return fused(inputs, mask, training)
    x, (channels,) = tf.cast(inputs, layer._param_dtype), layer.axis
    axes = [axis for axis in range(x.shape.rank) if axis != channels]
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    count = tf.reduce_sum(tf.ones_like(tf.gather(x, 0, axis=channels)))
    unbiased = variance * count / tf.maximum(count - 1, 1)
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, unbiased)):
        update = layer._assign_moving_average
        layer.add_update(
            functools.partial(update, moving, tf.squeeze(value), layer.momentum, count)
        )
    offset, scale = (
        None if each is None else tf.reshape(each, mean.shape) for each in (layer.beta, layer.gamma)
    )
    normal = tf.nn.batch_normalization(x, mean, variance, offset, scale, layer.epsilon)
    return tf.cast(normal, inputs.dtype)
