"""`micro_batched`: the two passes of split mode, for one layer under any tape."""

from typing import Any, TypeVar

from tf_accum import rows
from tf_accum.frameworks import kinds, models
from tf_accum.frameworks.calls.splitter import Splitter
from tf_accum.frameworks.calls.tiled import Tiles
from tf_accum.internals import tapes
from tf_accum.overrides import override

L = TypeVar("L")
_ATTRIBUTE = "_tf_accum_micro_batched"


def micro_batched(layer: L, micro_batch_size: int | None) -> L:
    """Makes a layer or model hold the activations of only a micro-batch, under any tape.

    Its row-wise work runs in micro-batches, and again when a gradient is wanted. Outputs, gradients
    and state are those of the whole batch. The layer is changed in place, and returned; what it
    saves is a plain one.

    Args:
        layer: A layer or model, of Keras 3 or of `tf_keras`.
        micro_batch_size: The most rows to work on at once. None undoes this call.

    Example:
        >>> encoder = tf_accum.micro_batched(encoder, 64)
        >>> with tf.GradientTape() as tape:
        ...     loss = info_nce(encoder(left), encoder(right))
        >>> grads = tape.gradient(loss, encoder.trainable_weights)
    """
    if not kinds.is_a(layer, kinds.LAYER):
        raise TypeError(f"layer must be a Keras layer or model, but is a {type(layer).__name__}.")
    size = rows.checked_size(micro_batch_size)
    if _ATTRIBUTE not in vars(layer):
        vars(layer)[_ATTRIBUTE] = _Call(layer)
        override(layer, "call", vars(layer)[_ATTRIBUTE])
        tapes.hide_from_autograph(vars(layer)["call"])
    vars(layer)[_ATTRIBUTE].size = size
    return layer


class _Call:
    def __init__(self, layer: Any) -> None:
        self.size: int | None = None
        self._layer = layer
        self._splitters: dict[int, Splitter] = {}

    def __call__(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.size is None:
            return models.as_called(self._layer, original)(*args, **kwargs)
        splitter = self._splitters.setdefault(self.size, Splitter(self._layer, Tiles(self.size)))
        with splitter.splitting():
            return splitter.call(self._layer, original, args, kwargs)
