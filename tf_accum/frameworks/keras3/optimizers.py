"""Keras 3's optimizers and variables."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.saving import keras_saveable

from tf_accum.frameworks import kinds
from tf_accum.overrides import overriding

_STOCK_DECAY = keras.optimizers.Optimizer._apply_weight_decay
# The attribute that holds the strategy in whose scope an optimizer was made.
STRATEGY = "_distribution_strategy"
_NO_CLIPPING = ("none", 0.0)
_WAYS_IN = "apply_gradients", "apply", "check_finite"


class Saveable(keras_saveable.KerasSaveable):
    """Keras's files store one that is an optimizer's attribute, after the optimizer's own state."""

    def _obj_type(self) -> str:
        return "Operation"


def backend_variable(variable: Any) -> Any:
    """The `tf.Variable` inside a Keras variable. `value` would give a cast of it in some scopes."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def name_of(variable: Any) -> str:
    """What messages call a variable of either kind."""
    name = getattr(variable, "path", None) or getattr(variable, "name", None) or "unnamed"
    return name.removesuffix(":0")


def loss_scaler(optimizer: Any) -> Any:
    """`optimizer` if it is a LossScaleOptimizer, or None."""
    return optimizer if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else None


def scaled_as(scaler: Any, optimizer: Any) -> Any:
    """`optimizer`, in a new LossScaleOptimizer with the settings of `scaler`."""
    return keras.optimizers.LossScaleOptimizer(
        optimizer, scaler.initial_scale, scaler.dynamic_growth_steps
    )


def unwrapped(optimizer: Any) -> Any:
    return optimizer.inner_optimizer if loss_scaler(optimizer) else optimizer


def loss_scale(optimizer: Any) -> Any:
    """What the optimizer multiplies the loss by now: a Python float or a float64 scalar."""
    scale = optimizer.scale_loss(1.0)
    return tf.cast(scale, tf.float64) if tf.is_tensor(scale) else float(scale)


def variables_of(optimizer: Any) -> list[Any]:
    return list(optimizer.variables)


def clips_on_each_replica(optimizer: Any) -> bool:
    """Whether it clips gradients, and does so before it adds up those of the replicas."""
    return clips(optimizer) and not accumulates(optimizer)


def accumulates(optimizer: Any) -> bool:
    """Whether it has `gradient_accumulation_steps`, and so a window of its own."""
    return any(part.gradient_accumulation_steps for part in stepping_parts(optimizer))


def has_just_stepped(optimizer: Any) -> Any:
    """Whether its latest call has moved weights, and not only added to its own accumulators."""
    if not accumulates(optimizer):
        return True
    return tf.reduce_any(
        [
            calls_so_far(part) % (part.gradient_accumulation_steps or 1) == 0
            for part in stepping_parts(optimizer)
        ]
    )


def calls_so_far(optimizer: Any) -> tf.Tensor:
    """Its `iterations`, but with the calls that only added to its own accumulators."""
    return tf.convert_to_tensor(optimizer._iterations)


def stepping_parts(optimizer: Any) -> list[Any]:
    """The optimizers that move the weights: those within a loss scaler and a MultiOptimizer."""
    inner = unwrapped(optimizer)
    return list(getattr(inner, "optimizers", [inner]))


def has_own_apply(optimizer: Any) -> bool:
    """Whether a subclass or the instance replaces a method that gradients pass on their way in."""
    methods = (getattr(optimizer, name, None) for name in _WAYS_IN)
    return not all(kinds.is_stock(method) for method in methods if method is not None)


def clips(optimizer: Any) -> bool:
    return _own_clipping(unwrapped(optimizer)) != _NO_CLIPPING


def clipped(optimizer: Any, grads: Sequence[Any]) -> list[Any]:
    """For gradients that have no loss scale."""
    own = iter(unwrapped(optimizer)._clip_gradients([g for g in grads if g is not None]))
    return [None if grad is None else next(own) for grad in grads]


def without_clipping(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    return overriding(unwrapped(optimizer), _clip_gradients=_unclipped)


def _unclipped(grads: Sequence[Any]) -> list[Any]:
    return list(grads)


def clipping(optimizer: Any) -> tuple[str, Any]:
    """How it would clip now: by "norm", "global_norm", "value" or "none"; and the limit."""
    return _NO_CLIPPING if optimizer._clip_gradients is _unclipped else _own_clipping(optimizer)


def norm_of_slices(optimizer: Any) -> tuple[Any, bool] | None:
    """The limit of a clipping that counts each slice of a sparse gradient, whatever its id.

    Beside it, whether the norm is of all gradients together. Here that one adds up slices first.
    """
    kind, limit = _own_clipping(unwrapped(optimizer))
    return (limit, False) if kind == "norm" and not accumulates(optimizer) else None


def _own_clipping(optimizer: Any) -> tuple[str, Any]:
    limits = {
        "norm": optimizer.clipnorm,
        "global_norm": optimizer.global_clipnorm,
        "value": optimizer.clipvalue,
    }
    return next(((k, v) for k, v in limits.items() if v and v > 0), _NO_CLIPPING)


def is_linear(optimizer: Any) -> bool:
    """Whether it is known to treat a row's slices as it would their sum."""
    inner = unwrapped(optimizer)
    return type(inner) is keras.optimizers.SGD and not (clips(inner) or replaced_methods(inner))


