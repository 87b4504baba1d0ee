"""What a block did in its forward pass, in the form needed to differentiate it.

The block runs in place, under the caller's tapes, so its Python, its random numbers and its
variable updates are exactly those of a plain call. A recording only looks on. A graph can be read
afterwards; eager ops have to be observed as they run.
"""

import abc
import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.internals import tapes
from tf_accum.internals.tapes import is_watched, tensor_id
from tf_accum.saved_tensors.packed import Pair

SHAPE_OPS = frozenset({"Rank", "Shape", "ShapeN", "Size"})
_VIEW_OPS = frozenset({"EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze"})
_VALUE_KEEPING_OPS = _VIEW_OPS | {"Cast", "Transpose"}
_PROBABILITY_OPS = frozenset({"Sigmoid", "Softmax"})


def _carries_gradient(tensor: tf.Tensor) -> bool:
    dtype = tensor.dtype
    return dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant)


def _is_view(op_type: str, inputs: Sequence[Any]) -> bool:
    if op_type != "Transpose":
        return op_type in _VIEW_OPS
    # `tf.tensordot`, and so a dense layer on sequences, asks for one that changes nothing.
    order = tf.get_static_value(inputs[1])
    return order is not None and list(order) == list(range(len(order)))


class BlockRecording(abc.ABC):
    """One forward pass.

    Attributes:
        pair: The hooks of the block.
        name: What to call the block in errors.
        sources: The tensors and variable handles from outside that a tape wants gradients for.
        paused: Whether the block ran an op while the caller's tapes were paused.
    """

    def __init__(self, pair: Pair, name: str, arguments: Sequence[tf.Tensor]) -> None:
        self.pair, self.name = pair, name
        self.sources: list[tf.Tensor] = []
        self.paused = False
        self._made: set[int] = set()
        self._origins: dict[int, int] = {}
        self._probabilities: dict[int, int] = {}
        self._from_data = {tensor_id(tensor) for tensor in arguments}

    @abc.abstractmethod
    def observe(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context to run the block in."""

    @abc.abstractmethod
    def gradients(self, outputs: Sequence[tf.Tensor], seeds: Sequence[tf.Tensor]) -> list[Any]:
        """Builds the gradient of each source in the current graph. Called once."""

    @abc.abstractmethod
    def detach(self) -> list[weakref.ref[tf.Tensor]]:
        """Makes the caller's tapes let go of the block's memory.

        Returns:
            The tensors that those tapes can no longer differentiate.
        """

    def is_differentiable(self, value: Any) -> bool:
        """Tells whether the block made `value` and a tape may send a gradient into it."""
        return (
            isinstance(value, tf.Tensor)
            and tensor_id(value) in self._made
            and value.dtype != tf.resource
            and _carries_gradient(value)
            and is_watched(value)
        )

    def is_activation(self, tensor: tf.Tensor) -> bool:
        """Tells floats that come from data or noise from those made of weights and constants."""
        return tensor.dtype.is_floating and self._is_from_data(tensor)

    def holds_activations(self, tensor: tf.Tensor) -> bool:
        """Tells the containers in which a graph's loops and branches keep their activations."""
        return tensor.dtype == tf.variant and self._is_from_data(tensor)

    def origin(self, tensor: tf.Tensor) -> int:
        """Returns the id of the tensor that this one is a reshaped view of, or else its own."""
        return self._origins.get(tensor_id(tensor), tensor_id(tensor))

    def probabilities_in(self, tensors: Sequence[tf.Tensor]) -> set[int]:
        """Returns the ids of the softmaxes and sigmoids that these are, cast or reshaped."""
        known = self._probabilities
        return {known[key] for key in map(tensor_id, tensors) if key in known}

    def _is_from_data(self, tensor: tf.Tensor) -> bool:
        return tensor_id(tensor) in self._from_data

    def _add_source(self, tensor: tf.Tensor) -> None:
        self.sources.append(tensor)
        if tensor.dtype != tf.resource:
            self._from_data.add(tensor_id(tensor))

    def _add_op(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[tf.Tensor]) -> None:
        """Notes an op. Eagerly, its inputs may include arrays, numbers and variables."""
        used = [tensor_id(value) for value in inputs if isinstance(value, tf.Tensor)]
        made = [tensor_id(tensor) for tensor in outputs]
        self._made.update(made)
        if "Random" in op_type or (
            op_type not in SHAPE_OPS and not self._from_data.isdisjoint(used)
        ):
            self._from_data.update(made)
        if _is_view(op_type, inputs) and isinstance(inputs[0], tf.Tensor):
            self._origins[made[0]] = self.origin(inputs[0])
        if op_type in _PROBABILITY_OPS:
            self._probabilities[made[0]] = made[0]
        elif op_type in _VALUE_KEEPING_OPS and used and used[0] in self._probabilities:
            self._probabilities[made[0]] = self._probabilities[used[0]]


class GraphRecording(BlockRecording):
    """A forward pass inside `tf.function`."""

    def __init__(self, pair: Pair, name: str, arguments: Sequence[tf.Tensor]) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        if not isinstance(self._graph, tapes.FuncGraph):
            raise NotImplementedError(
                "Saved-tensor hooks work eagerly and in tf.function, not in a TensorFlow 1 graph."
            )
        super().__init__(pair, name, [self._graph.capture(tensor) for tensor in arguments])

    @contextlib.contextmanager
    def observe(self) -> Iterator[None]:
        start = len(self._graph.get_operations())
        with tapes.observe_ops(self._on_op):
            yield
        captures = {inner.op: outer for outer, inner in self._graph.captures}
        seen: set[int] = set()
        for op in self._graph.get_operations()[start:]:
            if op in captures:
                continue
            for tensor in op.inputs:
                key = tensor_id(tensor)
                if key not in self._made and key not in seen:
                    seen.add(key)
                    if tensor.op in captures:
                        # A nested tf.function captures without telling the tapes.
                        self._graph.capture(captures[tensor.op])
                    if _carries_gradient(tensor) and is_watched(tensor):
                        self._add_source(tensor)
            self._add_op(op.type, op.inputs, op.outputs)

    def gradients(self, outputs: Sequence[tf.Tensor], seeds: Sequence[tf.Tensor]) -> list[Any]:
        return tapes.graph_gradients(outputs, self.sources, seeds)

    def _is_from_data(self, tensor: tf.Tensor) -> bool:
        # Differentiating a call to a function gives that call more outputs: its own activations.
        late = tf.is_symbolic_tensor(tensor) and tensor_id(tensor) not in self._made
        if late and tensor_id(tensor.op.outputs[0]) in self._made:
            return tensor_id(tensor.op.outputs[0]) in self._from_data
        return super()._is_from_data(tensor)

    def detach(self) -> list[weakref.ref[tf.Tensor]]:
        # What a tape holds of a graph costs nothing until a gradient flows through it.
        return []

    def _on_op(self, *_: Any, **__: Any) -> None:
        self.paused |= not tapes.any_tape_entered()


class EagerRecording(BlockRecording):
    """An eager forward pass, kept on a tape of its own."""

    def __init__(self, pair: Pair, name: str, arguments: Sequence[tf.Tensor]) -> None:
        super().__init__(pair, name, arguments)
        self._tape = tf.GradientTape()
        self._arguments = arguments
        self._known: set[int] = set()
        self._inside: dict[int, weakref.ref[tf.Tensor]] = {}

    @contextlib.contextmanager
    def observe(self) -> Iterator[None]:
        with self._tape, tapes.observe_ops(self._on_op):
            for tensor in self._arguments:
                if _carries_gradient(tensor) and is_watched(tensor):
                    self._watch(tensor)
            yield
        # Only now, with our own tape off, does `is_watched` speak for the caller's tapes alone.
        handles = [variable.handle for variable in self._tape.watched_variables()]
        candidates = {tensor_id(tensor): tensor for tensor in [*self.sources, *handles]}
        self.sources = [tensor for tensor in candidates.values() if is_watched(tensor)]

    def gradients(self, outputs: Sequence[tf.Tensor], seeds: Sequence[tf.Tensor]) -> list[Any]:
        return self._tape.gradient(list(outputs), self.sources, output_gradients=list(seeds))

    def detach(self) -> list[weakref.ref[tf.Tensor]]:
        # A tape cannot be paused without a reference to it, so the caller's recorded the block too.
        # It drops an op once the op's outputs are gone and unused: hence last to first.
        detached = []
        for key in sorted(self._inside, reverse=True):
            tensor = self._inside[key]()
            if tensor is not None and is_watched(tensor):
                detached.append(self._inside[key])
            tapes.release_from_tapes(key)
        return detached

    def _watch(self, tensor: tf.Tensor) -> None:
        self._known.add(tensor_id(tensor))
        self._add_source(tensor)
        self._tape.watch(tensor)

    def _is_missed(self, tensor: tf.Tensor) -> bool:
        """Tells whether the caller's tapes want a gradient that our tape would not give."""
        key = tensor_id(tensor)
        if key in self._made or key in self._known:
            return False
        if not (_carries_gradient(tensor) and is_watched(tensor)):
            return False
        self._known.add(key)
        if any(variable.handle is tensor for variable in self._tape.watched_variables()):
            return False
        return not tapes.is_on_tape(self._tape, [tensor])

    def _on_op(
        self, op_type: str | bytes, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self.paused |= not tapes.any_tape_entered(besides=self._tape)
        if not tf.executing_eagerly() or not outputs:
            return
        name: str = tf.compat.as_str(op_type)
        tensors = [tensor for tensor in inputs if isinstance(tensor, tapes.EagerTensor)]
        # A tf.function runs with the tapes stopped, and is recorded afterwards.
        with tapes.resume_recording():
            missed = [tensor for tensor in tensors if self._is_missed(tensor)]
            for tensor in missed:
                self._watch(tensor)
        if missed and any(map(is_watched, outputs)) and not tapes.is_on_tape(self._tape, outputs):
            # The block closes over a watched tensor, and the tapes have already passed this op.
            tapes.record_op_on_tapes(name, list(inputs), attrs, list(outputs))
        self._add_op(name, inputs, outputs)
        for tensor in outputs:
            if tensor.dtype != tf.resource:
                self._inside[tensor_id(tensor)] = weakref.ref(tensor)
