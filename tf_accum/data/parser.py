"""The interface between decoded examples and what a model consumes."""

import abc
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum.data import _seeds


class Parser(abc.ABC):
    """Turns one decoded example into a model's inputs and labels.

    A subclass implements `_parse_train_data` and `_parse_eval_data`, and need not call
    `super().__init__()`.

    Example:
        >>> class Noisy(tf_accum.Parser):
        ...     def _parse_train_data(self, decoded_tensors):
        ...         x, y = self._parse_eval_data(decoded_tensors)
        ...         return x + tf.random.stateless_normal([], self.next_seed()), y
        ...
        ...     def _parse_eval_data(self, decoded_tensors):
        ...         return decoded_tensors["x"], decoded_tensors["y"]
        >>> examples = tf.data.Dataset.from_tensor_slices({"x": [1.0], "y": [0]})
        >>> parsed = examples.map(Noisy().parse_fn(is_training=True))
    """

    @abc.abstractmethod
    def _parse_train_data(self, decoded_tensors: Any) -> Any:
        """Returns one training example, usually `(inputs, labels)`."""

    @abc.abstractmethod
    def _parse_eval_data(self, decoded_tensors: Any) -> Any:
        """Returns one evaluation example, usually `(inputs, labels)`."""

    def parse_fn(self, is_training: bool) -> Callable[[Any], Any]:
        """Returns the training or the evaluation parser, as a function for `Dataset.map`."""
        return self._parse_train_data if is_training else self._parse_eval_data

    @classmethod
    def inference_fn(cls, inputs: Any) -> Any:
        """Prepares unlabelled inputs for prediction. Overriding it is optional.

        Raises:
            NotImplementedError: If the subclass does not override it.
        """
        raise NotImplementedError(f"{cls.__name__} does not define `inference_fn`.")

    def next_seed(self) -> tf.Tensor:
        """Returns a seed for one stateless random op on the example being parsed.

        Under `read_dataset` the seed differs for each call, example, epoch and input pipeline, and
        is the same after a restart. Elsewhere it comes from `tf.random.uniform`.

        Call it from the parser's plain Python. A call is counted when it is traced, so the body of
        a `tf.while_loop` or of a nested `tf.function` should take its seeds as arguments.

        Returns:
            An int64 tensor of shape `[2]`.
        """
        return _seeds.next_seed()
