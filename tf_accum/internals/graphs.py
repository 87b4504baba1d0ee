"""The private TensorFlow names behind tracing, XLA, cancellation and variables."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.client import device_lib
from tensorflow.python.distribute import sharded_variable
from tensorflow.python.eager import cancellation, context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph, tensor_util
from tensorflow.python.ops import control_flow_ops, control_flow_util_v2, resource_variable_ops
from tensorflow.python.util import _pywrap_util_port

CancellationManager = cancellation.CancellationManager
cancellable_by = cancellation.CancellationManagerContext
eager_mode = context.eager_mode
uses_onednn = _pywrap_util_port.IsMklEnabled
ShardedVariable = sharded_variable.ShardedVariable


def under_xla() -> bool:
    """Whether XLA will compile the graph that is being traced."""
    marker = None if tf.executing_eagerly() else tf.__internal__.get_enclosing_xla_context()
    return marker is not None and marker.IsXLAContext()


def eager_device() -> tf.DeviceSpec:
    """That of the `tf.device` around any trace. A function runs there by default."""
    return context.context().device_spec


def as_under_xla() -> contextlib.AbstractContextManager[None]:
    """For the gradient of a compiled function, which XLA will compile without having said so."""
    return _within(control_flow_ops.XLAControlFlowContext())


class _Apart(control_flow_ops.XLAControlFlowContext):
    """A `tf.function` keys its traces by the innermost of these that asks it to."""

    def IsXLAContext(self) -> bool:
        return False

    def RequiresUniqueFunctionRetracing(self) -> bool:
        return True


def tracing_apart() -> contextlib.AbstractContextManager[None]:
    """In a graph: each `tf.function` called meanwhile makes a trace that no other call shares."""
    return _within(_Apart())


@contextlib.contextmanager
def _within(marker: Any) -> Iterator[None]:
    marker.Enter()
    try:
        yield
    finally:
        marker.Exit()


def traced_graph(fn: Callable[..., None], specs: list[tf.TensorSpec]) -> Any:
    """Calls `fn` once, in a graph of its own. Variables that it makes are the enclosing trace's."""

    def run(*arguments: tf.Tensor) -> None:
        # Branches and loops ask this whether to run and order their effects by themselves.
        tf.compat.v1.get_default_graph()._add_control_dependencies = True
        fn(*arguments)

    return func_graph.func_graph_from_py_func(
        "step", run, tuple(specs), {}, add_control_dependencies=False
    )


def captured_by(graph: Any) -> list[tf.Tensor]:
    """The tensors for an inner graph's inputs beyond its arguments."""
    deferred = [closure() for closure in graph.deferred_external_captures]
    return [*graph.external_captures, *tf.nest.flatten(deferred, expand_composites=True)]


def call_with_captures(function: Any, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Calls a concrete function on its arguments, followed by stand-ins for its captures."""
    count = len(inputs) - len(function.captured_inputs)
    return list(function._call_flat(inputs[:count], inputs[count:]))


def call_flat(function: Any, arguments: list[tf.Tensor]) -> Any:
    """Calls a concrete function on the tensors of its arguments, which it does not check."""
    return function._call_flat(arguments, function.captured_inputs)


def keep_as_function(loop: tf.Operation) -> None:
    """Has a `While` op run its graphs as functions, which must then need only its own device."""
    control_flow_util_v2.maybe_set_lowering_attr(loop, False)


def call_apart(fn: Callable[[], Any]) -> Any:
    """Puts the ops that `fn` makes in a call that is never inlined.

    The ops of such a call get oneDNN's kernels. Those directly in a loop that is kept as a function
    get TensorFlow's own, which can take twice as long and lack some data formats.
    """
    function = tf.function(fn, autograph=False, experimental_attributes={"_noinline": True})
    return function.get_concrete_function()()


def is_being_vectorized() -> bool:
    """Whether `tf.vectorized_map` is tracing its function."""
    return not tf.executing_eagerly() and "loop_body" in tf.get_current_name_scope().split("/")


def constant_value(tensor: Any) -> Any:
    """As `tf.get_static_value`, but it also works out ops on constants. None if it cannot."""
    value = tf.get_static_value(tensor)
    return tensor_util.try_evaluate_constant(tensor) if value is None else value


def local_variable(value: Any, dtype: tf.DType) -> tf.Variable:
    """Makes a variable on the current device, which no distribution strategy mirrors."""
    return resource_variable_ops.ResourceVariable(value, dtype=dtype, trainable=False)


def local_host() -> str:
    """The full name of this process's CPU, which means the same under any device scope."""
    with tf.device("/device:CPU:0"):
        return local_variable(0, tf.int32).device


def holder(dtype: tf.DType) -> tf.Variable:
    """Such a variable for values of any shape. Assigning one copies nothing."""
    anything = tf.TensorShape(None)
    return resource_variable_ops.ResourceVariable(tf.zeros([], dtype), False, shape=anything)


def autograph_on() -> contextlib.AbstractContextManager[Any]:
    """The context in which code that leaves it to its caller whether to convert, converts."""
    return ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)


