"""Replacements for the two accumulators of `tf.compat.v1`."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.accumulators import arguments
from tf_accum.accumulators.base import Accumulator, operation, unconverted
from tf_accum.registry import ComponentSpec, default_registry
from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.native import NativeWindow, slices_of_shape
from tf_accum.windows.window import Kind, MicroBatch


class SparseGradient(NamedTuple):
    indices: tf.Tensor
    values: tf.Tensor
    shape: tf.Tensor


class _OneTensor(Accumulator):
    def __init__(
        self,
        dtype: Any,
        shape: tf.TensorShape,
        shared_name: str | None,
        name: str | None,
        reduction: str,
        component: str | type | None,
        **options: Any,
    ) -> None:
        self._dtype, self._shape = tf.as_dtype(dtype), shape
        self._name = name or "conditional_accumulator"
        in_session = not tf.compat.v1.executing_eagerly_outside_functions()
        spec = ComponentSpec(
            self._name,
            "Accumulate",
            tensors=(tf.TensorSpec(shape, self._dtype),),
            device="" if in_session else arguments.current_device(),
            options={
                "reduction": reduction,
                "shared_name": shared_name,
                "op_name": name,
                **options,
            },
        )
        super().__init__(LazyWindow(spec, default_registry, arguments.component_name(component)))
        if in_session:
            # The op belongs under the scopes that are open now.
            self._name = self.accumulator_ref.op.name.split("/")[-1]
        elif shared_name:
            self._window.workspace(settle=True)

    @property
    def accumulator_ref(self) -> tf.Tensor:
        """The resource handle, which `tf_accum.raw_ops` take."""
        window = self._window.window(settle=True)
        if not isinstance(window, NativeWindow):
            raise tf.errors.UnimplementedError(
                None, None, f"{self.component} has no accumulator_ref: NativeAccumulator has."
            )
        return window.handle

    @property
    def name(self) -> str:
        return self._name

    @property
    def dtype(self) -> tf.DType:
        return self._dtype

    def _apply(self, grad: Any, local_step: Any, name: str | None, weight: Any) -> Any:
        batch = MicroBatch(
            [grad], arguments.real("weight", weight), local_step=arguments.local_step(local_step)
        )
        return operation(self._window.add(batch).count, name)

    def _take(self, kind: Kind, num_required: Any, timeout: Any) -> Any:
        required = arguments.integer("num_required", num_required)
        return self._window.take([kind], required, arguments.timeout(timeout)).grads[0]


def _checked(reduction_type: Any) -> str:
    if reduction_type not in ("MEAN", "SUM"):
        raise ValueError(f'reduction_type must be "MEAN" or "SUM", but is {reduction_type!r}.')
    return reduction_type


class ConditionalAccumulator(_OneTensor):
    """Accumulates one dense gradient, in a Session, eagerly or in a `tf.function`.

    Unlike the stock class, it takes an omitted `local_step` to be fresh, where the stock default
    of 0 drops every gradient after the first take.

    Args:
        dtype: float16, bfloat16, float32 or float64.
        shape: What is known of the shape. The first gradient of each window fixes the rest.
        shared_name: Accumulators of one shared name on one device share their window.
        name: The name of the op.
        reduction_type: "MEAN" or "SUM".
        component: The name of a component to use in place of the registry's choice.

    Example:
        >>> accumulator = tf_accum.ConditionalAccumulator(tf.float32, shape=[2])
        >>> accumulator.apply_grad([1.0, 2.0])
        >>> accumulator.apply_grad([3.0, 4.0])
        >>> accumulator.take_grad(2).numpy()
        array([2., 3.], dtype=float32)
    """

    def __init__(
        self,
        dtype: Any,
        shape: Any = None,
        shared_name: str | None = None,
        name: str | None = "conditional_accumulator",
        reduction_type: str = "MEAN",
        *,
        component: str | type | None = None,
    ) -> None:
        reduction = _checked(reduction_type)
        super().__init__(dtype, tf.TensorShape(shape), shared_name, name, reduction, component)

    @unconverted
    def apply_grad(
        self, grad: Any, local_step: Any = None, name: str | None = None, *, weight: Any = 1.0
    ) -> tf.Operation | None:
        """Adds `weight * grad`, or drops it if `local_step` is below the global step."""
        grad = tf.convert_to_tensor(grad, self._dtype)
        if not grad.shape.is_compatible_with(self._shape):
            raise ValueError(
                f"grad has shape {grad.shape}, which is incompatible with the accumulator's "
                f"{self._shape}. Nothing was accumulated."
            )
        return self._apply(grad, local_step, name, weight)

    @unconverted
    def take_grad(
        self, num_required: Any, name: str | None = None, *, timeout: Any = None
    ) -> tf.Tensor:
        """Waits for `num_required` gradients, at most `timeout` seconds, and takes them all."""
        grad = self._take(Kind.DENSE, num_required, timeout)
        return grad if name is None else tf.identity(grad, name=name)


class SparseConditionalAccumulator(_OneTensor):
    """Accumulates one sparse gradient. Its arguments are those of `ConditionalAccumulator`.

    As in the stock class, "MEAN" divides each row by the number, or weight, of the gradients that
    touched that row. This is not the large batch's mean, which `GradientAccumulator` gives. And
    `shape` gives the first sizes of a gradient, which may have more axes.

    Example:
        >>> accumulator = tf_accum.SparseConditionalAccumulator(tf.float32, shape=[1000, 2])
        >>> accumulator.apply_grad([7], [[1.0, 2.0]])
        >>> accumulator.take_grad(1).indices.numpy()
        array([7])
    """

    def __init__(
        self,
        dtype: Any,
        shape: Any = None,
        shared_name: str | None = None,
        name: str | None = "sparse_conditional_accumulator",
        reduction_type: str = "MEAN",
        *,
        component: str | type | None = None,
    ) -> None:
        reduction = "ROW_MEAN" if _checked(reduction_type) == "MEAN" else "SUM"
        shape = tf.TensorShape(shape)
        # A scalar has no rows, so the stock class reads this as an unknown shape.
        known = tf.TensorShape(None) if shape.rank == 0 else shape
        super().__init__(
            dtype, known, shared_name, name, reduction, component, shapes_are_prefixes=True
        )
        # A graph's take has the declared rank, unless an earlier gradient may have had another.
        self._may_hold_more_axes = self._rank_is_fixed = False

    def _noting_rank(self, values: tf.Tensor) -> tf.Tensor:
        rank, declared = values.shape.rank, self._shape.rank
        if declared is None or (rank is not None and rank <= declared):
            return values
        if not self._rank_is_fixed:
            self._may_hold_more_axes = True
        elif rank is not None:
            raise ValueError(
                f"grad_values has shape {values.shape}, but a graph already takes gradients of "
                f"rank {declared} from this accumulator. Declare a shape with all the axes, or "
                "apply before you take. Nothing was accumulated."
            )
        return tf.ensure_shape(values, [None] * declared) if self._rank_is_fixed else values

    @unconverted
    def apply_grad(
        self,
        grad_indices: Any,
        grad_values: Any,
        grad_shape: Any = None,
        local_step: Any = None,
        name: str | None = None,
        *,
        weight: Any = 1.0,
    ) -> tf.Operation | None:
        """Adds rows, which may be unsorted and repeat, unless `local_step` is stale."""
        grad = tf.IndexedSlices(
            self._noting_rank(tf.convert_to_tensor(grad_values, self._dtype)),
            tf.convert_to_tensor(arguments.integer("grad_indices", grad_indices), tf.int64),
            None
            if grad_shape is None
            else tf.convert_to_tensor(arguments.integer("grad_shape", grad_shape), tf.int64),
        )
        return self._apply(grad, local_step, name, weight)

    @unconverted
    def apply_indexed_slices_grad(
        self,
        grad: tf.IndexedSlices,
        local_step: Any = None,
        name: str | None = None,
        *,
        weight: Any = 1.0,
    ) -> tf.Operation | None:
        """`apply_grad` for a `tf.IndexedSlices`."""
        if not all(hasattr(grad, part) for part in ("indices", "values", "dense_shape")):
            raise TypeError(
                f"grad must be a tf.IndexedSlices, but is a {type(grad).__name__}. Nothing was "
                "accumulated."
            )
        parts = grad.indices, grad.values, grad.dense_shape
        return self.apply_grad(*parts, local_step, name, weight=weight)

    @unconverted
    def take_grad(
        self, num_required: Any, name: str | None = None, *, timeout: Any = None
    ) -> SparseGradient:
        """Waits for `num_required` gradients, and gives sorted `indices`, `values` and `shape`."""
        grad = self.take_indexed_slices_grad(num_required, name, timeout=timeout)
        return SparseGradient(grad.indices, grad.values, grad.dense_shape)

    @unconverted
    def take_indexed_slices_grad(
        self, num_required: Any, name: str | None = None, *, timeout: Any = None
    ) -> tf.IndexedSlices:
        """`take_grad`, as a `tf.IndexedSlices`."""
        grad = self._take(Kind.SPARSE, num_required, timeout)
        if not isinstance(grad, tf.IndexedSlices):  # Under XLA every row is given.
            shape = tf.shape(grad, tf.int64)
            grad = tf.IndexedSlices(grad, tf.range(shape[0]), shape)
        elif self._shape.rank and not (tf.executing_eagerly() or self._may_hold_more_axes):
            self._rank_is_fixed = True
            checked = tf.ensure_shape(grad.values, [None] * self._shape.rank)
            grad = slices_of_shape(checked, grad.indices, self._shape)
        values = grad.values if name is None else tf.identity(grad.values, name=name)
        return tf.IndexedSlices(values, grad.indices, grad.dense_shape)