def replaced_methods(optimizer: Any) -> list[str]:
    """Those that the user has set on the instance."""
    names = [name for name, value in vars(optimizer).items() if value is not _unclipped]
    return [name for name in names if callable(getattr(type(optimizer), name, 0))]


def parts_of(optimizer: Any) -> dict[str, Any]:
    """The attributes that hold other optimizers, which Keras's files store by those names."""
    names = ("inner_optimizer", "_inner_optimizers", "optimizers")
    return {name: getattr(optimizer, name) for name in names if hasattr(optimizer, name)}


def is_overwritten(variable: Any) -> bool:
    """Whether the variable's gradient is its next value, as with the scales of float8 layers."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def is_overwritten_at_once(optimizer: Any, variable: Any) -> bool:
    """Keras's own accumulation overwrites such a variable only when it steps."""
    return is_overwritten(variable) and not accumulates(optimizer)


def built_variables(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def strategy_of(optimizer: Any) -> tf.distribute.Strategy:
    return getattr(optimizer, STRATEGY)


def has_schedule(optimizer: Any) -> bool:
    return not isinstance(optimizer._learning_rate, keras.Variable)


def decays(optimizer: Any, variable: Any) -> bool:
    return optimizer.weight_decay is not None and bool(optimizer._use_weight_decay(variable))


def slots(optimizer: Any, *names: str) -> list[Any]:
    """Every variable's slot of the first name, then of the next. Raises LookupError for a lack."""
    found: list[Any] = []
    for name in names:
        ending = f"_{name}"
        own = [slot for slot in optimizer.variables if slot.name.endswith(ending)]
        if len(own) != len(optimizer._trainable_variables):
            raise LookupError(f"the optimizer was not built with a slot named {name}")
        found += own
    return found


def apply_finite(scaler: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
    """What a LossScaleOptimizer does with gradients that it has found finite."""
    scaler._stateful_handle_finite_grads(grads, variables)


def skip_non_finite(scaler: Any) -> None:
    scaler._stateful_handle_non_finite_grads()


def without_all_reduce(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """For gradients that are already summed over replicas."""
    return overriding(optimizer, _all_reduce_sum_gradients=list)


def only_where(
    optimizer: Any, conditions: Sequence[tuple[Any, Any]]
) -> contextlib.AbstractContextManager[None]:
    """Has `optimizer` step and decay each listed variable only if its condition is true."""
    flags: Mapping[Any, Any] = {optimizer._var_key(v): flag for v, flag in conditions}
    step, decay = optimizer.update_step, optimizer._apply_weight_decay

    def guarded(variable: Any, action: Callable[[], Any]) -> None:
        def run() -> None:
            action()

        flag = flags.get(optimizer._var_key(variable))
        if flag is None:
            run()
        else:
            tf.cond(flag, run, lambda: None)

    def update_step(gradient: Any, variable: Any, learning_rate: Any) -> None:
        guarded(variable, lambda: step(gradient, variable, learning_rate))

    def decay_each(strategy: tf.distribute.Strategy, variables: Sequence[Any]) -> None:
        run = strategy.extended.call_for_each_replica
        for variable in variables:
            guarded(variable, functools.partial(run, functools.partial(decay, [variable])))

    def apply_weight_decay(variables: Sequence[Any]) -> None:
        # Decay merges the replicas, which it cannot do from inside a replica's own branch.
        is_own = type(optimizer)._apply_weight_decay is not _STOCK_DECAY
        if is_own or optimizer.weight_decay is not None:
            tf.distribute.get_replica_context().merge_call(lambda s: decay_each(s, variables))

    return overriding(optimizer, update_step=update_step, _apply_weight_decay=apply_weight_decay)


def constraining_only_if(variable: Any, flag: Any) -> contextlib.AbstractContextManager[None]:
    constraint = variable.constraint
    if constraint is None:
        return contextlib.nullcontext()
    return overriding(variable, _constraint=lambda value: tf.where(flag, constraint(value), value))
