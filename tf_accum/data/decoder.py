"""Decoders, which turn a serialized record into tensors."""

import abc
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

_FEATURE_TYPES = (
    tf.io.FixedLenFeature,
    tf.io.FixedLenSequenceFeature,
    tf.io.RaggedFeature,
    tf.io.SparseFeature,
    tf.io.VarLenFeature,
)


class Decoder(abc.ABC):
    """Turns one serialized record into the tensors that a `Parser` takes.

    Example:
        >>> class Words(tf_accum.Decoder):
        ...     def decode(self, serialized_example):
        ...         return {"words": tf.strings.split(serialized_example)}
    """

    @abc.abstractmethod
    def decode(self, serialized_example: tf.Tensor) -> Any:
        """Returns the tensors of one record, usually as a dict."""


class ExampleDecoder(Decoder):
    """Decodes a `tf.train.Example`.

    Args:
        features: Feature names and their `tf.io` descriptions. A `VarLenFeature` is decoded to a
            dense vector, so that it can be padded.

    Example:
        >>> decoder = tf_accum.ExampleDecoder({
        ...     "tokens": tf.io.VarLenFeature(tf.int64),
        ...     "label": tf.io.FixedLenFeature([], tf.int64),
        ... })
    """

    def __init__(self, features: Mapping[str, Any]) -> None:
        if not isinstance(features, Mapping) or not features:
            raise ValueError(f"`features` must be a dict with an entry, but is {features!r}.")
        self._features = {}
        for name, feature in features.items():
            if not isinstance(feature, _FEATURE_TYPES):
                raise TypeError(
                    f"Feature {name!r} must be a description such as tf.io.FixedLenFeature, "
                    f"but is {feature!r}."
                )
            if isinstance(feature, tf.io.VarLenFeature):
                feature = tf.io.FixedLenSequenceFeature([], feature.dtype, allow_missing=True)
            self._features[name] = feature

    def decode(self, serialized_example: tf.Tensor) -> dict[str, Any]:
        """Returns a dict with a tensor for each feature."""
        return tf.io.parse_single_example(serialized_example, self._features)
