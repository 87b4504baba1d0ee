"""Hands a finished window to any Keras optimizer."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import gradients, replicas
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.frameworks.keras3.optimizers import loss_scale, loss_scaler, unwrapped
from tf_accum.updates.step import Outcome
from tf_accum.windows.window import Gradient, Kind, MicroBatch


class Doubts(dict[int, tf.Tensor]):
    """Scratch: for each variable that may have had only None in this window, whether it had more.

    A graph has to take zeros for such a variable, and zeros would move it through momentum and
    weight decay, where None would not.
    """

    def find(self, batches: Sequence[MicroBatch], held: Any, size: int) -> None:
        """`held` is positive for each variable that had more: a vector, or a list."""
        self.clear()
        doubted = [i for i in range(size) if all(batch.grads[i] is None for batch in batches)]
        if tf.executing_eagerly():
            kinds = np.asarray(held)
            doubted = [i for i in doubted if not kinds[i]]
        flags = {i: held[i] > 0 for i in doubted}
        self.update({i: flag for i, flag in flags.items() if flag is not True})


def forms(*seen: Sequence[Kind]) -> list[Kind]:
    """How to take each tensor, in a graph that gradients of other traces may yet reach."""
    return [
        Kind.SPARSE if Kind.SPARSE in kinds and Kind.DENSE not in kinds else Kind.DENSE
        for kinds in zip(*seen, strict=True)
    ]


def apply(
    optimizer: Any,
    call: Callable[[list[Any], list[Any]], Any],
    variables: Sequence[Any],
    grads: Sequence[Any],
    doubts: Doubts,
    *,
    measure: bool,
    strategy: tf.distribute.Strategy | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Makes one update. Returns its outcome, and its gradient's squared norm if measured.

    `call(grads, variables)` calls the optimizer as the user did.
    Under a strategy, call this across replicas, with gradients that are the same on each.
    """
    first: Sequence[Gradient] = replicas.part_for(strategy, grads, 0)
    scale = loss_scale(optimizer)
    norm = gradients.squared_norm([gradients.distinct_rows(g) for g in first if measure]) / scale**2
    scaler = loss_scaler(optimizer)
    inner, parts = unwrapped(optimizer), optimizers.stepping_parts(optimizer)
    chosen = range(len(variables))
    if tf.executing_eagerly() and parts == [inner] and len(doubts) < len(variables):
        chosen = [i for i in chosen if i not in doubts]  # type: ignore[assignment]
    conditions = [(variables[i], doubts[i]) for i in chosen if i in doubts]
    doubts.clear()

    def update(method: Callable[[list[Any], list[Any]], Any]) -> tf.Tensor:
        def in_replica(own: Sequence[Any]) -> None:
            given = [_given(optimizer, variables[i], own[i]) for i in chosen]
            method(given, [variables[i] for i in chosen])

        with contextlib.ExitStack() as stack:
            for variable, flag in conditions:
                stack.enter_context(optimizers.constraining_only_if(variable, flag))
            for part in parts:
                stack.enter_context(optimizers.without_all_reduce(part))
                if conditions:
                    stack.enter_context(optimizers.only_where(part, conditions))
            if strategy:
                strategy.extended.call_for_each_replica(in_replica, args=(grads,))
            else:
                in_replica(grads)
        return tf.constant(int(Outcome.UPDATED), tf.int64)

    def skip() -> tf.Tensor:
        optimizers.skip_non_finite(scaler)
        return tf.constant(int(Outcome.SKIPPED), tf.int64)

    if scaler is None:
        return update(call), norm
    if optimizers.has_own_apply(scaler):
        # Its own code decides whether to skip, and its count of steps says what it has decided.
        before = optimizers.calls_so_far(inner)
        updated = update(call)
        is_skipped = optimizers.calls_so_far(inner) == before
        return tf.where(is_skipped, tf.constant(int(Outcome.SKIPPED), tf.int64), updated), norm
    apply_finite = functools.partial(optimizers.apply_finite, scaler)
    return tf.cond(gradients.all_finite(first), lambda: update(apply_finite), skip), norm


def _given(optimizer: Any, variable: Any, grad: Gradient) -> Gradient:
    # Each micro-batch has already overwritten it.
    is_overwritten = optimizers.is_overwritten_at_once(optimizer, variable)
    return tf.convert_to_tensor(variable) if is_overwritten else grad
