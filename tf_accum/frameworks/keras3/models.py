"""Keras 3's models, layers and losses."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, masking, stateless_scope, symbolic_scope
from keras.src.backend.tensorflow import trainer
from keras.src.losses import loss as reductions
from keras.src.random import seed_generator
from keras.src.trainers.data_adapters import tf_dataset_adapter
from keras.src.utils import python_utils

from tf_accum import replicas
from tf_accum.frameworks.keras3.optimizers import backend_variable
from tf_accum.internals import graphs
from tf_accum.overrides import overriding

in_shape_inference = symbolic_scope.in_symbolic_scope
in_stateless_scope = stateless_scope.in_stateless_scope
mask_of = masking.get_keras_mask
apply_mask = reductions.apply_mask
to_same_rank = reductions.squeeze_or_expand_to_same_rank
global_seed_generator = seed_generator.global_seed_generator

_FROM_LOGITS = ("Sigmoid", "Softmax")
# The method through which `compute_loss` passes each regulariser and `add_loss` term.
EXTRA_LOSS_METHOD = "_aggregate_additional_loss"
# The method with which `fit` and `evaluate` build a model under a strategy.
BUILD_METHOD = "_maybe_symbolic_build"
# The method to which `fit` gives an epoch's last logs, before validation and callbacks. `evaluate`
# gives it its own.
LAST_LOGS_METHOD = "_get_metrics_result_or_logs"
# The attribute that holds the strategy in whose scope a model was made.
STRATEGY = "_distribute_strategy"
STEP_FUNCTIONS = "train_function", "test_function", "predict_function"


def layers_of(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """The layer or model, and all layers in it."""
    return layer._flatten_layers()


def weights_of(model: keras.Model, *, trainable: bool = False) -> list[Any]:
    """Those that it has so far."""
    return model.trainable_weights if trainable else model.weights


def state_of(model: keras.Model) -> list[Any]:
    """Its variables, and the seeds that it may draw from."""
    shared = seed_generator_so_far()
    return [*model.variables, *([shared.state] if shared else [])]


def seed_generator_so_far() -> Any:
    """The global one, or None. Making it would draw its seed from Python's generator."""
    return global_state.get_global_attribute("global_seed_generator")


def new_tally(model: Any, value: Any) -> tf.Variable:
    """A float64 variable beside the model's weights, which is neither stored nor mirrored."""
    weights = model.weights
    with tf.init_scope(), tf.device(backend_variable(weights[0]).device if weights else ""):
        return graphs.local_variable(value, tf.float64)


def added_losses(layer: keras.layers.Layer) -> list[Any]:
    """The very list that the layer's `add_loss` appends to."""
    return layer._losses


def holder_of_added_losses(layer: keras.layers.Layer) -> tuple[Any, str]:
    """The object that has that list, and the attribute's name."""
    return layer, "_losses"


def is_bookkeeping(owner: Any, attribute: str) -> bool:
    """Whether Keras or TensorFlow, and no subclass, keeps an attribute of that name."""
    return attribute.startswith("_self_") or attribute in _attributes_of_any_layer()


@functools.cache
def _attributes_of_any_layer() -> frozenset[str]:
    return frozenset(vars(keras.Layer(name="plain")))


