"""A parser for sequences of token ids."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_accum.data import _checks
from tf_accum.data._inference import class_or_instance_method
from tf_accum.data.parser import Parser


class TokenSequenceParser(Parser):
    """Gives `(inputs, targets, weights)` to predict the next token, or `(inputs, label)`.

    `targets` is `inputs` one token later. `weights` is float32: 1 for a real target and 0 for
    padding, even where a real token equals `pad_id`. Tokens keep their integer type.

    Args:
        tokens_key: The feature that holds a vector of token ids.
        label_key: The feature that holds a label for the whole sequence, for classification.
        length: Cut or pad every sequence to this length. Without it, `read_dataset(pad=True)` pads
            each micro-batch to its longest sequence.
        pad_id: The token to pad with, in either case.

    Example:
        >>> parse = tf_accum.TokenSequenceParser(length=4).parse_fn(is_training=False)
        >>> [part.numpy().tolist() for part in parse({"tokens": [5, 6, 7]})]
        [[5, 6, 0, 0], [6, 7, 0, 0], [1.0, 1.0, 0.0, 0.0]]
    """

    def __init__(
        self,
        *,
        tokens_key: str = "tokens",
        label_key: str | None = None,
        length: int | None = None,
        pad_id: int = 0,
    ) -> None:
        self._tokens_key = tokens_key
        self._label_key = label_key
        self._length = None if length is None else _checks.integer("length", length, minimum=1)
        self._pad_id = _checks.integer("pad_id", pad_id, minimum=0)

    def _parse_train_data(self, decoded_tensors: Any) -> tuple[tf.Tensor, ...]:
        return self._parse_eval_data(decoded_tensors)

    def _parse_eval_data(self, decoded_tensors: Any) -> tuple[tf.Tensor, ...]:
        tokens = _vector(_checks.feature(decoded_tensors, self._tokens_key, "tokens_key"))
        if self._label_key is not None:
            label = _checks.feature(decoded_tensors, self._label_key, "label_key")
            return self._fit(tokens, self._pad_id), label
        inputs, targets = tokens[:-1], tokens[1:]
        return (
            self._fit(inputs, self._pad_id),
            self._fit(targets, self._pad_id),
            self._fit(tf.ones_like(targets, tf.float32), 0),
        )

    @class_or_instance_method
    def inference_fn(self, inputs: Any) -> tf.Tensor:  # type: ignore[override]
        """Cuts or pads one sequence, or a dict that holds one, without holding back a target."""
        if isinstance(inputs, Mapping):
            inputs = _checks.feature(inputs, self._tokens_key, "tokens_key")
        return self._fit(_vector(inputs), self._pad_id)

    def _padding_values(self) -> tuple[int | None, ...]:
        """What `read_dataset(pad=True)` pads each output with; None means zero."""
        if self._label_key is not None:
            return self._pad_id, None
        return self._pad_id, self._pad_id, None

    def _fit(self, values: tf.Tensor, padding: int) -> tf.Tensor:
        if self._length is None:
            return values
        values = values[: self._length]
        values = tf.pad(values, [[0, self._length - tf.size(values)]], constant_values=padding)
        values.set_shape([self._length])
        return values


def _vector(tokens: Any) -> tf.Tensor:
    if isinstance(tokens, tf.SparseTensor):
        tokens = tf.sparse.to_dense(tokens)
    tokens = tf.convert_to_tensor(tokens)
    if not tokens.dtype.is_integer or tokens.shape.rank not in (1, None):
        raise ValueError(
            f"Expected a vector of integer token ids, but got {tokens.dtype.name} "
            f"of shape {tokens.shape}."
        )
    return tokens if tokens.shape.rank == 1 else tf.ensure_shape(tokens, [None])
