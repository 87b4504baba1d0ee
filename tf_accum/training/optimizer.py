"""A Keras optimizer that updates once a window."""

from collections.abc import Iterable, Mapping
from operator import methodcaller
from typing import Any

import keras
import tensorflow as tf

from tf_accum import flags
from tf_accum.accumulators import arguments
from tf_accum.accumulators.base import unconverted
from tf_accum.frameworks.keras3.optimizers import (
    loss_scaler,
    parts_of,
    stepping_parts,
    strategy_of,
    unwrapped,
)
from tf_accum.hooks.gradient_hooks import HasHooks, Hooks
from tf_accum.internals import checkpoints
from tf_accum.overrides import overriding
from tf_accum.registry import Registry, declared, default_registry
from tf_accum.training import optimizer_config, turns
from tf_accum.training.accumulation import Accumulation, Settings
from tf_accum.training.caller import Caller, Form
from tf_accum.training.keras_window import KerasComponentState, KerasWindow
from tf_accum.training.optimizer_call import OptimizerCall
from tf_accum.training.unloaded import Unloaded
from tf_accum.training.window_size import Steps, WindowSize
from tf_accum.windows import saving
from tf_accum.windows.window import Gradient, MicroBatch


@keras.saving.register_keras_serializable(package="tf_accum")
class AccumulatingOptimizer(keras.optimizers.Optimizer, HasHooks):
    """Wraps a Keras optimizer, and gives it one gradient for each window of micro-batches.

    Everything that belongs to an update happens once an update: `iterations`, the schedule,
    clipping, weight decay, the moving average and loss scaling. The rest is the wrapped
    optimizer's: attributes such as `beta_1`, methods, the entries of `get_config`, and the answer
    of `isinstance`. An update calls its `apply` or `apply_gradients`, whichever was called here.

    Args:
        optimizer: Any Keras optimizer. A LossScaleOptimizer goes inside this one, not outside.
        steps: The micro-batches in a window, or a function from the number of updates to that.
        weight_per_update: Update once the window has this much weight, or `steps` if sooner.
        reduction: "mean" gives sum(weight * grad) / sum(weight); "sum" gives the numerator.
        noise_scale: Measure gradient norms, for `statistics`.
        component: The name of a component, of either stage, to use in place of the registry's
            choice.
        registry: Where to choose from.
        name: The optimizer's name.

    Example:
        >>> optimizer = tf_accum.AccumulatingOptimizer(keras.optimizers.AdamW(), steps=8)
        >>> for x, y in micro_batches:
        ...     optimizer.apply(gradients(x, y), model.trainable_variables, weight=len(x))
        >>> optimizer.flush()
    """

    # The base constructor is not called: its variables and settings are the wrapped optimizer's.
    def __init__(
        self,
        optimizer: Any,
        steps: Steps = None,
        *,
        weight_per_update: float | None = None,
        reduction: str = "mean",
        noise_scale: bool = False,
        component: str | type | None = None,
        registry: Registry = default_registry,
        name: str = "accumulating_optimizer",
    ) -> None:
        check_backend()
        flags.check(noise_scale=noise_scale)
        settings = Settings(
            WindowSize(steps, weight_per_update),
            arguments.reduction(reduction),
            arguments.component_name(component),
            registry,
            noise_scale,
        )
        optimizer = _checked(optimizer)
        accumulation = Accumulation(name, optimizer, settings, strategy_of(optimizer))
        self.__dict__.update(
            name=name,
            window=KerasWindow(accumulation.placement.stored),
            component_state=KerasComponentState(accumulation.declared),
            _accumulation=accumulation,
            _saver=saving.WindowSaver(accumulation.placement.stored),
            _caller=Caller(),
        )

    @unconverted
    def apply(
        self,
        grads: Iterable[Any],
        variables: Iterable[Any] | None = None,
        *args: Any,
        weight: Any = None,
        trace: dict[str, Any] | None = None,
        trainable_variables: Iterable[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Adds one micro-batch, and updates if that fills the window.

        Args:
            grads: For each variable, a tensor, `tf.IndexedSlices` or None.
            variables: Any of those that the optimizer was built for; by default all of them.
            weight: What the micro-batch's loss was divided by. By default 1; or, in the
                `train_step` of a model given to `accumulate`, the divisor of its compiled loss.
            trace: A dict for the components to fill with what they did.
            trainable_variables: Keras's name for `variables`.
            *args, **kwargs: For a wrapped optimizer whose own `apply` takes more.
        """
        form = self._caller.take_form(by_keyword=trainable_variables is not None)
        variables = trainable_variables if variables is None else variables
        variables = None if variables is None else arguments.listed("variables", variables)
        self._add(grads, OptimizerCall("apply", variables, args, kwargs), form, weight, trace)

    @unconverted
    def apply_gradients(
        self,
        pairs: Iterable[tuple[Any, Any]] = (),
        *args: Any,
        weight: Any = None,
        grads_and_vars: Iterable[tuple[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> Any:
        """`apply` for (gradient, variable) pairs, which Keras calls `grads_and_vars`.

        Returns:
            `iterations`.
        """
        pairs = pairs if grads_and_vars is None else grads_and_vars
        self._caller.note_pairs(pairs)
        form, pairs = self._caller.take_form(by_keyword=False), list(pairs)
        call = OptimizerCall("apply_gradients", [variable for _, variable in pairs], args, kwargs)
        self._add([grad for grad, _ in pairs], call, form, weight, None)
        return self.iterations

    def _add(self, grads: Any, call: OptimizerCall, form: Form, weight: Any, trace: Any) -> None:
        accumulation = self._accumulation
        if accumulation.calls.is_repeating:
            # As after `model.optimizer.apply = logged(model.optimizer.apply)`, which has set that
            # on the wrapped optimizer. What it wraps is the method of that one's class.
            call.make(accumulation.optimizer, list(grads), call.variables, of_class=True)
            return
        call.check(accumulation.optimizer, spans_batches=accumulation.spans_batches)
        grads = self._in_order(grads, call.variables)
        if weight is not None:
            weight = arguments.real("weight", weight)
        receiver = accumulation.receiver
        if any(grad is None for grad in grads):
            self._check_missing(grads, in_train_step=receiver is not None)
        accumulation.calls.note(call)
        with turns.taking(accumulation, grads, self._caller.tell):
            if receiver is not None:
                receiver.receive(grads, weight, trace, has_tensors=call.has_tensors)
            else:
                scaled = loss_scaler(accumulation.optimizer) is not None
                weighed = self._caller.weigh(weight, form, has_scaler=scaled)
                accumulation.add(accumulation.contribution(MicroBatch(grads, *weighed), trace))

    @unconverted
    def flush(self) -> None:
        """Updates with what is in the window, divided by its own weight. Empty, it does nothing."""
        self._accumulation.flush()

    @unconverted
    def discard(self) -> None:
        """Empties the window, and moves no weight: as after a `fit` that failed half way."""
        self._accumulation.discard()

    @unconverted
    def num_accumulated(self) -> tf.Tensor:
        """The number of micro-batches that wait for the next update."""
        return self._accumulation.count()

    def statistics(self) -> dict[str, float]:
        """Returns those of "gradient_norm", "noise_scale" and "suggested_steps" that are known."""
        if self._accumulation.noise is None:
            raise ValueError("Nothing is measured unless you pass noise_scale=True.")
        return self._accumulation.noise.report()

    @property
    def steps(self) -> Steps:
        return self._accumulation.settings.size.steps

    @property
    def components(self) -> tuple[str, str]:
        """The names of the components that accumulate and update."""
        return self._accumulation.components()

    def explain(self) -> str:
        """Says which components are in use, and why each of the others is not."""
        return self._accumulation.explain()

    def _in_order(self, grads: Iterable[Any], variables: list[Any] | None) -> list[Gradient]:
        accumulation = self._accumulation
        if variables is None:
            return accumulation.variables.gradients(grads)
        return accumulation.build(variables).arrange(grads, variables)

    def _check_missing(self, grads: list[Gradient], in_train_step: bool) -> None:
        """Keras would complain of these; but here another micro-batch may have what one lacks."""
        windows, specs = self._accumulation.placement.windows, self._accumulation.variables.specs
        never = [
            specs[i].name
            for i, grad in enumerate(grads)
            if grad is None and not any(window.seen[i] for window in windows)
        ]
        if len(never) == len(grads) and in_train_step:
            raise ValueError("No gradients provided for any variable. Is the loss differentiable?")
        if len(never) == len(grads) or (never and in_train_step):
            self._caller.tell(f"Gradients do not exist for variables {never}.", UserWarning)

    def _hooks(self) -> Hooks:
        return self._accumulation.hooks

    def _check_hooked(self, variable: Any) -> None:
        if self.built:
            self._accumulation.variables.index(variable)

    # The rest of a Keras optimizer's interface is the wrapped optimizer's.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` asks after the real type, and what Keras serializes this as."""
        if "_accumulation" not in vars(self):
            return type(self)
        return optimizer_config.class_of(type(self), self._accumulation)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_self_")) or "_accumulation" not in vars(self):
            raise AttributeError(name)
        if name == "inner_optimizer":
            return unwrapped(self._accumulation.optimizer)
        return getattr(self._owner_of(name), name)

    def __dir__(self) -> list[str]:
        # Keras saves what it finds here. A file that names the wrapped optimizer needs its parts.
        accumulation = self._accumulation
        parts = [] if accumulation.spans_batches else parts_of(accumulation.optimizer)
        names = dict.fromkeys([*dir(type(self)), *vars(self), *parts])
        # It also reads every name, and reading "components" would build the op library.
        return [name for name in names if name != "components"]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name.startswith("_self_") or hasattr(checkpoints.Trackable, name):
            object.__setattr__(self, name, value)
        elif name in ("steps", "components"):
            raise AttributeError(f"{name} is fixed. Call tf_accum.accumulate, or wrap anew.")
        else:
            self._caller.note_setting(name, value)
            setattr(self._owner_of(name), name, value)

    def _owner_of(self, name: str) -> Any:
        outer = self._accumulation.optimizer
        inner = unwrapped(outer)
        is_outer = name in ("built", "apply", "apply_gradients") or not hasattr(inner, name)
        return outer if is_outer else inner

    @property
    def iterations(self) -> Any:
        return self._accumulation.optimizer.iterations

    @property
    def learning_rate(self) -> Any:
        return self._accumulation.optimizer.learning_rate

    @property
    def variables(self) -> list[Any]:
        return self._accumulation.optimizer.variables

    def build(self, variables: Iterable[Any]) -> None:
        if variables := arguments.listed("variables", variables):
            self._accumulation.build(variables)

    def scale_loss(self, loss: Any) -> Any:
        if self._accumulation.receiver is None:
            self._caller.note_scaling(loss)
        return self._accumulation.optimizer.scale_loss(loss)

    def finalize_variable_values(self, var_list: list[Any]) -> None:
        """Applies what is left in the window, then lets the wrapped optimizer finish."""
        self.flush()
        self._accumulation.optimizer.finalize_variable_values(var_list)

    def set_weights(self, weights: list[Any]) -> None:
        self._accumulation.optimizer.set_weights(weights)

    def save_own_variables(self, store: Any) -> None:
        accumulation = self._accumulation
        (accumulation.unloaded or accumulation.optimizer).save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        accumulation, model = self._accumulation, self._caller.model
        accumulation.unloaded = None
        if self.built:
            accumulation.optimizer.load_own_variables(store)
            return
        # Keras passes over an optimizer that is not built, which suits pretrained weights. But a
        # half-filled window, which is read next, means that a run is to be resumed.
        values = {key: store[key][...] for key in list(store.keys())}

        def load(tensors: int) -> None:
            if not tensors:
                accumulation.optimizer.load_own_variables(values)
                return
            accumulation.unloaded = Unloaded(accumulation.optimizer, values)
            # Otherwise it has only some of a model's weights, and its first call will say which.
            if model is not None and len(model.trainable_weights) == tensors:
                self.build(model.trainable_weights)

        self.window.before_next_load = load

    def get_config(self) -> dict[str, Any]:
        return optimizer_config.config_of(self._accumulation, self.name, self._caller.unsaved())

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        if isinstance(config, optimizer_config.WrappedConfig):
            with keras.saving.custom_object_scope(custom_objects or {}):
                return config.kind.from_config(dict(config))
        optimizer = cls(**optimizer_config.arguments_in(config, custom_objects))
        optimizer._caller.lost = config.get("lacks")
        return optimizer

    # A checkpoint has the wrapped optimizer's own layout and a "window", so that either kind of
    # optimizer restores from the other's.

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        accumulation = self._accumulation
        children = dict(accumulation.optimizer._trackable_children(save_type, **kwargs))
        if save_type != "savedmodel":
            return children | self._own_children()
        # A Keras model exports its forward pass only, which must not need the op library.
        windows = accumulation.placement.stored.all
        if self._caller.model is None and len(windows) == 1 and windows[0].traced:
            children |= saving.saved_model_children(windows[0])
        return children

    def _own_children(self) -> dict[str, Any]:
        return {"window": self._saver, declared.NAME: self._accumulation.declared}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        own = self._own_children()
        return own[name] if name in own else self._accumulation.optimizer._lookup_dependency(name)

    @property
    def _deferred_dependencies(self) -> Any:
        return self._accumulation.optimizer._deferred_dependencies


# Keras's base class would answer these itself, and so hide those of the wrapped optimizer's class.
for _name in dir(keras.optimizers.Optimizer):
    if not _name.startswith("_") and _name not in vars(AccumulatingOptimizer):
        setattr(AccumulatingOptimizer, _name, property(methodcaller("__getattr__", _name)))


def accumulation_of(optimizer: AccumulatingOptimizer) -> Accumulation:
    """For the rest of this package. A property would make it part of the public interface."""
    return optimizer._accumulation


def accumulating_through(optimizer: AccumulatingOptimizer, other: Accumulation) -> Any:
    """The context in which another takes the place of its own."""
    return overriding(optimizer, _accumulation=other)


def caller_of(optimizer: AccumulatingOptimizer) -> Caller:
    """Likewise."""
    return optimizer._caller


def check_backend() -> None:
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"tf_accum needs Keras's TensorFlow backend, but Keras runs on "
            f"{keras.backend.backend()}. Set KERAS_BACKEND=tensorflow before you import Keras."
        )


def _checked(optimizer: Any) -> Any:
    if isinstance(optimizer, str | dict):
        optimizer = keras.optimizers.get(optimizer)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"optimizer must be a Keras 3 optimizer, but is {optimizer!r}.")
    parts = optimizer, unwrapped(optimizer), *stepping_parts(optimizer)
    if any(isinstance(part, AccumulatingOptimizer) for part in parts):
        raise ValueError("This optimizer already accumulates. Wrap the Keras optimizer once.")
    return optimizer
