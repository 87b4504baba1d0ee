"""A window in variables, kept by stock ops."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import gradients
from tf_accum.internals import graphs
from tf_accum.registry import ComponentSpec
from tf_accum.windows import stored
from tf_accum.windows.mutex import Mutex
from tf_accum.windows.portable_checks import Checks, check_batch
from tf_accum.windows.window import (
    Added,
    Counters,
    Gradient,
    Kind,
    MicroBatch,
    Stored,
    Taken,
    Window,
    invalid,
    kinds_of,
    label,
)


class _Variables(tf.Module):
    def __init__(self, specs: Sequence[tf.TensorSpec], num_rows: int, device: str) -> None:
        super().__init__()

        def zeros(shape: Any, dtype: tf.DType) -> tf.Variable:
            return graphs.local_variable(tf.zeros(shape, dtype), dtype)

        self.sums = [zeros(spec.shape, gradients.sum_dtype(spec.dtype)) for spec in specs]
        # The rows of all tensors in turn, then a spare one to mark for input that is left out.
        self.touched = zeros([num_rows + 1], tf.bool)
        self.kinds = zeros([len(specs)], tf.int64)
        self.count, self.dropped, self.global_step = (zeros([], tf.int64) for _ in range(3))
        self.total_weight = zeros([], tf.float64)
        self.closed = zeros([], tf.bool)
        # Calls under XLA that should have raised an error.
        self.refused = zeros([], tf.int64)
        self.mutex = Mutex(device)


class PortableWindow(Window):
    """Sums are dense, with a flag for each row that a sparse gradient has touched."""

    def __init__(self, spec: ComponentSpec) -> None:
        self._specs, self._device = spec.tensors, spec.device
        self._mean = spec.options.get("reduction", "MEAN") == "MEAN"
        heights = [each.shape.as_list()[0] if each.shape.rank else 0 for each in spec.tensors]
        self._first_rows = [0, *itertools.accumulate(heights)]
        self._met_xla = False
        with tf.device(spec.device):
            self.resource = _Variables(spec.tensors, self._first_rows[-1], spec.device)
        self._locked = {
            fn.__name__: self.resource.mutex.guard(fn)
            for fn in (self._add, self._take, self._counters, self._assign, self._read)
        }

    def add(self, batch: MicroBatch) -> Added:
        self._report_refusals()
        # Across replicas there is no current device, and the gradients would go to the first.
        with tf.device(self._device):
            batch, valid = check_batch(batch, self._specs)
            added, closed = self._locked["_add"](batch, valid)
        checks = Checks("Nothing was accumulated.")
        checks.require(~closed, "The accumulator is closed", error=tf.errors.CancelledError)
        with tf.control_dependencies([checks.passed()]):
            return Added(*map(tf.identity, added))

    def would_accept(self, batch: MicroBatch) -> tf.Tensor:
        """Under XLA, whether `add` would count a micro-batch that is not stale."""
        return check_batch(batch, self._specs)[1] & ~self.resource.closed.read_value()

    def _add(self, batch: MicroBatch, valid: tf.Tensor) -> tuple[Added, tf.Tensor]:
        state = self.resource
        grads = [
            tf.IndexedSlices(grad.values, grad.indices, tf.constant(spec.shape.as_list()))
            if isinstance(grad, tf.IndexedSlices)
            else grad
            for grad, spec in zip(batch.grads, self._specs, strict=True)
        ]
        closed = state.closed.read_value()
        valid &= ~closed
        accepted = valid & (batch.local_step >= state.global_step)
        weight = tf.where(accepted, batch.weight, 0)
        factor = tf.where(weight > 0, weight * batch.scale, 0)
        factors = {dtype: tf.cast(factor, dtype) for dtype in (tf.float32, tf.float64)}
        for i, (grad, total) in enumerate(zip(grads, state.sums, strict=True)):
            if grad is None:
                continue
            values = tf.cast(gradients.values_of(grad), total.dtype)
            values = tf.math.multiply_no_nan(values, factors[total.dtype])
            if isinstance(grad, tf.IndexedSlices):
                rows = tf.cast(grad.indices, tf.int64)
                total.scatter_add(tf.IndexedSlices(values, tf.where(valid, rows, 0)))
                marks = tf.where(weight > 0, rows + self._first_rows[i], self._first_rows[-1])
                # A GPU scatters flags only by int32 indices.
                marks = tf.cast(marks, tf.int32) if self._first_rows[-1] <= tf.int32.max else marks
                state.touched.scatter_update(tf.IndexedSlices(tf.ones_like(marks, tf.bool), marks))
            else:
                total.assign_add(values, read_value=False)
        kinds = tf.constant(kinds_of(grads), tf.int64)
        changed = accepted & (kinds != int(Kind.NONE)) & (state.kinds != int(Kind.DENSE))
        state.kinds.assign(tf.where(changed, kinds, state.kinds))
        state.dropped.assign_add(tf.cast(valid & ~accepted, tf.int64))
        self._note_refusal(valid)
        measured = map(gradients.distinct_rows, grads) if batch.measure else []
        return Added(
            accepted,
            tf.identity(state.count.assign_add(tf.cast(accepted, tf.int64))),
            tf.identity(state.total_weight.assign_add(weight)),
            tf.where(weight > 0, gradients.squared_norm(list(measured)), 0),
        ), closed

    def take(self, kinds: Sequence[Kind] | None, num_required: Any, timeout: Any) -> Taken:
        self._report_refusals()
        checks = Checks("Nothing was taken.")
        if num_required is not None:
            num_required = checks.scalar("num_required", num_required, tf.int64)
            timeout = checks.scalar("timeout", timeout, tf.float64)
            checks.require(
                num_required >= 1, "num_required must be at least 1, but is", num_required
            )
            checks.require(timeout >= 0, "timeout must be 0 or more seconds, but is", timeout)
        unwanted = [i for i, kind in enumerate(kinds or []) if kind == Kind.NONE]
        taken, touched, served, closed = self._locked["_take"](
            num_required, checks.passed(), tuple(unwanted)
        )
        if num_required is not None:
            self._explain_refusal(checks, taken, unwanted, served, closed, timeout)
        with tf.control_dependencies([checks.passed()]):
            forms = taken.held_kinds.numpy() if kinds is None else kinds
            grads = [self._in_form(i, form, taken, touched) for i, form in enumerate(forms)]
        return taken._replace(grads=grads)

    def clear(self) -> None:
        self._locked["_take"](None, tf.constant(True), ())

    def _take(self, num_required: Any, valid: tf.Tensor, unwanted: tuple[int, ...]) -> tuple:
        state = self.resource
        count, weight = state.count.read_value(), state.total_weight.read_value()
        kinds, touched = state.kinds.read_value(), state.touched.read_value()
        closed = state.closed.read_value()
        served = tf.constant(True)
        divisor = tf.where(weight > 0, weight, 1) if self._mean else tf.ones_like(weight)
        if num_required is not None:
            served = valid & ((count >= num_required) | (closed & (count > 0)))
            served &= tf.reduce_all(tf.gather(kinds, tf.constant(unwanted, tf.int64)) == 0)
            # Under XLA, which cannot raise, a refused take must not pass for a gradient.
            divisor = tf.where(served, divisor, math.nan)
            self._note_refusal(served)
        divisors = {dtype: tf.cast(divisor, dtype) for dtype in (tf.float32, tf.float64)}
        grads = [
            tf.cast(total / divisors[total.dtype], spec.dtype)
            for total, spec in zip(state.sums, self._specs, strict=True)
        ]
        for variable in (*state.sums, state.touched, state.kinds, state.count, state.total_weight):
            zeros = tf.zeros(variable.shape, variable.dtype)
            rest = zeros if num_required is None else tf.where(served, zeros, variable)
            variable.assign(rest, read_value=False)
        state.global_step.assign_add(tf.cast(served, tf.int64))
        return Taken(grads, kinds, count, weight), touched, served, closed

    def _explain_refusal(
        self,
        checks: Checks,
        taken: Taken,
        unwanted: list[int],
        served: tf.Tensor,
        closed: tf.Tensor,
        timeout: tf.Tensor,
    ) -> None:
        for i in unwanted:
            checks.require(
                taken.held_kinds[i] == 0,
                f"The window holds gradient {label(i, self._specs[i])}, but this take was traced "
                "when that gradient had only ever been None. Trace the take again",
            )
        errors = tf.errors
        checks.require(
            served | ~closed, "The accumulator is closed and empty", error=errors.OutOfRangeError
        )
        checks.require(
            served | closed | (timeout > 0),
            "The take timed out",
            error=errors.DeadlineExceededError,
        )
        checks.require(
            served | closed | (timeout == 0),
            "PortableAccumulator cannot wait for a take, as NativeAccumulator can. It holds fewer "
            "micro-batches than num_required:",
            taken.count,
            error=errors.UnimplementedError,
        )

    def _in_form(self, i: int, kind: int, taken: Taken, touched: tf.Tensor) -> Gradient:
        if kind == Kind.NONE:
            return None
        # XLA fixes shapes, so it cannot give a number of rows that depends on the data.
        if kind == Kind.DENSE or graphs.under_xla():
            return tf.identity(taken.grads[i])
        own = touched[self._first_rows[i] : self._first_rows[i + 1]]
        rows = tf.where(own | (taken.held_kinds[i] == int(Kind.DENSE)))[:, 0]
        shape = tf.constant(self._specs[i].shape.as_list(), tf.int64)
        return tf.IndexedSlices(tf.gather(taken.grads[i], rows), rows, shape)

    def counters(self) -> Counters:
        self._report_refusals()
        return self._locked["_counters"]()

    def _counters(self) -> Counters:
        return Counters(*(getattr(self.resource, name).read_value() for name in Counters._fields))

    def set_global_step(self, step: Any) -> None:
        step = Checks("The step is unchanged.").scalar("new_global_step", step, tf.int64)
        self._locked["_assign"]({"global_step": step})

    def close(self) -> None:
        self._locked["_assign"]({"closed": tf.constant(True)})

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            variables = tf.nest.flatten(getattr(self.resource, name))
            for variable, part in zip(variables, tf.nest.flatten(value), strict=True):
                variable.assign(part)

    def _read(self) -> tuple:
        state = self.resource
        tensors = [v.read_value() for v in (state.kinds, state.touched, *state.sums)]
        return self._counters(), tensors

    def export(self) -> Stored:
        with tf.control_dependencies([self._counters().count]):
            return stored.export_eagerly(self._export)

    def _export(self) -> Stored:
        counters, tensors = self._locked["_read"]()
        kinds, touched, *totals = (np.asarray(tensor) for tensor in tensors)
        sums: list[stored.Sum] = []
        for i, total in enumerate(totals):
            rows = np.flatnonzero(touched[self._first_rows[i] : self._first_rows[i + 1]])
            if kinds[i] == Kind.SPARSE:
                sums.append(stored.Rows(rows, total[rows]))
            else:
                sums.append(total if kinds[i] == Kind.DENSE else None)
        numbers = {name: value.numpy().item() for name, value in counters._asdict().items()}
        return stored.encode(stored.Contents(sums, **numbers), self._specs)

    def load(self, fields: Stored) -> tf.Operation | None:
        return stored.load_eagerly(self._load, fields)

    def _load(self, fields: Stored) -> None:
        contents = stored.decode(fields, self._specs)
        touched = np.zeros(self.resource.touched.shape, bool)
        sums = [np.zeros(v.shape, v.dtype.as_numpy_dtype) for v in self.resource.sums]
        for i, total in enumerate(contents.sums):
            if isinstance(total, stored.Rows):
                sums[i][total.indices] = total.values
                touched[self._first_rows[i] + total.indices] = True
            elif total is not None:
                sums[i] = total
        values = {name: getattr(contents, name) for name in Counters._fields}
        values["kinds"] = [int(stored.kind_of(total)) for total in contents.sums]
        tensors = {name: tf.constant(value, stored.FIELDS[name]) for name, value in values.items()}
        tensors |= {"sums": list(map(tf.constant, sums)), "touched": tf.constant(touched)}
        self._locked["_assign"](tensors)

    def _note_refusal(self, accepted: tf.Tensor) -> None:
        if graphs.under_xla():
            self._met_xla = True
            self.resource.refused.assign_add(tf.cast(~accepted, tf.int64))

    def _report_refusals(self) -> None:
        if self._met_xla and tf.executing_eagerly() and (calls := int(self.resource.refused)):
            self.resource.refused.assign_sub(calls)
            raise invalid(
                f"PortableAccumulator refused {calls} earlier call(s) under XLA, which raises no "
                "errors: a weight was negative or not finite, a row was out of range, the "
                "accumulator was closed, or a take would have had to wait. They changed nothing. "
                "Run without jit_compile to see which."
            )
