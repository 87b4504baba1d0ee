"""A window in the op library's resource."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum.native import raw_ops
from tf_accum.registry import ComponentSpec
from tf_accum.windows import interrupts, stored
from tf_accum.windows.window import (
    Added,
    Counters,
    Gradient,
    Kind,
    MicroBatch,
    Stored,
    Taken,
    Window,
    kinds_of,
)

_AS_HELD = 3
# The ops' inputs that are numbers in host memory.
_HOST_INPUTS = dict.fromkeys(("local_step", "num_required", "steps"), tf.int64) | dict.fromkeys(
    ("weight", "scale", "timeout", "weight_per_update", "loss_scale", "hyperparameters"), tf.float64
)


def host_of(device: str) -> str:
    return tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0).to_string()


def batch_arguments(batch: MicroBatch) -> dict[str, Any]:
    """A micro-batch as the ops take it."""
    kinds = kinds_of(batch.grads)
    values = [grad for grad in batch.grads if grad is not None]
    indices, shapes = [], []
    if Kind.SPARSE in kinds:
        sparse = [grad for grad in values if isinstance(grad, tf.IndexedSlices)]
        values = [grad.values if isinstance(grad, tf.IndexedSlices) else grad for grad in values]
        indices = [grad.indices for grad in sparse]
        if all(grad.dense_shape is not None for grad in sparse):
            shapes = [grad.dense_shape for grad in sparse]
    return {
        "weight": batch.weight,
        "scale": batch.scale,
        "values": values,
        "indices": indices,
        "dense_shapes": shapes,
        "kinds": kinds,
        "measure": batch.measure,
    }


class _Resource(tf.saved_model.experimental.TrackableResource):
    """The handle, in the form that a SavedModel can store and make anew."""

    def __init__(self, spec: ComponentSpec) -> None:
        # Left to the placer, it could land on a GPU whose kernels have not been checked.
        super().__init__(device=spec.device or "/device:CPU:0")
        self._spec = spec

    def _create_resource(self) -> tf.Tensor:
        spec = self._spec
        # A Session runs this op in every step, so there the node must keep the accumulator.
        runs_once = tf.executing_eagerly() or tf.inside_function()
        named = all(tensor.name for tensor in spec.tensors)
        return raw_ops.ConditionalAccumulator(
            dtypes=[tensor.dtype for tensor in spec.tensors],
            shapes=[tensor.shape for tensor in spec.tensors],
            labels=[tensor.name for tensor in spec.tensors] if named else [],
            reduction=spec.options.get("reduction", "MEAN"),
            shared_name=spec.options.get("shared_name") or "",
            owner="handle" if runs_once else "node",
            shapes_are_prefixes=spec.options.get("shapes_are_prefixes", False),
            name=spec.options.get("op_name"),
        )

    def _serialize_to_tensors(self) -> Stored:
        return raw_ops.AccumulatorExport(handle=self.resource_handle)._asdict()

    def _restore_from_tensors(self, restored_tensors: Stored) -> tf.Operation | None:
        return raw_ops.AccumulatorImport(handle=self.resource_handle, **restored_tensors)


class NativeWindow(Window):
    def __init__(self, spec: ComponentSpec) -> None:
        self._specs = spec.tensors
        self._dtypes = [tensor.dtype for tensor in spec.tensors]
        self._may_be_longer = spec.options.get("shapes_are_prefixes", False)
        self.resource = _Resource(spec)
        self.handle = self.resource.resource_handle
        self._host = None if spec.device in ("", host := host_of(spec.device)) else host

    def call(self, op: Any, **arguments: Any) -> Any:
        """Runs an op on this window."""
        if self._host:
            # A constant made on the GPU is copied back only after all the work queued there.
            with tf.device(self._host):
                for name in arguments.keys() & _HOST_INPUTS.keys():
                    arguments[name] = tf.convert_to_tensor(arguments[name], _HOST_INPUTS[name])
        return op(handle=self.handle, **arguments)

    def add(self, batch: MicroBatch) -> Added:
        arguments = batch_arguments(batch)
        return Added(*self.call(raw_ops.AccumulatorApply, local_step=batch.local_step, **arguments))

    def take(self, kinds: Sequence[Kind] | None, num_required: Any, timeout: Any) -> Taken:
        wanted = [_AS_HELD] * len(self._specs) if kinds is None else list(map(int, kinds))

        def run(seconds: Any) -> Any:
            return self.call(
                raw_ops.AccumulatorTake,
                num_required=1 if num_required is None else num_required,
                timeout=seconds,
                dtypes=self._dtypes,
                kinds=wanted,
            )

        taken = run(0.0) if num_required is None else interrupts.wait(run, timeout)
        given = taken.held_kinds.numpy().tolist() if kinds is None else wanted
        grads = self._gradients(taken, given)
        return Taken(grads, taken.held_kinds, taken.count, taken.total_weight)

    def _gradients(self, taken: Any, kinds: list[int]) -> list[Gradient]:
        grads: list[Gradient] = list(taken.values)
        sparse = [i for i, kind in enumerate(kinds) if kind == Kind.SPARSE]
        for i, kind in enumerate(kinds):
            if kind == Kind.NONE:
                grads[i] = None
            elif kind == Kind.DENSE and not tf.executing_eagerly():
                taken.values[i].set_shape(self._specs[i].shape)
        if len(sparse) > 1:
            rows = tf.split(taken.rows, tf.gather(taken.row_counts, sparse), num=len(sparse))
        else:
            rows = [taken.rows] * len(sparse)
        for i, indices in zip(sparse, rows, strict=True):
            slices = _open_slices if self._may_be_longer else slices_of_shape
            grads[i] = slices(taken.values[i], indices, self._specs[i].shape)
        return grads

    def counters(self) -> Counters:
        return Counters(*raw_ops.AccumulatorCounters(handle=self.handle))

    def set_global_step(self, step: Any) -> tf.Operation | None:
        return raw_ops.AccumulatorSetGlobalStep(handle=self.handle, new_global_step=step)

    def close(self) -> tf.Operation | None:
        return raw_ops.AccumulatorClose(handle=self.handle)

    def export(self) -> Stored:
        return self.resource._serialize_to_tensors()

    def load(self, fields: Stored) -> tf.Operation | None:
        if tf.executing_eagerly():
            fields = stored.check_fields(fields)
        return self.resource._restore_from_tensors(fields)


def slices_of_shape(
    values: tf.Tensor, indices: tf.Tensor, shape: tf.TensorShape
) -> tf.IndexedSlices:
    """Tells the graph all that `shape` does."""
    if shape.rank:
        values.set_shape([None, *shape[1:]])
    if shape.is_fully_defined():
        return tf.IndexedSlices(values, indices, tf.constant(shape.as_list(), tf.int64))
    return _open_slices(values, indices, shape)


def _open_slices(values: tf.Tensor, indices: tf.Tensor, shape: tf.TensorShape) -> tf.IndexedSlices:
    """The dense shape begins with -1 where the number of rows was never declared."""
    declared = shape.as_list()[0] if shape.rank else None
    rows = tf.constant([-1 if declared is None else declared], tf.int64)
    return tf.IndexedSlices(values, indices, tf.concat([rows, tf.shape(values, tf.int64)[1:]], 0))
