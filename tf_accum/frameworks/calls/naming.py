"""Tells a trace which layer, loss or metric is running, and which of them are declared row-wise."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum.compiler.trace import declared as row_wise_op
from tf_accum.compiler.trace.owners import Owners
from tf_accum.compiler.trace.recording import Recording
from tf_accum.frameworks import kinds, metrics, models, stock
from tf_accum.frameworks.calls import attributes, declared
from tf_accum.frameworks.calls.notes import Arguments, is_composite, tensors_in
from tf_accum.internals import graphs, tapes
from tf_accum.overrides import overriding


def name_of(layer: keras.Layer) -> str:
    return f"{'model' if kinds.is_a(layer, kinds.MODEL) else 'layer'} {layer.name!r}"


@contextlib.contextmanager
def naming(
    model: Any,
    owners: Owners,
    left: attributes.Attributes,
    *,
    with_losses: bool = False,
    trusted: Container[str] = (),
) -> Iterator[None]:
    """Meanwhile, the parts of a model or layer run just as they would, but for the declared ones.

    Args:
        left: Is told of each part before it runs.
        with_losses: Whether to name the compiled losses and metrics too.
        trusted: The names of parts that count as declared.
    """

    def named(name: str, owner: Any, method: Any, *, may_be_declared: bool = True) -> Any:
        call = models.as_called(owner, method)
        if may_be_declared and (declared.is_declared(owner) or name in trusted):
            call = functools.partial(_call_declared, owner, call)

        @tapes.hide_from_autograph
        @functools.wraps(method, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            if not models.in_shape_inference():
                left.note(owner)
            with owners.naming(name):
                return call(*args, **kwargs)

        return run

    def name_loss(loss: Any, output: str) -> Any:
        stack.enter_context(overriding(loss, call=named(f"the loss {output!r}", loss, loss.call)))
        return loss

    def of_metric(metric: Any) -> dict[str, Any]:
        name = f"the metric {metric.name!r}"
        methods = {"update_state": named(name, metric, metric.update_state, may_be_declared=False)}
        if metrics.wraps_function(metric) and declared.is_declared(metric):
            methods[stock.METRIC_FUNCTION] = named(name, metric, stock.function_of(metric))
        return methods

    with contextlib.ExitStack() as stack:
        for layer in models.layers_of(model):
            stack.enter_context(overriding(layer, call=named(name_of(layer), layer, layer.call)))
            if with_losses and stock.is_sum_over_rows(own := layer.activity_regularizer):
                name = f"the activity regulariser of {name_of(layer)}"
                own = named(name, layer, own, may_be_declared=False)
                stack.enter_context(overriding(layer, activity_regularizer=own))
        if with_losses and models.is_compiled(model):
            if (compiled := models.compiled_loss(model)) is not None:
                stack.enter_context(models.calling_losses_through(compiled, name_loss))
            stack.enter_context(metrics.overriding_each(model, of_metric))
        yield


def record_aside(
    model: Any, recording: Recording, fn: Callable[[Any], Any], data: Any, trimmed: Any = ()
) -> None:
    """Records what a model would do, and leaves no trace on it but what that builds."""
    layers = models.layers_of(model)
    left, is_built = attributes.Attributes(layers), all(layer.built for layer in layers)
    generators = attributes.python_generators()

    def run(own: Any) -> Any:
        with naming(model, recording.owners, left, with_losses=True):
            return fn(own)

    try:
        recording.record(run, data, trimmed)
    finally:
        left.restore(recording.traced)
        if is_built:  # Otherwise the layers have drawn their seeds.
            attributes.set_python_generators(generators)


def _call_declared(owner: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As one op, if a declaration can cover all that the code does. Otherwise as any other code."""
    arguments = Arguments(args, kwargs)
    parts = arguments.parts
    is_plain = parts and not any(map(is_composite, parts)) and not models.in_shape_inference()
    if (
        not is_plain
        or graphs.is_being_vectorized()
        or tf.executing_eagerly()
        or len({x.shape[0] for x in parts} - {None}) > 1
    ):
        return call(*args, **kwargs)
    before = attributes.Attributes(
        models.layers_of(owner) if kinds.is_a(owner, kinds.LAYER) else []
    )
    before.note(owner)
    found: dict[str, Any] = {}

    def on_any_rows(*inner: tf.Tensor) -> list[tf.Tensor]:
        found.update(graph=graphs.current_graph(), result=None)
        found["result"] = arguments.call(call, inner)
        found["passed"] = dict(zip(map(id, inner), parts, strict=True))
        made = tensors_in(found["result"], found["graph"])
        found["outputs"] = [each for each in made if id(each) not in found["passed"]]
        return found["outputs"]

    try:
        function = row_wise_op.trace(on_any_rows, parts)
    except Exception:  # It needs the number of rows, or fails anyway.
        function = None
    is_dense = all(isinstance(each, tf.Tensor) for each in tf.nest.flatten(found.get("result")))
    if not (function and is_dense and row_wise_op.can_be_trusted(function)) or before.tensors(
        found["graph"]
    ):
        before.restore(found.get("graph"))
        return call(*args, **kwargs)
    outputs = found["outputs"]
    results = row_wise_op.call(function, parts, len(outputs))
    outer = found["passed"] | {
        id(own): result for own, result in zip(outputs, results, strict=True)
    }
    for own, result in zip(outputs, results, strict=True):
        models.set_notes(result, *(outer.get(id(note)) for note in models.notes_of(own)))
    return tf.nest.map_structure(lambda each: outer.get(id(each), each), found["result"])