def with_autograph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a user's function branch on tensors, though the code that calls it is not converted."""
    if tf.executing_eagerly():
        return fn
    return tf.__internal__.autograph.tf_convert(fn, autograph_on())


def inlined(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Undoes a `tf.function`, so that `fn` puts its ops into its caller's graph."""
    return with_autograph(fn.python_function) if hasattr(fn, "python_function") else fn


def asks_for_xla(fn: Callable[..., Any]) -> bool:
    return hasattr(fn, "python_function") and bool(getattr(fn, "_jit_compile", False))


def functions_of(owner: Any) -> dict[str, Any]:
    """An object's methods and attributes that are `tf.function`s."""
    found = {
        name: value for kind in type(owner).__mro__[::-1] for name, value in vars(kind).items()
    }
    names = [name for name, value in (found | vars(owner)).items() if _is_function(value)]
    return {name: own for name in names if _is_function(own := getattr(owner, name))}


def _is_function(value: Any) -> bool:
    return isinstance(value, tf.types.experimental.PolymorphicFunction)


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def enclosing_graphs() -> Iterator[tf.Graph]:
    """The current graph, and then those that it is within."""
    graph = current_graph()
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def is_reachable(tensor: Any) -> bool:
    """Whether an op made now can use it, which it cannot if it is from an inner graph."""
    return not tf.is_symbolic_tensor(tensor) or tensor.graph in enclosing_graphs()


def outermost_function_graph() -> tf.Graph | None:
    """The graph of the outermost `tf.function` being traced, or of the `tf.Graph` being built."""
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while getattr(getattr(graph, "outer_graph", None), "building_function", False):
        graph = graph.outer_graph
    return graph


def can_run(graph: tf.Graph) -> bool:
    """Whether the function that was traced into a graph still exists.

    The graph outlives it, in a reference cycle, and has no link back. Asking who holds the graph
    frees nothing, and the answer does not depend on when the collector last ran.
    """
    if not graph.building_function:
        return True
    return any(isinstance(each, atomic_function.AtomicFunction) for each in gc.get_referrers(graph))


def is_default(strategy: tf.distribute.Strategy) -> bool:
    return type(strategy).__name__.startswith("_DefaultDistributionStrategy")


def replica_spec(spec: Any) -> Any:
    """What one replica gets of a distributed dataset's `element_spec`."""
    return tf.nest.map_structure(lambda each: getattr(each, "_value_specs", [each])[0], spec)


def gradients(outputs: Any, sources: Any, seeds: Any, stops: Any = ()) -> list[Any]:
    """Differentiates ops of the current graph, in that graph, as far as `sources` and `stops`."""
    return tf.gradients(outputs, sources, seeds, stop_gradients=[*sources, *stops])


@functools.cache
def device_capacities() -> dict[str, int]:
    """The bytes that each device's allocator may take, by names such as "GPU:0"."""
    devices = device_lib.list_local_devices(context.context().config)
    return {each.name.removeprefix("/device:"): each.memory_limit for each in devices}