def as_called(owner: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """For what stands in for a method of a layer, loss or metric: that method, as Keras runs it."""
    return method


def splittable(layer: keras.layers.Layer) -> contextlib.AbstractContextManager[None]:
    """The context in which Keras's own layers within it use the ops that are best to split."""
    return contextlib.nullcontext()


def logits_of(tensor: tf.Tensor) -> Any:
    """The input of the softmax or sigmoid that made `tensor`, or None. A cross-entropy uses it."""
    return getattr(tensor, "_keras_logits", None)


def notes_of(tensor: Any) -> tuple[Any, Any]:
    """The mask and the logits that Keras would find for `tensor`. Either may be None."""
    logits = logits_of(tensor)
    if logits is None and tf.is_symbolic_tensor(tensor) and tensor.op.type in _FROM_LOGITS:
        logits = tensor.op.inputs[0]
    return mask_of(tensor), logits


def set_notes(tensor: Any, mask: Any, logits: Any) -> None:
    if mask is not None:
        masking.set_keras_mask(tensor, mask)
    if logits is not None:
        tensor._keras_logits = logits


def copy_notes(source: tf.Tensor, target: tf.Tensor, replace: Callable[[Any], Any]) -> None:
    """Gives `target` the mask that Keras attached to `source`, and `replace` of its logits."""
    if (mask := getattr(source, "_keras_mask", None)) is not None:
        target._keras_mask = mask
    if (logits := logits_of(source)) is not None:
        target._keras_logits = replace(logits)


def retrace(model: keras.Model) -> None:
    """Has the next training step traced anew, even in the middle of `fit`."""
    if model.train_function is not None:
        model.make_train_function(force=True)


def train_on(model: keras.Model, batch: Any) -> None:
    """One step, which gets the batch as `fit` would give it. `train_on_batch` makes three parts."""
    model.make_train_function()
    model.train_function(iter([batch]))


def train_on_replicas(model: keras.Model, shares: list[Any]) -> Any:
    """As Keras's own function runs `train_step`, and joins the replicas' logs."""
    strategy = model.distribute_strategy
    logs = strategy.run(model.train_step, args=(replicas.batch_of(strategy, shares),))
    return trainer.reduce_per_replica(logs, strategy, reduction="auto")


def has_empty_metrics(model: keras.Model) -> bool:
    """Whether no step has updated them since they were reset."""
    return not any(each.numpy().any() for each in model.metrics_variables)


def as_python(logs: Any) -> dict[str, Any]:
    """As Keras hands a step's logs to the callbacks."""
    return python_utils.pythonify_logs(logs)


def weighing_classes(class_weight: Any) -> Callable[[Any], Any]:
    """What `fit` does to each batch of a dataset for that argument."""
    weigh = tf_dataset_adapter.make_class_weight_map_fn(class_weight)
    return lambda batch: weigh(*batch) if isinstance(batch, tuple | list) else weigh(batch)


def is_compiled(model: keras.Model) -> bool:
    return bool(model.compiled)


def compiled_loss(model: keras.Model) -> Any:
    return model._compile_loss


def way_to_compiled_loss(model: keras.Model) -> tuple[Any, str]:
    """An object, and the name of its method through which Keras's own steps reach that loss."""
    return model._compile_loss, "call"


@contextlib.contextmanager
def swap_losses(compiled: Any, wrap: Callable[[Any, str], Any]) -> Iterator[None]:
    """For a compiled loss that is built."""
    originals = list(compiled._flat_losses)
    compiled._flat_losses[:] = [
        each._replace(loss=wrap(each.loss, each.name if originals[1:] else each.loss.name))
        for each in originals
    ]
    try:
        yield
    finally:
        compiled._flat_losses[:] = originals


def replicas_within(loss: Any) -> int:
    """The number of replicas, as far as a call of the loss itself divides its mean by that."""
    return replicas.count()


def divides_by_weights(model: keras.Model) -> bool:
    """Whether a loss divides by the sum of its sample weights, which may be negative."""
    return any(
        getattr(loss, "reduction", None) == "mean_with_sample_weight"
        for loss in keras.tree.flatten(model.loss)
    )


def store_optimizer(model: keras.Model, optimizer: Any, saved: Any) -> None:
    """Makes `optimizer` the model's, and `saved` the one in the files that it saves."""
    model.optimizer = optimizer
    if hasattr(model, "_compile_config"):
        # It already holds any LossScaleOptimizer, which loading must not add again.
        model._compile_config.config.update(optimizer=saved, auto_scale_loss=False)


@contextlib.contextmanager
def keeping_optimizer(model: keras.Model) -> Iterator[None]:
    """Afterwards the model has its optimizer back, also in the files that it saves."""
    optimizer = model.optimizer
    config = model._compile_config.config if hasattr(model, "_compile_config") else {}
    before = dict(config)
    try:
        yield
    finally:
        model.optimizer = optimizer
        config.clear()
        config.update(before)


def build_symbolically(model: keras.Model, batch_spec: Any) -> None:
    model._symbolic_build(data_batch=batch_spec)


def build_from_first_replica(model: keras.Model, original: Any, **source: Any) -> None:
    """Stands in for `BUILD_METHOD`, which averages replicas' batches and so needs equal shares."""
    strategy, epoch = model.distribute_strategy, source.get("iterator")
    if epoch is None or strategy.num_replicas_in_sync == 1:
        original(**source)
        return
    for *_, batches in epoch:
        original(data_batch=strategy.experimental_local_results(next(batches))[0])
        return


def outside_xla(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """The context in which to make a step function that is not compiled as a whole."""
    return overriding(model, _jit_compile=False)


def forward(model: keras.Model, x: Any, *, training: bool) -> Any:
    """As Keras's own steps call the model."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def loss_of(model: keras.Model, *arguments: Any, training: bool) -> Any:
    """As Keras's own steps call `compute_loss`."""
    return model._compute_loss(*arguments, training=training)


def is_traced_by_fit() -> bool:
    """Whether the graph being traced is a step function that Keras made."""
    name = getattr(graphs.outermost_function_graph(), "name", "")
    return name in ("one_step_on_data", "multi_step_on_iterator")


def is_loss_of_stock_step(loss: Any) -> bool:
    """Whether a traced loss has been multiplied by the replicas, as Keras's step does to log it."""
    products = [op for op in loss.consumers() if op.type == "Mul"]
    return any(
        graphs.constant_value(op.inputs[1]) == replicas.count()
        for op in products
        if op.inputs[1].shape.rank == 0
    )


def stock_model(model: keras.Model) -> type:
    return keras.Model


@functools.cache
def activity_is_averaged() -> bool:
    """Whether this Keras divides an activity regulariser by the number of rows."""
    with tf.init_scope():
        layer = keras.layers.ActivityRegularization(l1=1.0, name="probe", dtype="float32")
        layer(tf.ones([2, 1]))
        return float(layer.losses[0]) == 1.0


def batches_from(iterator: Any, most: int) -> Iterator[Any]:
    """Takes them from what a step function is given."""
    if not isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
        yield from itertools.islice(iterator, most)
        return
    for _ in range(most):
        if not (optional := iterator.get_next_as_optional()).has_value():
            return
        yield optional.get_value()


def with_nones(batch: Any) -> Any:
    """Keras passes None through a dataset as an empty Optional. This puts it back."""
    return tf.nest.map_structure(
        lambda part: None if isinstance(part, tf.experimental.Optional) else part, batch
    )


def local_batches(model: keras.Model, batch: Any) -> list[Any]:
    """As this process's replicas get it from a step function."""
    return list(model.distribute_strategy.experimental_local_results(with_nones(batch)))
