"""The private names behind the tapes and graphs that saved-tensor hooks rely on."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph, op_callbacks, ops
from tensorflow.python.ops import gradients_util

F = TypeVar("F", bound=Callable[..., Any])

EagerTensor = tf.__internal__.EagerTensor
FuncGraph = tf.__internal__.FuncGraph
any_tape_active = record.could_possibly_record
optimization_barrier = xla_optimization_barrier
record_on_tapes = record.record_operation
record_op_on_tapes = tf.__internal__.record_gradient
stop_recording = record.stop_recording


def tensor_id(tensor: tf.Tensor) -> int:
    """Returns the number that tapes know a tensor by. Later tensors have larger ones."""
    return tensor._id


def is_watched(tensor: tf.Tensor) -> bool:
    """Tells whether an active `GradientTape` would record an op on this tensor."""
    return record.should_record_backprop([tensor])


def is_on_tape(tape: tf.GradientTape, tensors: Sequence[tf.Tensor]) -> bool:
    """Tells whether this one tape, whatever others are active, watches any of the tensors."""

    def ask() -> bool:
        pywrap_tfe.TFE_Py_TapeSetAdd(tape._tape._tape)
        try:
            return record.should_record_backprop(tensors)
        finally:
            pywrap_tfe.TFE_Py_TapeSetRemove(tape._tape._tape)

    # TensorFlow answers only for all of a thread's tapes together. A new thread has none.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(ask).result()


@contextlib.contextmanager
def resume_recording() -> Iterator[None]:
    """Undoes an enclosing `stop_recording` for a while."""
    stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def any_tape_entered(besides: tf.GradientTape | None = None) -> bool:
    """Tells whether this thread has a tape that its own `stop_recording` method has not paused."""
    with resume_recording(), contextlib.ExitStack() as stack:
        if besides is not None:
            pywrap_tfe.TFE_Py_TapeSetRemove(besides._tape._tape)
            stack.callback(pywrap_tfe.TFE_Py_TapeSetAdd, besides._tape._tape)
        return record.could_possibly_record()


def release_from_tapes(identifier: int) -> None:
    """Tells the active tapes that a tensor is gone, so that they drop the op that made it."""
    pywrap_tfe.TFE_Py_TapeSetDeleteTrace(identifier)


@contextlib.contextmanager
def observe_ops(callback: Callable[..., Any]) -> Iterator[None]:
    """Calls `callback(op_type, inputs, attrs, outputs, ...)` after each op on this thread."""

    @functools.wraps(callback)
    def observe(*args: Any, **kwargs: Any) -> Any:
        # A graph's observer is given a tuple, where ops such as `tf.split` return a list.
        outputs = callback(*args, **kwargs)
        return list(outputs) if isinstance(outputs, tuple) else outputs

    op_callbacks.add_op_callback(observe)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(observe)


def op_observers() -> Sequence[Callable[..., Any]]:
    """The callbacks of the enclosing `observe_ops`."""
    return [getattr(each, "__wrapped__", each) for each in context.context().op_callbacks]


def hide_from_autograph(function: F) -> F:
    """Keeps AutoGraph out of `function`, without switching it off for `follow_autograph`."""
    return autograph_artifact(function)


def follow_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts `function` if AutoGraph is converting the code that led here."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def set_graph_gradient(op: tf.Operation, gradient: Callable[..., Any]) -> None:
    """Sets what `tf.gradients`, and the gradient of an enclosing function, do at this one op."""
    op._gradient_function = gradient


def graph_gradients(
    outputs: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], seeds: Sequence[tf.Tensor]
) -> list[Any]:
    """Differentiates ops of an enclosing graph, building the result in the current one."""
    return gradients_util._GradientsHelper(
        list(outputs),
        list(sources),
        grad_ys=list(seeds),
        stop_gradients=list(sources),
        src_graph=outputs[0].graph,
    )


class BackwardGraph(FuncGraph):  # type: ignore[misc,valid-type]
    """The graph of a backward pass, which captures no more of the forward pass than it must."""

    def __init__(self, shape_ops: frozenset[str], is_activation: Callable[[tf.Tensor], bool]):
        super().__init__("saved_tensors_backward")
        self._shape_ops = shape_ops
        self._is_activation = is_activation
        self._kept_ops: list[tf.Operation] | None = None

    def trace(self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> None:
        """Fills the graph with what `function` does to tensors of these specs."""
        func_graph.func_graph_from_py_func(self.name, function, tuple(specs), {}, func_graph=self)

    def finish(self, kept_ops: set[tf.Operation]) -> Callable[..., Sequence[tf.Tensor]]:
        """Lets go of the captures and returns a function of the inputs among `kept_ops`."""
        self._kept_ops = [op for op in self.get_operations() if op in kept_ops]
        self.inputs: list[tf.Tensor] = [tensor for tensor in self.inputs if tensor.op in kept_ops]
        self._function_captures = type(self._function_captures)()  # type: ignore[has-type]
        self.structured_input_signature = None
        del self._is_activation
        return atomic_function.from_func_graph(f"{self.name}_{ops.uid()}", self, {}).call_flat

    def get_operations(self) -> list[tf.Operation]:
        return super().get_operations() if self._kept_ops is None else self._kept_ops

    def capture(self, tensor: tf.Tensor, name: str | None = None, shape: Any = None) -> tf.Tensor:
        # A small eager tensor would be copied into the graph as a constant, past the hooks.
        if isinstance(tensor, EagerTensor) and self._is_activation(tensor):
            return self._capture_helper(tensor, "activation")
        return super().capture(tensor, name, shape)

    def _create_op_internal(
        self,
        op_type: str,
        inputs: Sequence[tf.Tensor],
        dtypes: Any = None,
        input_types: Any = None,
        name: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> tf.Operation:
        # Many gradients want only a tensor's shape. Taking it in the forward pass frees the tensor.
        outer = self.outer_graph
        if op_type in self._shape_ops and all(
            tf.is_symbolic_tensor(tensor) and tensor.graph is outer for tensor in inputs
        ):
            with outer.as_default():
                return outer._create_op_internal(
                    op_type, inputs, dtypes, input_types, None, *args, **kwargs
                )
        return super()._create_op_internal(
            op_type, inputs, dtypes, input_types, name, *args, **kwargs
        )
