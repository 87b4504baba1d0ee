"""One activation in its packed form."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum import xla
from tf_accum.compiler.trace.markers import Markers
from tf_accum.internals import graphs
from tf_accum.internals.tapes import tensor_id


class Pair(NamedTuple):
    """A pack hook and the unpack hook that undoes it."""

    pack: Callable[[tf.Tensor], Any]
    unpack: Callable[[Any], tf.Tensor]
    lossy: bool


# By the activation's origin. An entry lasts as long as a backward pass that needs it.
_packed: "weakref.WeakValueDictionary[int, Packed]" = weakref.WeakValueDictionary()


def _require_shape(value: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Fails at run time on a wrong shape, which the gradient's ops might broadcast in silence."""
    if graphs.under_xla():
        return tf.reshape(value, shape)  # XLA drops assertions, but does check a reshape.
    message = "The unpack hook returned another shape than the activation that was packed."
    check = tf.Assert(tf.reduce_all(tf.shape(value) == shape), [message, tf.shape(value), shape])
    with tf.control_dependencies([check]):
        return tf.identity(value)


class Packed:
    """What `pack` made of an activation.

    Attributes:
        tensors: The tensors in the nest that `pack` returned, then the activation's shape.
    """

    def __init__(self, pair: Pair, activation: tf.Tensor) -> None:
        self._pair = pair
        self._spec = tf.TensorSpec(activation.shape, activation.dtype)
        with xla.checking(f"The pack hook {xla.name_of(pair.pack)}"):
            nest = pair.pack(activation)
        leaves = tf.nest.flatten(nest, expand_composites=True)
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]
        self._nest = nest
        if not activation.shape.is_fully_defined():
            self.tensors.append(tf.shape(activation))

    @classmethod
    def of(cls, pair: Pair, activation: tf.Tensor, origin: int) -> "Packed":
        """Packs an activation, unless the same hooks have packed one of the same origin."""
        packed = _packed.get(origin)
        if packed is None or packed._pair != pair:
            packed = _packed[origin] = cls(pair, activation)
        return packed

    @staticmethod
    def share(origin: int, alias: tf.Tensor) -> None:
        """Lets the packed form of `origin`, if it has one, serve for `alias` as well."""
        packed = _packed.get(origin)
        if packed is not None:
            _packed[tensor_id(alias)] = packed

    def unpack(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the activation, given stand-ins for `self.tensors`."""
        remaining = iter(tensors)
        nest = tf.nest.map_structure(
            lambda leaf: next(remaining) if isinstance(leaf, tf.Tensor) else leaf,
            self._nest,
            expand_composites=True,
        )
        with xla.checking(f"The unpack hook {xla.name_of(self._pair.unpack)}"):
            value = self._pair.unpack(nest)
        self._check(value)
        if not self._spec.shape.is_fully_defined():
            value = _require_shape(value, next(remaining))
        return tf.ensure_shape(value, self._spec.shape)

    def _check(self, value: Any) -> None:
        hook = f"The unpack hook {getattr(self._pair.unpack, '__name__', self._pair.unpack)}"
        if not isinstance(value, tf.Tensor):
            raise TypeError(f"{hook} must return a tensor, but returned {type(value).__name__}.")
        if not self._spec.is_compatible_with(value):
            raise ValueError(
                f"{hook} returned {value.dtype.name} of shape {value.shape}, but the activation "
                f"that was packed is {self._spec.dtype.name} of shape {self._spec.shape}."
            )


def deferred(pair: Pair, markers: Markers) -> Pair:
    """For a step that is traced whole: marks the activations, whose tiles `pair` will get."""
    return Pair(tf.identity, _Marking(_Packer(pair), markers), pair.lossy)


@dataclasses.dataclass(frozen=True)
class _Packer:
    pair: Pair

    def __call__(self, activation: tf.Tensor) -> Packed:
        return Packed(self.pair, activation)


@dataclasses.dataclass(frozen=True)
class _Marking:
    packer: _Packer
    markers: Markers

    def __call__(self, activation: tf.Tensor) -> tf.Tensor:
        return self.markers.saved(activation, self.packer)


class Saved:
    """An activation that a backward pass needs.

    A tensor and its reshaped views take memory once, so they share one `Packed`. Packing each
    would use up what a smaller dtype saves.

    Attributes:
        packed: The activation's values, perhaps in another shape.
        shape: The activation's shape.
    """

    def __init__(self, pair: Pair, activation: tf.Tensor, origin: int) -> None:
        self.packed = Packed.of(pair, activation, origin)
        self.shape = tf.shape(activation, out_type=tf.int64)
        self._static_shape = activation.shape

    def view(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the activation, given what `packed.unpack` returned."""
        if self._static_shape.is_fully_defined() and values.shape == self._static_shape:
            return values
        activation = tf.reshape(values, self.shape)
        activation.set_shape(self._static_shape)
        return activation
